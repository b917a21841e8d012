"""Files that lie within a zip or tar archive, which is read in place."""

import errno
import os
import struct
from dataclasses import dataclass, replace
from typing import Self

import deflate
import numpy as np
import numpy.typing as npt

from datamodules.errors import DataError
from datamodules.system.storage import LocalFile
from datamodules.table.columns import Rows
from datamodules.table.images import Files
from datamodules.table.spans import MAX_INFLATED_BYTES, past_the_limit, read_unchanged

PLAIN, STORED, DEFLATED = -1, 0, 8  # a tar's member, and zip's numbers for its methods
# `length` bytes at `offset` hold the `size` bytes of a member. A length below 0 marks a name that is not there.
ENTRY = np.dtype([("offset", "<i8"), ("length", "<i8"), ("size", "<i8"), ("method", "<i8"), ("crc", "<i8")])
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field that follow it


def read_member(file: LocalFile, entry: np.void, limit: int | None = None) -> bytes:
    offset, length, size, method, crc = entry.item()
    if length < 0:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if method == PLAIN:
        return read_unchanged(file, offset, min(length, limit or length))
    if size > MAX_INFLATED_BYTES:
        raise past_the_limit(MAX_INFLATED_BYTES)
    record = read_unchanged(file, offset, length)
    try:
        data = memoryview(record)[_ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(record)) :]
        # libdeflate stops at the declared size, whatever the data would inflate to.
        content = bytes(deflate.deflate_decompress(data, size) if method == DEFLATED and size else data[:size])
    except (struct.error, deflate.DeflateError):
        content = None
    if content is None or deflate.crc32(content) != crc:
        raise DataError("the archive is damaged there")
    return content


@dataclass(eq=False, kw_only=True)
class Archived(Files):
    """Their paths go through the archive, as "photos.zip/ant/1.jpg" does."""

    file: LocalFile
    entries: npt.NDArray[np.void]

    def read(self, row: int, limit: int | None = None) -> bytes:
        return read_member(self.file, self.entries[row], limit)

    def local_path(self, row: int) -> None:
        return None

    def stamp(self, row: int) -> bytes:
        self.file.check_unchanged()
        return b"%b@%b" % (self.file.stamp(), self.entries[row].tobytes())

    def gather(self, rows: Rows) -> Self:
        return replace(super().gather(rows), entries=self.entries[rows])
