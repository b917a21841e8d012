"""One sample's objects on their way through a transform. Coordinates move as torchvision's v2 moves them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from torchvision import tv_tensors

from datamodules.errors import OptionError
from datamodules.kernel.boxes import large_enough, move_boxes
from datamodules.kernel.geometry import Padding
from datamodules.kernel.picture import Size
from datamodules.table.columns import Rows
from datamodules.table.objects import Floats
from datamodules.transforms.motions import Follower, How, Matrix, Motion, mapped
from datamodules.transforms.silhouettes import Bitmap, Placement, Silhouette, rasterised

_PROBES = np.array([(0.25, 0.25), (0.75, 0.25), (0.25, 0.75)])  # whose fate shows what a step did to the whole frame
_THINNEST = 1e-2  # pixels; a box must still have sides once it is in single precision


def areas_of(boxes: Floats) -> Floats:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


@dataclass(frozen=True)
class Shapes(Follower):
    """`matrix` takes the `original` image to this frame. `keypoints` and `silhouettes` are None unless they are wanted.

    `ignored` says which objects evaluation passes over; in training it is None.
    """

    size: Size
    original: Size
    matrix: Matrix
    boxes: Floats
    labels: Rows
    coverage: Floats  # the share of its box that each object fills
    ignored: npt.NDArray[np.bool_] | None = None
    keypoints: Floats | None = None
    mirrored: Sequence[int] | None = None
    silhouettes: Sequence[Silhouette] | None = None
    placements: Sequence[Placement] = ()

    def moved(self, motion: Motion) -> Self:
        if motion.padding in (Padding.REFLECT, Padding.SYMMETRIC):
            raise OptionError("Padding with a mirror image would show objects that have no boxes. Use a constant.")
        places = None
        if self.keypoints is not None:
            places = mapped(self.keypoints[..., :2], motion.matrix)
            if motion.how is How.WINDOW:  # a keypoint is a pixel, so a flip takes 0 to the last one
                places -= motion.matrix.diagonal()[:2] < 0
        shapes = self
        if self.placements:
            placements = {id(each): each for each in self.placements}
            placements = {key: each.moved(motion) for key, each in placements.items()}
            shapes = self._with(placements=[placements[id(each)] for each in self.placements])
        return shapes.within(motion.size, motion.matrix, move_boxes(self.boxes, motion.matrix, *motion.size), places)

    def transformed(self, apply: Callable[[Any], Any]) -> Self:
        boxes = apply(self.as_boxes(np.float64))
        points = apply(tv_tensors.KeyPoints(self.points(), canvas_size=self.size))
        masks = None if self.silhouettes is None else apply(tv_tensors.Mask(self.masks())).numpy()
        return self.replaced(boxes.canvas_size, boxes.numpy(), points.numpy(), masks)

    def points(self) -> Floats:
        """For another library to move: three probes, and then all the keypoints."""
        probes = _PROBES * self.size[::-1]
        return probes if self.keypoints is None else np.vstack([probes, self.keypoints[..., :2].reshape(-1, 2)])

    def masks(self) -> Bitmap:
        return rasterised(self.silhouettes or (), self.placements, self.size)

    def replaced(self, size: Size, boxes: Floats, points: Floats, masks: Bitmap | None) -> Self:
        """With what another library made of the boxes, `points` and `masks`."""
        before, after = (
            np.column_stack([each[: len(_PROBES)], np.ones(len(_PROBES))]) for each in (self.points(), points)
        )
        places = None if self.keypoints is None else points[len(_PROBES) :].reshape(*self.keypoints.shape[:2], 2)
        shapes = self
        if masks is not None:
            shapes = self._with(silhouettes=list(masks), placements=[Placement.whole(size)] * len(masks))
        (height, width), matrix = size, np.linalg.solve(before, after).T
        return shapes.within((height, width), matrix, boxes.clip(0, (width, height, width, height)), places)

    def within(self, size: Size, matrix: Matrix, boxes: Floats, places: Floats | None) -> Self:
        """In a new frame, which `matrix` leads to. The `boxes` are clipped to it, and what lies outside is gone."""
        keypoints = self.keypoints
        if keypoints is not None and places is not None:
            is_seen = ((places > -1) & (places <= size[::-1])).all(axis=2) & (keypoints[..., 2] > 0)
            keypoints = np.where(is_seen[..., None], np.dstack([places.clip(0), keypoints[..., 2]]), 0)
            if np.linalg.det(matrix[:2, :2]) < 0 and keypoints.shape[1] > 1:
                keypoints = keypoints[:, self._mirrored()]
        shapes = self._with(size=size, matrix=matrix @ self.matrix, boxes=boxes, keypoints=keypoints)
        return shapes.without_small(_THINNEST, 0)

    def without_small(self, side: float, area: float) -> Self:
        kept, are_all = large_enough(self.boxes, float(side), float(area))
        return self if are_all else self.only(kept)

    def centred_in(self, top: int, left: int, height: int, width: int) -> Self:
        centres = (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
        return self.only(np.asarray(((centres > (left, top)) & (centres < (left + width, top + height))).all(axis=1)))

    def only(self, kept: npt.NDArray[np.bool_]) -> Self:
        arrays: dict[str, Any] = {name: array[kept] for name in _ARRAYS if (array := getattr(self, name)) is not None}
        if self.silhouettes is not None:
            arrays |= {name: list(compress(getattr(self, name), kept)) for name in _LISTS}
        return self._with(**arrays)

    @classmethod
    def joined(cls, parts: Sequence["Shapes"]) -> "Shapes":
        """The objects of several images, which lie in one frame."""
        first = parts[0]
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(each, name) for each in parts])
            for name in _ARRAYS
            if getattr(first, name) is not None
        }
        if first.silhouettes is not None:
            arrays |= {name: list(chain.from_iterable(getattr(each, name) for each in parts)) for name in _LISTS}
        return replace(first, **arrays)

    def as_boxes(self, dtype: type = np.float32) -> Any:
        return tv_tensors.BoundingBoxes(
            torch.from_numpy(self.boxes.astype(dtype)), format="XYXY", canvas_size=self.size
        )

    def finished(self) -> dict[str, Any]:
        """The sample's fields. Evaluation also gets what scoring needs, and the way back to the original's pixels."""
        fields = {"boxes": self.as_boxes(), "labels": torch.from_numpy(self.labels.copy())}
        if self.silhouettes is not None:
            fields["masks"] = tv_tensors.Mask(torch.from_numpy(self.masks()))
        if self.keypoints is not None:
            fields["keypoints"] = torch.from_numpy(self.keypoints.astype(np.float32))
        if self.ignored is not None:
            fields["iscrowd"] = torch.from_numpy(self.ignored.astype(np.int64))
            fields["area"] = torch.from_numpy((self.coverage * areas_of(self.boxes)).astype(np.float32))
            fields["original_size"] = torch.tensor(self.original)
            fields["to_original"] = torch.from_numpy(np.linalg.inv(self.matrix).astype(np.float32))
        return fields

    def _with(self, **changes: Any) -> Self:
        """As `replace`, in a fifth of the time."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _mirrored(self) -> list[int]:
        if self.mirrored is None:
            raise OptionError(
                "A flip would put left keypoints on the right, and the data does not say which are pairs. Name them "
                'all, as in keypoint_names=["nose", "left_eye", "right_eye"], or do not flip.'
            )
        return list(self.mirrored)


_ARRAYS, _LISTS = ("boxes", "labels", "coverage", "ignored", "keypoints"), ("silhouettes", "placements")
