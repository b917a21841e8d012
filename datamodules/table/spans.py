"""Images that lie within archives, which must not change under them."""

import gzip
import io
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from datamodules.errors import DataError
from datamodules.system.hashing import Hashes, has_repeats, hash_strings, keyed
from datamodules.system.progress import track
from datamodules.system.storage import (
    File,
    LocalFile,
    RemoteFile,
    changed_since_setup,
)
from datamodules.table.columns import Arrow, Rows
from datamodules.table.images import ImageColumn, read_span

MAX_INFLATED_BYTES = 1 << 30
_GZIP = b"\x1f\x8b"


def past_the_limit(limit: int) -> DataError:
    return DataError(f"it inflates past the limit of {limit >> 20:,} MiB")


def gunzipped(data: bytes, limit: int) -> bytes:
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (zlib.error, EOFError, gzip.BadGzipFile) as error:
        raise DataError(f"its compression is damaged: {error}") from None
    if len(content) > limit:
        raise past_the_limit(limit)
    return content


def without_gz(name: str) -> str:
    """WebDataset takes "7.txt.gz" for a compressed "7.txt"."""
    return name[:-3] if name.lower().endswith(".gz") and "." in name[:-3].rpartition("/")[2] else name


def read_unchanged(file: LocalFile, offset: int, size: int) -> bytes:
    try:
        return read_span(file.title, offset, size, file.check_unchanged)
    except FileNotFoundError:
        raise changed_since_setup(file.title) from None


@dataclass(eq=False)
class Spans(ImageColumn):
    """Images at offsets in larger files. A file that changes after the column is made is an error.

    Args:
        archives: The paths of the files to read.
        titles: What the user knows each of them as.
        archive_of: For each image, the number of its file.
        offsets: Where each image starts.
        sizes: How many bytes each has.
        members: The name of each within its file.
        checksums: Equal for copies of one image, which a split then keeps together. None takes no two for copies.

    Examples:
        >>> Spans(["all.bin"], ["all.bin"], np.zeros(2, int), offsets, sizes, pa.array(["a", "b"]))
    """

    archives: Sequence[str | File]
    titles: Sequence[str]
    archive_of: Rows
    offsets: Rows
    sizes: Rows
    members: Arrow
    checksums: Hashes | None = None

    def __post_init__(self) -> None:
        self._files = [each if isinstance(each, File) else LocalFile(os.fspath(each)) for each in self.archives]
        self._stamps = [file.stamp() for file in self._files]

    def __len__(self) -> int:
        return len(self.offsets)

    def read(self, row: int, limit: int | None = None) -> bytes:
        data = self.read_stored(row, limit)
        return self.inflated(self.read_stored(row) if limit and data.startswith(_GZIP) else data, row)

    def read_stored(self, row: int, limit: int | None = None) -> bytes:
        file, start, size = self._files[self.archive_of[row]], int(self.offsets[row]), int(self.sizes[row])
        size = min(size, limit or size)
        return file.read(start, start + size) if isinstance(file, RemoteFile) else read_unchanged(file, start, size)

    def inflated(self, data: bytes, row: int) -> bytes:
        is_gzipped = data.startswith(_GZIP) and without_gz(name := self.members[row].as_py()) != name
        return gunzipped(data, MAX_INFLATED_BYTES) if is_gzipped else data

    def name(self, row: int) -> str:
        return f"{self.titles[self.archive_of[row]]}, member {self.members[row].as_py()}"

    def stamp(self, row: int) -> bytes:
        if isinstance(file := self._files[self.archive_of[row]], LocalFile):
            file.check_unchanged()
        return b"%b@%d" % (self._stamps[self.archive_of[row]], self.offsets[row])

    @cached_property
    def hashes(self) -> Hashes:
        hashes = hash_strings(self.members) ^ keyed(self.archive_of, 0)
        if self.checksums is None or not has_repeats(self.checksums):
            return hashes
        _, first, group = np.unique(self._confirmed(self.checksums), return_index=True, return_inverse=True)
        of_first_copy: Hashes = hashes[first][group]
        return of_first_copy

    def _confirmed(self, checksums: Hashes) -> Hashes:
        """The checksums of local files may cover only the start of an image, so those that agree are read whole."""
        if isinstance(self._files[0], RemoteFile):
            return checksums
        _, group, counts = np.unique(checksums, return_inverse=True, return_counts=True)
        rows, confirmed = np.flatnonzero(counts[group] > 1).tolist(), checksums.copy()
        confirmed[rows] = [xxhash.xxh3_64_intdigest(self.read(row)) for row in track(rows, "Comparing copies")]
        return confirmed
