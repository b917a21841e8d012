"""The two kinds of stage in a program: steps that the kernel does, and a step that runs unchanged.

Each has `draw`, which gives its parameters as values, and `apply`, which uses them on one field. Between stages, the
image is what torchvision would have, and its partners are pictures or followers.
"""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from datamodules.kernel.passes import Pass, split_into_passes
from datamodules.kernel.picture import Picture, Size, as_image
from datamodules.kernel.steps import NO_PARAMETERS, Drawer, Form, Output, Parameters, Step
from datamodules.system.hashing import digest
from datamodules.system.seeding import random_states_kept, reseed
from datamodules.table.fields import IMAGE, Kind
from datamodules.transforms.following import Followers, follow
from datamodules.transforms.fusing import lower
from datamodules.transforms.kinds import Partner
from datamodules.transforms.lowering import State, not_fusable
from datamodules.transforms.motions import Follower, Motion
from datamodules.transforms.registry import (
    CONTAINERS,
    Effect,
    Transform,
    flatten,
    leaves,
    may_move,
    name_of,
    op_of,
    probability,
)
from datamodules.transforms.shapes import Shapes

Images = dict[str, Any]  # one sample's, by field
Kinds = Mapping[str, Kind]


@dataclass(frozen=True)
class Unfused:
    """A `marked` step follows ToImage, and may look for the type that this gives.

    One that is `in_views` seeds every generator, so that its number alone decides which views get the same draws.
    """

    transform: Transform
    number: int
    marked: bool = False
    partners: Mapping[Kind, Partner] = field(default_factory=dict)
    in_views: bool = False

    @property
    def name(self) -> str:
        """A container's also names those of its steps that the kernel could not do within it."""
        if op_of(self.transform).effect not in CONTAINERS:
            return name_of(self.transform)
        causes = [name_of(step) for step in leaves(self.transform) if op_of(step).edit is not_fusable]
        return (
            f"{name_of(self.transform)} of {' and '.join(dict.fromkeys(causes))}" if causes else name_of(self.transform)
        )

    @cached_property
    def moves(self) -> bool:
        return may_move(self.transform)

    def run(self, images: Images, kinds: Kinds, seed: int) -> Images:
        own_seed = digest(seed, self.number)
        if self.in_views:
            reseed(own_seed)
        else:
            torch.default_generator.manual_seed(own_seed)
            if len(images) > 1 or hasattr(self.transform, "transforms"):  # containers draw from Python's generator
                random.seed(own_seed)
        for stage in self.chosen() if len(images) > 1 else [self]:
            if len(images) == 1 or not stage.moves:
                images = images | stage.recoloured({name: images[name] for name in images if kinds[name] is Kind.IMAGE})
            elif (parameters := stage.draw(images)) is not None:
                images = {name: stage.apply(kinds[name], value, parameters) for name, value in images.items()}
                images |= {name: _in_frame_of(images[IMAGE], images[name]) for name in images if kinds[name].follows}
        return images

    def recoloured(self, images: Images) -> Images:
        """Each image gets the same draws."""
        *others, last = images
        result = {}
        for name in others:
            with random_states_kept():
                result[name] = self.on_image(self.transform, images[name])
        return result | {last: self.on_image(self.transform, images[last])}

    def draw(self, images: Images) -> dict[str, Any] | None:
        """None if the step does not apply this time."""
        boxes = [each.as_boxes() for each in images.values() if isinstance(each, Shapes)]
        applies = _applies(self._v2) and not (op_of(self.transform).reads_boxes and not len(boxes[0]))
        return self._v2.make_params([images[IMAGE], *boxes]) if applies else None

    def apply(self, kind: Kind, value: Any, parameters: dict[str, Any]) -> Any:
        if kind is Kind.IMAGE:
            return self.on_image(lambda image: self._v2.transform(image, parameters), value)
        if fixed := self._for_partners:
            if kind.follows:
                return fixed.follow(value.size, 0, {"": value})[1][""]
            return fixed.apply(kind, value, fixed.draw.one(value.size, 0))
        if kind.follows:
            return value.transformed(lambda each: self._padding_with_zeros.transform(each, parameters))
        return Picture.of(np.asarray(self._twins[kind].transform(as_image(value.pixels), parameters)))

    def on_image(self, transform: Transform, image: Any) -> Any:
        if not (self.marked and type(image) is torch.Tensor and image.ndim == 3):
            return transform(image)
        image = transform(tv_tensors.Image(image))
        return image.as_subclass(torch.Tensor) if isinstance(image, tv_tensors.Image) else image

    def chosen(self) -> Iterator["Unfused"]:
        """The steps that run this time: a container's choice is drawn once, for all the fields."""
        effect = op_of(self._v2).effect if self.moves else None
        if effect not in CONTAINERS:
            yield self
            return
        members: Sequence[list[Unfused]] = self._members if _applies(self._v2) else []
        if effect is Effect.CHOICE:
            members = random.choices(members, self._v2.p)
        elif effect is Effect.SHUFFLE:
            members = random.sample(members, len(members))
        for member in members:
            for stage in member:
                yield from stage.chosen()

    @cached_property
    def _v2(self) -> Any:
        op = op_of(self.transform)
        return self.transform if op.effect in CONTAINERS else op.as_v2(self.transform)

    @cached_property
    def _members(self) -> list[list["Unfused"]]:
        return [[replace(self, transform=step) for step in flatten(each)] for each in self._v2.transforms]

    @cached_property
    def _for_partners(self) -> "Fused | None":
        """A step that draws nothing is the kernel's on the partners, which lets even CenterCrop pad a mask rightly."""
        lowered = lower(self.transform, State(Output()))
        if lowered is None or not all(step.is_fixed for step in lowered.steps):
            return None
        return Fused(Form.PIL, tuple(lowered.steps), Output(), partners=self.partners, is_last_move=False)

    @cached_property
    def _padding_with_zeros(self) -> Any:
        twin = copy.deepcopy(self._v2)
        if hasattr(twin, "interpolation"):
            twin.interpolation = InterpolationMode.NEAREST
        if hasattr(twin, "fill"):
            vars(twin).update(fill=0, _fill={"others": 0})
        return twin

    @cached_property
    def _twins(self) -> dict[Kind, Any]:
        return {kind: partner.unfused(self._v2) for kind, partner in self.partners.items()}


def _in_frame_of(image: Any, follower: Follower) -> Follower:
    """Pillow and torch round the size of an expanded rotation differently."""
    height, width = v2.functional.get_size(image)
    top, left = (follower.size[0] - height) // 2, (follower.size[1] - width) // 2
    return follower if follower.size == (height, width) else follower.moved(Motion.window(top, left, (height, width)))


def _applies(step: Any) -> bool:
    return not op_of(step).has_probability or bool(torch.rand(1) < probability(step))


@dataclass(frozen=True)
class Fused:
    """Consecutive transforms, for an image in the form `takes`. An image in another form gets the `originals`."""

    takes: Form
    steps: tuple[Step, ...]
    output: Output
    originals: tuple[Unfused, ...] = ()
    partners: Mapping[Kind, Partner] = field(default_factory=dict)
    is_last_move: bool = True  # so the partners take their final form here

    @cached_property
    def moves(self) -> bool:
        return any(step.moves for step in self.steps)

    def run(self, images: Images, kinds: Kinds, seed: int) -> Images:
        image = images[IMAGE]
        if self.output == Output(self.takes) and not self.steps and _has_form(image, self.takes):
            return images
        if (picture := _as_picture(image, self.takes)) is None:
            for stage in self.originals:
                images = stage.run(images, kinds, seed)
            return images
        followers = {name: value for name, value in images.items() if kinds[name].follows}
        parameters, followers = self.follow(picture.size, seed, followers)
        moved = {name: value for name, value in images.items() if self.moves and name not in followers}
        moved |= {
            name: _as_picture(images[name], self.takes)
            for name in images
            if kinds[name] is Kind.IMAGE and name != IMAGE
        }
        moved[IMAGE] = picture
        return images | followers | {name: self.apply(kinds[name], value, parameters) for name, value in moved.items()}

    def follow(self, size: Size, seed: int, followers: Followers) -> tuple[Parameters, dict[str, Follower]]:
        """The parameters for one image, and its followers after all the steps."""
        return follow(self.steps, self.draw, size, seed, followers) if followers else (self.draw.one(size, seed), {})

    @cached_property
    def draw(self) -> Drawer:
        return Drawer(self.steps)

    def apply(self, kind: Kind, picture: Picture, parameters: Parameters, passes: Sequence[Pass] | None = None) -> Any:
        """`passes` are those that are left, if the cache has done the others."""
        *earlier, last = passes or self.passes[kind]
        for each in earlier:
            picture = each(picture, parameters)
        if last.output.form is not Form.PIL:
            return to_tensor(picture, last, parameters)
        picture = last(picture, parameters) if last.steps or last.output != Output() else picture
        return as_image(picture.pixels) if kind is Kind.IMAGE else picture

    def steps_for(self, kind: Kind) -> tuple[Step, ...]:
        return self.steps if kind is Kind.IMAGE else tuple(map(self.partners[kind].fused, self.steps))

    @cached_property
    def passes(self) -> dict[Kind, tuple[Pass, ...]]:
        outputs = {kind: each.output if self.is_last_move else Output() for kind, each in self.partners.items()}
        outputs[Kind.IMAGE] = self.output
        return {kind: split_into_passes(self.steps_for(kind), output) for kind, output in outputs.items()}


def to_tensor(picture: Picture, last: Pass, parameters: Parameters = NO_PARAMETERS) -> torch.Tensor:
    shape = 1, last.depth(picture.pixels.shape[2]), *last.size_after(picture.size, parameters)
    out = torch.empty(shape, dtype=last.output.dtype)
    last.render_one(picture, parameters, out.numpy())
    return out[0, 0] if last.output.form is Form.IDS else out[0]


def _has_form(image: Any, form: Form) -> bool:
    return isinstance(image, Image.Image if form is Form.PIL else torch.Tensor)


def _as_picture(image: Any, form: Form) -> Picture | None:
    if form is Form.PIL and isinstance(image, Image.Image) and image.mode in ("RGB", "L"):
        return Picture.of(np.asarray(image))
    is_bytes = form is Form.BYTES and isinstance(image, torch.Tensor) and image.dtype == torch.uint8
    if is_bytes and image.ndim == 3 and len(image) in (1, 3):
        return Picture.of(np.stack(list(image.numpy()), axis=-1))
    return None
