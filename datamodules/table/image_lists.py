"""The column of samples that have any number of images each."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from datamodules.system.hashing import Hashes
from datamodules.table.columns import Column, Rows
from datamodules.table.images import ImageColumn


@dataclass(eq=False)
class ImageLists(Column):
    """Row `i` has `counts[i]` of the `images`, from `starts[i]` on."""

    starts: Rows
    counts: Rows
    images: ImageColumn

    @classmethod
    def of(cls, counts: Rows, images: ImageColumn) -> Self:
        return cls(counts.cumsum() - counts, counts, images)

    def __len__(self) -> int:
        return len(self.starts)

    def image_rows(self, rows: Rows) -> Rows:
        """Those of all these rows' images, end to end."""
        counts = self.counts[rows]
        found: Rows = np.arange(counts.sum()) + np.repeat(self.starts[rows] - counts.cumsum() + counts, counts)
        return found

    def take(self, rows: Rows) -> list[list[bytes]]:
        return [list(self.images.take(self.image_rows(row))) for row in rows[:, None]]

    def gather(self, rows: Rows) -> Self:
        return replace(self, starts=self.starts[rows], counts=self.counts[rows])

    def linked(self, own: Hashes) -> Hashes:
        """Equal for rows that share an image, directly or through other rows. One without images keeps its `own`."""
        keys = np.where(self.counts > 0, np.iinfo(np.uint64).max, own)
        owners = np.repeat(np.arange(len(self)), self.counts)
        least, image_of = np.unique(self.images.hashes[self.image_rows(np.arange(len(self)))], return_inverse=True)
        while True:
            np.minimum.at(keys, owners, least[image_of])
            if np.array_equal(keys[owners], least[image_of]):
                return keys
            np.minimum.at(least, image_of, keys[owners])

    @cached_property
    def hashes(self) -> Hashes:
        """Equal for rows with the same images, in any order."""
        sums = np.append(np.uint64(0), self.images.hashes.cumsum())
        hashes: Hashes = sums[self.starts + self.counts] - sums[self.starts]
        return hashes
