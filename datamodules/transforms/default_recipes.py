"""The transforms that apply where the user gives none, or only one of the two."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torchvision.transforms import v2

from datamodules.errors import OptionError
from datamodules.kernel.picture import Size
from datamodules.table.fields import Kind
from datamodules.transforms.derive import derive_eval_transform, output_size, shorter_side, sizing_steps, with_geometry
from datamodules.transforms.evaluation import Framing, central

CommonSize = Callable[[], Size | None]  # looks at the images, and gives their size if they have one in common


@dataclass(frozen=True)
class DefaultRecipe:
    """The transforms of a module whose user gives none.

    Args:
        size: The height and width of the result.
        mean: For each channel, or for all.
        std: Likewise.
        area: The least and most of an image that training's random crop keeps. None takes the centre instead.
        padding: Without an `area`, training shifts the image by up to so many pixels.
        flip: Whether training mirrors half of the images.
        centre: The share of the shorter side that a centre crop keeps.
        whole: Whether evaluation resizes the whole image instead, because every pixel is scored.
        exact: Whether the images come at `size`, so that there is nothing to resize.
        patches: Whether training crops `size` from images at their own scale, and evaluation leaves them as they are.

    Examples:
        >>> DefaultRecipe(size=(64, 64), mean=(0.5,), std=(0.5,), flip=False)
    """

    size: Size = (224, 224)
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    area: tuple[float, float] | None = (0.08, 1.0)
    padding: int = 0
    flip: bool = True
    centre: float = 0.875
    whole: bool = False
    exact: bool = False
    patches: bool = False

    @classmethod
    def for_kinds(cls, kinds: Collection[Kind]) -> "DefaultRecipe":
        if Kind.SCALED in kinds:
            return cls((192, 192), (0.0,), (1.0,), area=None, centre=1.0, whole=True, patches=True)
        if Kind.GUIDE in kinds:
            return cls((512, 512), (0.5,), (0.5,), area=None, flip=False, centre=1.0)
        # A flip would turn "on the left" into a lie, and a small crop would lose what the caption names.
        if Kind.MASK in kinds or Kind.MAP in kinds:
            return cls(area=(0.5, 1.0), flip=Kind.TEXT not in kinds, centre=1.0, whole=True)
        return cls(area=(0.9, 1.0), flip=False, centre=1.0) if Kind.TEXT in kinds or Kind.MESSAGES in kinds else cls()

    @property
    def framing(self) -> Framing:
        return Framing(self.centre, self.whole)

    def sized(self, size: Size | None) -> "DefaultRecipe":
        if size is None or size == self.size:
            return self
        return replace(self, size=size, exact=False, padding=round(self.padding * min(size) / min(self.size)))

    def transform(self, training: bool, size: Size | None, resizes: bool = True) -> list[Any]:
        """With neither transform given. It `resizes` unless buckets do."""
        colour = [v2.RGB()] if len(self.mean) == 3 else []
        floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(self.mean, self.std)]
        geometry = self.sized(size).geometry(training) if resizes else self._flips(training)
        return [*geometry, *colour, *floats]

    def eval_transform(self, train_transform: Any, size: Size | None, common_size: CommonSize | None) -> list[Any]:
        """Following the user's transform for training."""
        steps = derive_eval_transform(train_transform, self.framing)
        if size is not None and size != output_size(steps):
            return with_geometry(steps, partial(self.sized(size).geometry, False))
        loses_size = self.whole and not self.patches and output_size(train_transform) and not output_size(steps)
        if loses_size and not (common_size and common_size()):
            raise OptionError(
                "Training crops the images, but evaluation must score all their pixels, and they differ in size. "
                "Give an eval_transform, such as a resize to one size, or set image_size."
            )
        return steps

    def train_transform(self, eval_transform: Any, size: Size | None, common_size: CommonSize | None) -> list[Any]:
        """Following the user's transform for evaluation. There is no `common_size` where it cannot be looked for."""
        size = size or output_size(eval_transform) or shorter_side(eval_transform)
        if size is None and (sizing_steps(eval_transform) or common_size is None):
            return [*self._flips(True), eval_transform]
        size = size or (common_size() if common_size else None)
        return with_geometry(eval_transform, partial(self.sized(size).geometry, True))

    def geometry(self, training: bool, **resize: Any) -> list[Any]:
        if self.patches:
            return [v2.RandomCrop(self.size), *self._flips(training)] if training else []
        if training and self.area:
            return [v2.RandomResizedCrop(self.size, scale=self.area, **resize), *self._flips(training)]
        steps = [] if self.exact else central(self.size, self.framing, **resize)
        if training and self.padding:
            steps.append(v2.RandomCrop(self.size, padding=self.padding))
        return [*steps, *self._flips(training)]

    def _flips(self, training: bool) -> list[Any]:
        return [v2.RandomHorizontalFlip()] if training and self.flip else []
