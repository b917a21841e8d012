"""Seek indexes: for each JPEG, places from which its codes can be read without those before.

For the same memory they save far more time than pixels do, so they have first call on the cache.
"""

import math
from functools import cached_property

import numpy as np
import xxhash

from datamodules.decode.jpeg_crop import NO_MARKS, Marks
from datamodules.system.shared_memory import MappedFile

MOST_BYTES = 4096  # for an image
LEAST_BYTES = 128


class SeekIndexes:
    """A row of words for each image: a hash of its file, then its marks. Pages that no image uses cost nothing."""

    def __init__(self, file: MappedFile, rows: int, row_bytes: int) -> None:
        self._file, self._shape = file, (max(rows, 1), row_bytes // 8)
        file.grow(8 * math.prod(self._shape))

    @cached_property
    def _table(self) -> Marks:
        return self._file.view(1).view(np.uint64).reshape(self._shape)

    def has(self, row: int) -> bool:
        return bool(self._table[row, 0])

    def marks(self, row: int, data: bytes) -> Marks:
        """For decoding to use and fill in. A file that has changed since its first decode does without."""
        words, content = self._table[row], xxhash.xxh3_64_intdigest(data)
        if not words[0]:
            words[0] = content
        return words[1:] if words[0] == content else NO_MARKS

    def __getstate__(self) -> dict[str, object]:
        """A worker maps the file itself, or it would get a copy."""
        return {"_file": self._file, "_shape": self._shape}
