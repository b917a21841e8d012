"""The column of each image's objects. They lie end to end in an Arrow table, with no Python object for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from datamodules.system.hashing import Hashes, keyed
from datamodules.table.columns import Column, Rows

Floats = npt.NDArray[np.float64]
BACKGROUND = "__background__"  # the name of class 0, for detectors that keep that number for none
RELATIVE = 1  # the height and width of a frame whose coordinates are fractions; 0 is pixels, at a size unknown


class Flag(IntEnum):
    NONE = 0
    CROWD = 1  # a region of many, which training leaves out and evaluation ignores
    DIFFICULT = 2  # trained on, but ignored in evaluation


@dataclass(eq=False)
class Objects(Column):
    """Row `i` has the objects `starts[i]` up to `ends[i]`, in a frame of the height and width `frames[i]`.

    `table` has each one's `box` as XYXY, `flag`, `area`, `polygons`, `runs` (COCO's RLE) and `keypoints`. Its class is
    in `labels`, where -1 leaves it out. `mended` counts each row's boxes that were clipped, and dropped as empty.
    """

    starts: Rows
    ends: Rows
    frames: Rows
    mended: Rows
    table: pa.Table
    labels: Rows
    title: str
    category_ids: Mapping[str, int] = field(default_factory=dict)  # the source's own, by class name
    mirrored: Sequence[int] | None = None  # which keypoint each becomes in a mirror, if that is known

    def __len__(self) -> int:
        return len(self.starts)

    def rows_of(self, row: int) -> Rows:
        rows = np.arange(self.starts[row], self.ends[row])
        kept: Rows = rows[self.labels[rows] >= 0]
        return kept

    def take(self, rows: Rows) -> list[list[dict[str, Any]]]:
        return [
            [{**self.table.slice(at, 1).to_pylist()[0], "label": int(self.labels[at])} for at in self.rows_of(row)]
            for row in rows.tolist()
        ]

    def gather(self, rows: Rows) -> Self:
        return replace(self, **{name: getattr(self, name)[rows] for name in ("starts", "ends", "frames", "mended")})

    def renumbered(self, numbers: Rows) -> Self:
        return replace(self, labels=np.append(numbers, -1)[self.labels])

    @cached_property
    def boxes(self) -> Floats:
        return self._numbers("box").reshape(-1, 4)

    @cached_property
    def flags(self) -> npt.NDArray[np.int8]:
        return np.asarray(self.table["flag"])

    @cached_property
    def areas(self) -> Floats:
        """NaN where the source gives none."""
        return np.asarray(self.table["area"])

    @cached_property
    def keypoints(self) -> Floats:
        """For each object and keypoint: x, y and COCO's visibility."""
        numbers = self._numbers("keypoints")
        return numbers.reshape(len(self.table), len(numbers) // (3 * len(self.table) or 1), 3)

    @cached_property
    def has_masks(self) -> bool:
        return bool(len(self.table["polygons"].chunk(0).values) or self.table["runs"].null_count < len(self.table))

    def _numbers(self, name: str) -> Floats:
        return np.asarray(self.table[name].chunk(0).flatten())

    def owners(self) -> tuple[Rows, Rows]:
        """Every object that is not left out, as its row of the column and its row of the table."""
        counts = self.ends - self.starts
        owners = np.repeat(np.arange(len(self)), counts)
        rows = np.arange(len(owners)) + (self.starts - counts.cumsum() + counts)[owners]
        return owners[self.labels[rows] >= 0], rows[self.labels[rows] >= 0]

    @cached_property
    def rarest_classes(self) -> Rows:
        """Of each row, which a split is stratified by. Rows without objects get a class of their own, the last."""
        owners, rows = self.owners()
        counts = np.append(np.bincount(self.labels[rows]), len(rows) + 1)
        by_rarity = np.argsort(counts, kind="stable")
        ranks = np.full(len(self), len(counts) - 1)
        np.minimum.at(ranks, owners, np.argsort(by_rarity)[self.labels[rows]])
        return np.asarray(by_rarity[ranks])

    @cached_property
    def hashes(self) -> Hashes:
        owners, rows = self.owners()
        each = keyed(self.labels[rows], 0)
        for side in self.boxes[rows].T:
            each = keyed(each ^ np.ascontiguousarray(side).view(np.uint64), 0)
        hashes = np.zeros(len(self), np.uint64)
        np.add.at(hashes, owners, each)
        return hashes
