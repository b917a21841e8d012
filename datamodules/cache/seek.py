"""Seek indexes: for each JPEG, places from which its codes can be read without those before.

For the same memory they save far more time than pixels do, so they have first call on the cache.
"""

import numpy as np
import xxhash

from datamodules.decode.jpeg_crop import NO_MARKS, Marks
from datamodules.system.shared_memory import MappedFile

MOST_BYTES = 4096  # for an image
LEAST_BYTES = 128


class SeekIndexes:
    """A row of words for each image: a hash of its file, then its marks. Pages that no image uses cost nothing."""

    def __init__(self, file: MappedFile, rows: int, row_bytes: int) -> None:
        self._file, self._words = file, row_bytes // 8
        file.grow(8 * self._words * max(rows, 1))

    def marks(self, row: int, data: bytes) -> Marks:
        """For decoding to use and fill in. A file that has changed since its first decode does without."""
        words = self._file.view(1).view(np.uint64)[row * self._words : (row + 1) * self._words]
        content = xxhash.xxh3_64_intdigest(data)
        if not words[0]:
            words[0] = content
        return words[1:] if words[0] == content else NO_MARKS
