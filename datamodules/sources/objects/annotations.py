"""What every format of objects is read into: flat arrays, checked and clipped, and then Arrow tables."""

import json
import logging
import re
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pycocotools import mask as coco

from datamodules.errors import DataError
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.fields import OBJECTS
from datamodules.table.objects import RELATIVE, Flag, Floats, Objects
from datamodules.table.skipped import Skipped

log = logging.getLogger(__name__)

BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "yolo")
_MOST_FRACTION = 1.5  # a box may overhang, but not by as much as pixels would
_LEAST_CORNERS = 3


@dataclass
class Classes:
    """A source's own, in its order."""

    names: list[str]
    category_ids: Mapping[str, int] = field(default_factory=dict)
    mirrored: Sequence[int] | None = None


class Annotations(NamedTuple):
    """`images` has a row for each, with its `problem` if it has one. `objects` lie image by image."""

    images: pa.Table
    objects: pa.Table

    @property
    def classes(self) -> Classes:
        return Classes(**json.loads(self.images.schema.metadata[b"classes"]))

    def added_to(self, table: Table, title: str, skipped: Skipped) -> Table:
        """A table that has a row for each image, with their objects, and without the bad ones."""
        height, width, clipped, dropped, counts = (np.asarray(self.images[name], np.int64) for name in _PER_IMAGE)
        objects = self.objects if len(self.objects) else pa.Table.from_pylist([], self.objects.schema)
        classes, ends = self.classes, counts.cumsum()
        column = Objects(
            ends - counts,
            ends,
            np.column_stack([height, width]),
            np.column_stack([clipped, dropped]),
            objects.drop_columns("label"),
            np.asarray(objects["label"], np.int64),
            title,
            classes.category_ids,
            classes.mirrored,
        )
        table = Table({**table.columns, OBJECTS: column}, classes.names, kinds=table.kinds)
        is_bad = np.asarray(self.images["problem"].is_valid())
        for row in np.flatnonzero(is_bad).tolist():
            skipped.reject(table.id(row), self.images["problem"][row].as_py())
        log.info(
            "Read %s: %s objects of %d classes in %s images. %d boxes were clipped, and %d dropped as empty.",
            *(title, f"{len(objects):,}", len(classes.names), f"{len(table):,}", clipped.sum(), dropped.sum()),
        )
        return table.select(np.flatnonzero(~is_bad)) if is_bad.any() else table


_NUMBER = re.compile(r"-?\d+\.?\d*")
_PER_IMAGE = ("height", "width", "clipped", "dropped", "count")


class ObjectList:
    """Objects as they are read, in arrays of plain numbers. `add` raises a ValueError for one that is malformed."""

    def __init__(self, box_format: str) -> None:
        self.problems: dict[int, str] = {}  # by image
        self.images, self.labels = array("q"), array("q")
        self._box_format, self._flags = box_format, array("b")
        self._boxes, self._areas, self._corners, self._keypoints = (array("d") for _ in range(4))
        self._polygon_ends, self._object_ends, self._keypoint_ends = (array("q", [0]) for _ in range(3))
        self._runs: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def add(
        self,
        image: int,
        label: int,
        box: Sequence[float] | None,
        flag: Flag = Flag.NONE,
        area: float | None = None,
        segmentation: Any = None,
        keypoints: Sequence[float] | None = None,
    ) -> None:
        """Without a `box`, it is that round the `segmentation`, which is as COCO has it. `keypoints` are flat."""
        try:
            runs = _compressed(segmentation) if isinstance(segmentation, Mapping) else None
            polygons = [] if runs else [_floats(each) for each in _polygons(segmentation)]
            numbers, points = _floats(box or self._box_round(polygons, runs)), _floats(keypoints or ())
            size = np.nan if area is None else float(area)
        except (TypeError, KeyError, OverflowError):
            raise ValueError("its box, mask or keypoints are not plain numbers") from None
        if len(numbers) != 4 or len(points) % 3 or any(len(each) % 2 for each in polygons):
            raise ValueError("a box needs four numbers, a polygon pairs of them, and a keypoint three")
        if runs:
            self._runs[len(self)] = runs["counts"]
        for polygon in polygons:
            self._corners += polygon
            self._polygon_ends.append(len(self._corners))
        self._object_ends.append(len(self._polygon_ends) - 1)
        self._keypoints += points
        self._keypoint_ends.append(len(self._keypoints))
        self._boxes += numbers
        self._areas.append(size)
        self._flags.append(flag)
        self.images.append(image)
        self.labels.append(label)

    def annotations(
        self, images: Mapping[str, Any], frames: Rows, classes: Classes, places: Sequence[str]
    ) -> Annotations:
        """`images` are columns to keep, and `frames` each image's height and width. `places` name them in messages.

        By now `self.images` and `self.labels` must be rows and class indices, with -1 to leave an object out.
        """
        owners, labels, count = np.asarray(self.images), np.asarray(self.labels), len(frames)
        boxes, is_kept = self.as_corners(), (owners >= 0) & (labels >= 0)
        limits = np.tile(np.where(frames > 0, frames, np.inf)[owners, ::-1], 2)
        self._check(boxes, is_kept, (limits == RELATIVE).all(axis=1), places)
        clipped = boxes.clip(0, limits)
        is_empty = is_kept & ~(clipped[:, 2:] > clipped[:, :2]).all(axis=1)
        is_kept &= ~is_empty
        # YOLO's rounded fractions overhang by a hair as a rule.
        is_clipped = is_kept & (np.abs(clipped - boxes) > 1e-4).any(axis=1)
        order = np.flatnonzero(is_kept)[np.argsort(owners[is_kept], kind="stable")]
        counts = [np.bincount(owners[each], minlength=count) for each in (is_clipped, is_empty, is_kept)]
        polygons = pa.LargeListArray.from_arrays(np.asarray(self._polygon_ends), np.asarray(self._corners))
        objects = {
            "box": _rows(clipped),
            "label": labels,
            "flag": np.asarray(self._flags),
            "area": np.asarray(self._areas),
            "polygons": pa.LargeListArray.from_arrays(np.asarray(self._object_ends), polygons),
            "runs": pa.array(map(self._runs.get, range(len(self))), pa.large_binary(), size=len(self)),
            "keypoints": _rows(self._alike_keypoints()),
        }
        problems = pa.array(map(self.problems.get, range(count)), pa.string(), size=count)
        columns = {**images, **dict(zip(_PER_IMAGE, [*frames.T, *counts], strict=True)), "problem": problems}
        return Annotations(
            pa.table(columns, metadata={"classes": json.dumps(vars(classes))}), pa.table(objects).take(order)
        )

    def as_corners(self) -> Floats:
        boxes = np.array(self._boxes).reshape(-1, 4)
        if self._box_format in ("cxcywh", "yolo"):
            boxes[:, :2] -= boxes[:, 2:] / 2
        if self._box_format != "xyxy":
            boxes[:, 2:] += boxes[:, :2]
        return boxes

    def _box_round(self, polygons: Sequence[Sequence[float]], runs: Any) -> list[float]:
        if not (polygons or runs):
            raise ValueError("it has neither a box nor a mask")
        if runs:
            left, top, width, height = coco.toBbox(runs).tolist()
        else:
            across, down = ([value for each in polygons for value in each[axis::2]] for axis in range(2))
            left, top, width, height = min(across), min(down), max(across) - min(across), max(down) - min(down)
        if self._box_format == "xyxy":
            return [left, top, left + width, top + height]
        return (
            [left, top, width, height]
            if self._box_format == "xywh"
            else [left + width / 2, top + height / 2, width, height]
        )

    def _check(self, boxes: Floats, is_kept: Any, is_relative: Any, places: Sequence[str]) -> None:
        if is_kept.any() and not is_relative[is_kept].any() and np.abs(boxes[is_kept]).max() <= 1:
            raise DataError(
                f"No box reaches past 1, from {places[self.images[int(is_kept.argmax())]]} on, so they are fractions "
                'where pixels belong. Scale them. A manifest of centres and sizes may have box_format="yolo".'
            )
        faults = {
            "is not four numbers": ~np.isfinite(boxes).all(axis=1),
            "is in pixels, where fractions of the image belong": is_relative
            & (np.abs(boxes) > _MOST_FRACTION).any(axis=1),
            "has a side below zero; is its format right?": (boxes[:, 2:] < boxes[:, :2]).any(axis=1),
        }
        for cause, is_faulty in faults.items():
            for at in np.flatnonzero(is_faulty & is_kept).tolist():
                written = ", ".join(f"{each:g}" for each in self._boxes[4 * at : 4 * at + 4])
                self.problems.setdefault(self.images[at], f"{places[self.images[at]]}: the box [{written}] {cause}")

    def _alike_keypoints(self) -> Floats:
        """An object with fewer than the most has the rest unseen."""
        counts = np.diff(self._keypoint_ends)
        keypoints = np.zeros((len(self), counts.max(initial=0)))
        keypoints[np.arange(keypoints.shape[1]) < counts[:, None]] = self._keypoints
        return keypoints


def _rows(values: Floats) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], values.ravel())


def _floats(values: Any) -> "array[float]":
    """Some exporters put their numbers in quotes."""
    if isinstance(values, list) and values and isinstance(values[0], str) and all(map(_NUMBER.fullmatch, values)):
        values = map(float, values)
    return array("d", values)


def _polygons(segmentation: Any) -> list[Any]:
    """A line or a point has no inside."""
    polygons = [segmentation] if segmentation and not isinstance(segmentation[0], Sequence) else segmentation or ()
    return [each for each in polygons if len(each) >= 2 * _LEAST_CORNERS]


def _compressed(runs: Mapping[str, Any]) -> dict[str, Any]:
    counts, (height, width) = runs["counts"], runs["size"]
    if isinstance(counts, str | bytes):
        return {"size": [height, width], "counts": counts.encode() if isinstance(counts, str) else counts}
    if sum(counts) != height * width:
        raise ValueError(f"its mask's runs do not add up to {width}×{height}")
    compressed: dict[str, Any] = coco.frPyObjects(dict(runs), height, width)
    return compressed
