"""The recipes that apply when the user gives no transform."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchvision.transforms import v2

from datamodules.fields import CONDITIONING, MASK, TEXT
from datamodules.images.passes import Form
from datamodules.images.picture import Size
from datamodules.images.recipe import Recipe, parse
from datamodules.images.recognise import known_name

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CONVERSIONS = ("Grayscale", "RGB", "ToTensor", "ToImage", "PILToTensor", "ToDtype", "ConvertImageDtype", "Normalize")


@dataclass(frozen=True)
class Usual:
    """A family of recipes. Training takes a random crop of `area`, or else shifts by `padding`, or else the centre."""

    size: Size = (224, 224)
    mean: tuple[float, ...] = _IMAGENET[0]
    std: tuple[float, ...] = _IMAGENET[1]
    area: tuple[float, float] | None = (0.08, 1.0)
    padding: int = 0
    flip: bool = True
    centre: float = 0.875  # the share of the shorter side that a centre crop keeps
    exact: bool = False  # images come at `size`, so there is nothing to resize
    ending: tuple[Any, ...] | None = None  # in place of the conversion to normalised floats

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

    def matching(self, transform: Any) -> "Usual":
        """With the size and normalisation of the user's other transform, so that both give the model the same."""
        parts = parse(transform)
        if not any(part.after and part.after.form is not Form.PIL for part in parts):
            return self.sized(Recipe.of(parts).fixed_size)
        ending = tuple(part.transform for part in parts if known_name(part.transform) in _CONVERSIONS)
        return replace(self.sized(Recipe.of(parts).fixed_size), ending=ending)

    def transform(self, train: bool, geometry: bool = True) -> v2.Compose:
        steps: list[Any] = self._geometry(train) if geometry else []
        if train and self.flip:
            steps.append(v2.RandomHorizontalFlip())
        ending = self.ending or (v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std))
        return v2.Compose([*steps, *ending])

    def _geometry(self, train: bool) -> list[Any]:
        if train and self.area:
            return [v2.RandomResizedCrop(self.size, scale=self.area)]
        steps = [] if self.exact else [v2.Resize(round(max(self.size) / self.centre)), v2.CenterCrop(self.size)]
        return [*steps, v2.RandomCrop(self.size, padding=self.padding)] if train and self.padding else steps
