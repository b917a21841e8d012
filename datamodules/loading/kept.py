"""What the cache holds of one column under one recipe, and whether it pays to add a picture to that."""

import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from datamodules.cache.pixels import PixelCache, offsets_in
from datamodules.kernel.bits import Bytes
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import Picture
from datamodules.table import ImageColumn
from datamodules.table.remote import RemoteColumn

# The later passes that it takes to win back the cost of keeping a picture. That is writing to new memory, and for a
# JPEG that is kept whole, decoding more than its crop.
_TO_REPAY_REMOTE, _TO_REPAY, _TO_REPAY_WHOLE_JPEG = 1, 2, 3
_ABSENT = -1  # in a memo, where 0 is a row that has not been looked for


class Progress(NamedTuple):
    """Where a task lies in its run. `passes_left` is about how often its samples will be loaded again."""

    epoch: int = 0
    is_first_pass: bool = False
    passes_left: float = math.inf


class Located(NamedTuple):
    """Pictures that lie in one block of memory, ready for a single call of the kernel."""

    memory: Bytes
    layouts: Indices
    found: npt.NDArray[np.bool_]

    def layouts_of(self, slots: Indices) -> Indices:
        """The slots are in order."""
        return self.layouts if len(slots) == len(self.layouts) else self.layouts[slots]


class KeptPictures:
    """`recipe` is all that decides a picture, and `fixed_steps` the same without what is drawn at random.

    A column that is `lasting` has a memo of each row's record, which may be `shared_as` a name.
    """

    def __init__(
        self,
        cache: PixelCache,
        column: ImageColumn,
        recipe: bytes,
        fixed_steps: bytes,
        lasting: bool,
        shared_as: str | None,
    ) -> None:
        self.cache, self._column, self._recipe, self._fixed_steps = cache, column, recipe, fixed_steps
        self._memo = cache.memo(len(column), shared_as and f"{shared_as} {recipe!r}") if lasting else None
        self._is_remote = isinstance(column, RemoteColumn)
        self._seen = self._seen_bytes = 0

    def locate(self, rows: Indices) -> Located | None:
        if self._memo and (offsets := np.maximum(offsets_in(self._memo)[rows], 0)).any():
            return Located(*self.cache.store.locate(offsets))
        return None

    def has_all(self, rows: Indices) -> bool:
        """As far as this run has seen."""
        return bool(self._memo and not self.cache.store.floor and (offsets_in(self._memo) > 0)[rows].all())

    def may_pay(self, progress: Progress) -> bool:
        """For some pictures. A `cache_dir` is for later runs too."""
        least = _TO_REPAY_REMOTE if self._is_remote else _TO_REPAY
        return self.cache.has_room and (self.cache.is_on_disk or progress.passes_left >= least)

    def pays_for_jpeg(self, size: int, progress: Progress) -> bool:
        """For one that has a seek index, and would be kept whole in so many bytes."""
        self._seen, self._seen_bytes = self._seen + 1, self._seen_bytes + size
        if progress.is_first_pass and progress.passes_left >= 1:
            all_fit = self._seen_bytes / self._seen * len(self._column) <= self.cache.room
            if not all_fit:  # files that gain nothing from an index get the room first
                return False
        return self.cache.is_on_disk or self._is_remote or progress.passes_left >= _TO_REPAY_WHOLE_JPEG

    def may_have(self, row: int) -> bool:
        """A quick look, for when nothing is to be added."""
        is_absent = self._memo is not None and offsets_in(self._memo)[row] == _ABSENT
        return not is_absent and self.cache.has_pictures

    def find(self, row: int) -> tuple[int, bytes]:
        """The offset of the row's record, or else 0 and the key of its file as that is now."""
        if self._memo and (offset := int(offsets_in(self._memo)[row])) > 0:
            return offset, b""
        key = self.cache.key(self._recipe, self._column.stamp(row))
        return self._remember(row, self.cache.follow(key) if self.cache.is_on_disk else self.cache.find(key)), key

    def find_by_content(self, row: int, key: bytes, data: bytes, reduction: int) -> tuple[int, bytes]:
        """As `find`. On a disk, a picture lies under its content, so a copy or another random crop finds it too."""
        by_content = self.cache.key(b"%b %d" % (self._fixed_steps, reduction), xxhash.xxh3_128_digest(data))
        if offset := self._remember(row, self.cache.find(by_content)):
            self.cache.link(key, by_content)
        return offset, by_content

    def put(self, row: int, picture: Picture, key: bytes, by_content: bytes | None) -> None:
        if self._remember(row, self.cache.put(by_content or key, picture)) and by_content:
            self.cache.link(key, by_content)

    def _remember(self, row: int, offset: int) -> int:
        if self._memo:
            offsets_in(self._memo)[row] = offset or _ABSENT
        return offset
