"""A user's transform, compiled: runs of steps that the kernel knows, between steps that run unchanged."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from datamodules.kernel.passes import Form, Output, Pass, Step
from datamodules.kernel.picture import Picture, Size, as_image
from datamodules.system.hashing import digest
from datamodules.transforms.recognise import Transform, conversion, flatten, geometry, known_name

_CHANGE_THE_TYPE = ("ToTensor", "ToDtype", "ConvertImageDtype", "ToPILImage")
_TO_BYTES = ("ToImage", "PILToTensor")


@dataclass(frozen=True)
class Part:
    """One transform, and what the kernel makes of it. Without `after` it runs unchanged."""

    transform: Transform
    number: int
    steps: tuple[Step, ...] = ()
    after: Output | None = None
    marked: bool = False  # it follows ToImage, and may look for the type that this gives


@dataclass(frozen=True)
class Fused:
    """Consecutive transforms that the kernel does, for an image that comes in the form `takes`."""

    takes: Form
    steps: tuple[Step, ...]
    output: Output
    originals: tuple[Transform, ...] = ()

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        return Pass.split(self.steps, self.output)

    def __call__(self, image: Any, seed: int) -> Any:
        has_form = isinstance(image, Image.Image if self.takes is Form.PIL else torch.Tensor)
        if has_form and not self.steps and self.output == Output(self.takes):
            return image
        if picture := _as_picture(image, self.takes):
            return finish(picture, self.passes, seed)
        for transform in self.originals:
            image = transform(image)
        return image


@dataclass(frozen=True)
class Unchanged:
    transform: Transform
    number: int
    marked: bool = False

    def __call__(self, image: Any, seed: int) -> Any:
        # Seeding each step lets the images of a pair draw alike, whatever other steps one of them has.
        torch.default_generator.manual_seed(digest(seed, self.number))
        if hasattr(self.transform, "transforms"):  # version 1's containers draw from Python's generator
            random.seed(digest(seed, self.number))
        if self.marked and type(image) is torch.Tensor and image.ndim == 3:
            image = self.transform(tv_tensors.Image(image))
            return image.as_subclass(torch.Tensor) if isinstance(image, tv_tensors.Image) else image
        return self.transform(image)


@dataclass(frozen=True)
class Recipe:
    """`head` starts from decoded pixels; `rest` takes what it gives."""

    head: Fused
    rest: tuple[Fused | Unchanged, ...] = ()

    @classmethod
    def of(cls, parts: Iterable[Part], takes: Form = Form.PIL) -> "Recipe":
        head = current = Fused(takes, (), Output(takes))
        rest: list[Fused | Unchanged] = []
        for part in parts:
            if part.after is None:
                rest.append(Unchanged(part.transform, part.number, part.marked))
                form = current.output.form
                current = Fused(form, (), Output(form))
                continue
            if rest and rest[-1] is current:
                rest.pop()
            current = Fused(current.takes, current.steps + part.steps, part.after, (*current.originals, part.transform))
            if rest:
                rest.append(current)
            else:
                head = current
        return cls(head, tuple(rest))

    def __call__(self, image: Any, seed: int) -> Any:
        """Transform an image that is an object already."""
        return self.go_on(self.head(image, seed), seed)

    def go_on(self, image: Any, seed: int) -> Any:
        for segment in self.rest:
            image = segment(image, seed)
        return image

    @property
    def unchanged(self) -> list[Transform]:
        return [segment.transform for segment in self.rest if isinstance(segment, Unchanged)]

    @property
    def fused(self) -> list[Fused]:
        return [self.head, *(segment for segment in self.rest if isinstance(segment, Fused))]

    @cached_property
    def fixed_size(self) -> Size | None:
        """The size after the last step of the kernel's, if it is the same for all images."""
        return size_after([each for segment in self.fused for each in segment.passes], None)

    def warm_up(self) -> None:
        """Compile, or load from Numba's cache, every form of the kernel that the recipe calls."""
        dot = Picture.of(np.zeros((1, 1, 3), np.uint8))
        Pass()(dot, 0)
        for segment in self.fused:
            finish(dot, [Pass((), segment.output)], 0)

    def in_bytes(self) -> "Recipe":
        """This recipe, fully fused, stopping short of the conversion to floats."""
        output = replace(self.head.output, form=Form.BYTES, scale=(1.0,), shift=(0.0,))
        return Recipe(replace(self.head, output=output))


def parse(transform: Any, takes: Form = Form.PIL) -> list[Part]:
    parts = []
    state: Output | None = Output(takes)
    marked = False
    for number, each in enumerate(flatten(transform), start=1):
        steps = state and geometry(each, state)
        after = state if steps else state and conversion(each, state, marked)
        parts.append(Part(each, number, tuple(replace(step, number=number) for step in steps or ()), after, marked))
        marked = known_name(each) == "ToImage" or (marked and known_name(each) != "ToPureTensor")
        if after or not state:
            state = after
        else:
            # The kernel reads bytes only, so it takes over again only if the step leaves bytes.
            state = None if state.form is Form.FLOATS or _changes_the_type(each) else Output(state.form)
    return parts


def _changes_the_type(transform: Any) -> bool:
    name = known_name(transform)
    inner = getattr(transform, "transforms", ()) if name else ()
    return name in _CHANGE_THE_TYPE or any(known_name(each) in _TO_BYTES or _changes_the_type(each) for each in inner)


def size_after(passes: Sequence[Pass], size: Size | None) -> Size | None:
    for each in passes:
        size = each.size_after(size) if size else each.fixed_size
    return size


def finish(picture: Picture, passes: Sequence[Pass], seed: int) -> Any:
    """Run the passes, and give the result in the form that the last one names."""
    for each in passes[:-1]:
        picture = each(picture, seed)
    last = passes[-1]
    if last.output.form is Form.PIL:
        return as_image((picture if last == Pass() else last(picture, seed)).pixels)
    shape = 1, last.output.depth(picture.pixels.shape[2]), *last.size_after(picture.size)
    out = torch.empty(shape, dtype=last.output.dtype)
    last.render_one(picture, seed, out.numpy())
    return out[0, 0] if last.output.form is Form.IDS else out[0]


def _as_picture(image: Any, form: Form) -> Picture | None:
    if form is Form.PIL and isinstance(image, Image.Image) and image.mode in ("RGB", "L"):
        return Picture.of(np.asarray(image))
    is_bytes = form is Form.BYTES and isinstance(image, torch.Tensor) and image.dtype == torch.uint8
    if is_bytes and image.ndim == 3 and len(image) in (1, 3):
        return Picture.of(np.stack(list(image.numpy()), axis=-1))
    return None
