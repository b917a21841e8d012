"""An object's mask, kept as its source has it until all the geometry is known."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image
from pycocotools import mask as coco

from datamodules.kernel.picture import Size
from datamodules.transforms.motions import Matrix, Motion, mapped, pillow_coefficients

Polygon = npt.NDArray[np.float64]  # x and y of each corner
Bitmap = npt.NDArray[np.uint8]
Silhouette = list[Polygon] | dict[str, Any] | Bitmap  # the dict is COCO's RLE


class Placement(NamedTuple):
    """Where a frame lies now, and the convex `region` of it that no crop has cut off."""

    matrix: Matrix
    region: Polygon

    @classmethod
    def whole(cls, size: Size) -> "Placement":
        return cls(np.eye(3), np.array([(0, 0), (size[1], 0), size[::-1], (0, size[0])], np.float64))

    def moved(self, motion: Motion) -> "Placement":
        return Placement(motion.matrix @ self.matrix, _clipped(mapped(self.region, motion.matrix), motion.size))


def rasterised(silhouettes: Sequence[Silhouette], placements: Sequence[Placement], size: Size) -> Bitmap:
    masks = np.zeros((len(silhouettes), *size), np.uint8)
    regions = {id(each): _runs([each.region], size) for each in placements}
    for mask, silhouette, placement in zip(masks, silhouettes, placements, strict=True):
        region = regions[id(placement)]
        if isinstance(silhouette, list):
            runs = _runs([mapped(polygon, placement.matrix) for polygon in silhouette], size)
            _paint(mask, coco.merge([runs, region], intersect=True))
        else:
            bitmap = Image.fromarray(coco.decode(silhouette) if isinstance(silhouette, dict) else silhouette)
            _paint(mask, region)
            mask &= np.asarray(
                bitmap.transform(size[::-1], Image.Transform.PERSPECTIVE, pillow_coefficients(placement.matrix))
            )
    return masks


def encoded(mask: npt.NDArray[Any]) -> dict[str, Any]:
    """As COCO's JSON has it."""
    runs = coco.encode(np.asfortranarray(mask, np.uint8))
    return {"size": runs["size"], "counts": runs["counts"].decode()}


def _runs(polygons: Sequence[Polygon], size: Size) -> Any:
    return coco.merge(coco.frPyObjects([polygon.ravel() for polygon in polygons], *size))


def _paint(mask: Bitmap, runs: Any) -> None:
    """COCO's pixels go column by column, so only those within the box are worth turning."""
    left, top, width, height = coco.toBbox(runs).astype(int)
    box = np.s_[top : top + height, left : left + width]
    mask[box] = coco.decode(runs)[box]


def _clipped(polygon: Polygon, size: Size) -> Polygon:
    """By each side of the frame in turn (Sutherland and Hodgman, 1974)."""
    corners = polygon.tolist()
    for axis, sign, limit in ((0, 1, 0), (1, 1, 0), (0, -1, -size[1]), (1, -1, -size[0])):
        kept = []
        for before, after in zip(corners[-1:] + corners[:-1], corners, strict=True):
            was, now = sign * before[axis] - limit, sign * after[axis] - limit
            if was * now < 0:
                kept.append(
                    [start + (end - start) * was / (was - now) for start, end in zip(before, after, strict=True)]
                )
            if now >= 0:
                kept.append(after)
        corners = kept
    return np.array(corners if len(corners) > 2 else [(0, 0)] * 3, np.float64)
