"""The recipes that apply when the user gives no transform."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchvision.transforms import v2

from datamodules.fields import CONDITIONING, MASK, TEXT
from datamodules.images.pairs import only_augments
from datamodules.images.picture import Size
from datamodules.images.recipe import Recipe, parse
from datamodules.images.recognise import flatten, known_name

log = logging.getLogger(__name__)

_TO_TENSOR = ("ToTensor", "ToImage", "PILToTensor", "ToDtype", "ConvertImageDtype", "Normalize")
_CONVERSIONS = (*_TO_TENSOR, "Grayscale", "RGB", "ToPILImage")
_KEPT = ("Resize", "CenterCrop", "Pad", *_CONVERSIONS)


@dataclass(frozen=True)
class Usual:
    """A family of recipes. Training takes a random crop of `area`, or else shifts by `padding`, or else the centre."""

    size: Size = (224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    area: tuple[float, float] | None = (0.08, 1.0)
    padding: int = 0
    flip: bool = True
    centre: float = 0.875  # the share of the shorter side that a centre crop keeps
    exact: bool = False  # images come at `size`, so there is nothing to resize

    @classmethod
    def for_fields(cls, fields: Collection[str]) -> "Usual":
        if CONDITIONING in fields:
            return cls((512, 512), (0.5,), (0.5,), area=None, flip=False, centre=1.0)
        # A flip would turn "on the left" into a lie, and a small crop would lose what the caption names.
        if MASK in fields:
            return cls(area=(0.5, 1.0), flip=TEXT not in fields, centre=1.0)
        return cls(area=(0.9, 1.0), flip=False, centre=1.0) if TEXT in fields else cls()

    def sized(self, size: Size | None) -> "Usual":
        if size is None or size == self.size:
            return self
        return replace(self, size=size, exact=False, padding=round(self.padding * min(size) / min(self.size)))

    def transform(self, training: bool, size: Size | None, other: Any, geometry: bool) -> v2.Compose:
        """It follows the user's `other` transform, if there is one, so that both give the model the same."""
        conversions = [step for step in flatten(other) if known_name(step) in _CONVERSIONS]
        warn_of_unknown_steps(other)
        if not is_followable(other):
            conversions = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std)]
        elif size is None and not training:
            return self.without_chance(other)
        sized = self.sized(size or Recipe.of(parse(other)).fixed_size)
        steps = sized._geometry(training) if geometry else []
        return v2.Compose([*steps, *[v2.RandomHorizontalFlip()] * (training and self.flip), *conversions])

    def without_chance(self, transform: Any) -> v2.Compose:
        """A training transform's resizes and conversions, with its random crops made central."""
        steps = []
        step: Any
        for step in flatten(transform):
            name = known_name(step)
            if name == "RandomResizedCrop":
                steps += self.sized((step.size[0], step.size[-1]))._geometry(training=False)
            elif name == "RandomCrop":
                steps.append(v2.CenterCrop(step.size))
            elif name in _KEPT:
                steps.append(step)
        return v2.Compose(steps or [v2.Identity()])

    def _geometry(self, training: bool) -> list[Any]:
        if training and self.area:
            return [v2.RandomResizedCrop(self.size, scale=self.area)]
        steps = [] if self.exact else [v2.Resize(round(max(self.size) / self.centre)), v2.CenterCrop(self.size)]
        return [*steps, v2.RandomCrop(self.size, padding=self.padding)] if training and self.padding else steps


def is_followable(transform: Any) -> bool:
    """Whether we can tell what kind of tensor the transform makes."""
    return any(known_name(step) in _TO_TENSOR for step in flatten(transform))


def unknown_steps(transform: Any) -> list[str]:
    """Those that may matter to the model, and that `without_chance` leaves out."""
    followed = (*_KEPT, "RandomResizedCrop", "RandomCrop")
    unknown = (step for step in flatten(transform) if known_name(step) not in followed and not only_augments(step))
    return [getattr(step, "__name__", type(step).__name__) for step in unknown]


def warn_of_unknown_steps(transform: Any) -> None:
    if unknown := unknown_steps(transform):
        log.warning("Only one transform is given, and the other cannot follow its %s. Give both.", ", ".join(unknown))
