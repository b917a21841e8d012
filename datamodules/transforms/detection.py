"""The default recipes for images with boxes."""

from dataclasses import dataclass
from typing import Any

import torch
from torchvision.transforms import v2

from datamodules.kernel.picture import Size
from datamodules.options import TargetFormat
from datamodules.transforms.default_recipes import CommonSize, DefaultRecipe
from datamodules.transforms.letterbox import Letterbox

_DETR_SIDES, _DETR_LONGEST = tuple(range(480, 801, 32)), 1333


@dataclass(frozen=True)
class DetectionRecipe(DefaultRecipe):
    """A flip in training, and never a crop. Without a size, each kind of detector gets its custom."""

    target_format: TargetFormat = "torchvision"

    @classmethod
    def of(cls, target_format: TargetFormat, flip: bool) -> "DetectionRecipe":
        return cls((640, 640), area=None, flip=flip, centre=1.0, whole=True, target_format=target_format)

    def transform(self, training: bool, size: Size | None, resizes: bool = True) -> list[Any]:
        sizing = self._sizing(training, size) if resizes else []
        floats = [] if self.target_format == "yolo" else [v2.ToDtype(torch.float32, scale=True)]
        normalize = [v2.Normalize(self.mean, self.std)] if self.target_format == "detr" else []
        return [*sizing, *self._flips(training), v2.RGB(), v2.ToImage(), *floats, *normalize]

    def eval_transform(self, train_transform: Any, size: Size | None, common_size: CommonSize | None) -> list[Any]:
        """A detector takes images of any size, so there need be none in common."""
        return super().eval_transform(train_transform, size, lambda: self.size)

    def train_transform(self, eval_transform: Any, size: Size | None, common_size: CommonSize | None) -> list[Any]:
        return super().train_transform(eval_transform, size, None) if size else [*self._flips(True), eval_transform]

    def geometry(self, training: bool, **resize: Any) -> list[Any]:
        return [Letterbox(self.size), *self._flips(training)]

    def _sizing(self, training: bool, size: Size | None) -> list[Any]:
        if self.target_format == "detr" and size:
            return [v2.Resize(size)]  # its boxes are fractions of the whole image, which padding would shift
        if self.target_format == "detr":
            return [v2.RandomShortestSize(list(_DETR_SIDES if training else _DETR_SIDES[-1:]), _DETR_LONGEST)]
        return [Letterbox(size or self.size)] if size or self.target_format == "yolo" else []
