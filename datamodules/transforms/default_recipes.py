"""The recipes that apply when the user gives no transform."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchvision.transforms import v2

from datamodules.kernel.picture import Size
from datamodules.table.fields import CONDITIONING, MASK, TEXT
from datamodules.transforms.derive import Given, resize_and_crop

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DefaultRecipe:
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
    def for_fields(cls, fields: Collection[str]) -> "DefaultRecipe":
        if CONDITIONING in fields:
            return cls((512, 512), (0.5,), (0.5,), area=None, flip=False, centre=1.0)
        # A flip would turn "on the left" into a lie, and a small crop would lose what the caption names.
        if MASK in fields:
            return cls(area=(0.5, 1.0), flip=TEXT not in fields, centre=1.0)
        return cls(area=(0.9, 1.0), flip=False, centre=1.0) if TEXT in fields else cls()

    def sized(self, size: Size | None) -> "DefaultRecipe":
        if size is None or size == self.size:
            return self
        return replace(self, size=size, exact=False, padding=round(self.padding * min(size) / min(self.size)))

    def transform(
        self, training: bool, size: Size | None, other: Any, geometry: bool, native: Callable[[], Size | None] | None
    ) -> Any:
        """It follows the user's `other` transform, if there is one, so that both give the model the same.

        `native` finds the images' own size, if they have one in common; it is None if we cannot look at them.
        """
        given = Given.of(other)
        given.warn_of_unknown_steps()
        if given.followable and size is None and not training:
            return given.without_chance(self.centre)
        usual = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std)]
        conversions = [given.conversions()] if given.followable else [*[v2.RGB()] * (len(self.mean) == 3), *usual]
        flip = [v2.RandomHorizontalFlip()] * (training and self.flip)
        size = size or given.size or given.shorter_side
        if given.followable and size is None and geometry and not given.unknown:
            if given.resizes or native is None:
                return v2.Compose([*flip, given.without_chance(self.centre)])
            if (size := native()) is None:
                log.warning("eval_transform sets no size, so training takes %d×%d. Set image_size.", *self.size)
        return v2.Compose([*(self.sized(size)._geometry(training) if geometry else []), *flip, *conversions])

    def _geometry(self, training: bool) -> list[Any]:
        if training and self.area:
            return [v2.RandomResizedCrop(self.size, scale=self.area)]
        steps = [] if self.exact else resize_and_crop(self.size, self.centre)
        return [*steps, v2.RandomCrop(self.size, padding=self.padding)] if training and self.padding else steps
