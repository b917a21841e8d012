"""Columns of images on object storage, which are fetched a block of many images at a time."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from datamodules.errors import StorageError
from datamodules.system.hashing import Hashes
from datamodules.system.progress import track
from datamodules.system.storage import RemoteFile, changed_since_setup
from datamodules.table.columns import Rows
from datamodules.table.images import Embedded, ImageColumn
from datamodules.table.spans import Spans

_LARGEST_BLOCK, _SMALLEST_BLOCK = 8 << 20, 256 << 10
_LEAST_BLOCKS = 64  # in a small data set, so that ranks share few


class RemoteColumn(ImageColumn):
    @property
    @abstractmethod
    def block_of(self) -> Rows: ...

    @property
    @abstractmethod
    def block_bytes(self) -> int:
        """The usual size of a block."""

    @abstractmethod
    def shapes(self) -> Rows:
        """Each image's stored height and width, and its EXIF orientation. Zeros stand for a bad one."""

    @abstractmethod
    def fetch(self, block: int) -> Any: ...

    @abstractmethod
    def extract(self, fetched: Any, row: int) -> bytes: ...

    def excerpt(self, row: int) -> bytes:
        return self.stamp(row)


@dataclass(eq=False)
class RemoteSpans(RemoteColumn):
    """Members of remote archives. A block is the members that start within one stretch of an archive.

    `checksums` are those of the members when they were indexed. No server needs to cooperate for them to show a change.
    """

    spans: Spans
    files: Sequence[RemoteFile]
    checksums: Hashes
    indexed_shapes: Rows

    def __len__(self) -> int:
        return len(self.spans)

    def read(self, row: int, limit: int | None = None) -> bytes:
        return self._checked(self.spans.read_stored(row), row)

    def name(self, row: int) -> str:
        return self.spans.name(row)

    def stamp(self, row: int) -> bytes:
        return b"%d %d" % (self.checksums[row], self.spans.sizes[row])

    def gather(self, rows: Rows) -> Self:
        spans = self.spans
        arrays = {name: getattr(spans, name)[rows] for name in ("archive_of", "offsets", "sizes")}
        copies = None if spans.checksums is None else spans.checksums[rows]
        spans = replace(spans, members=spans.members.take(rows), checksums=copies, **arrays)
        return replace(self, spans=spans, checksums=self.checksums[rows], indexed_shapes=self.indexed_shapes[rows])

    def shapes(self) -> Rows:
        return self.indexed_shapes

    @cached_property
    def hashes(self) -> Hashes:
        return self.spans.hashes

    @cached_property
    def block_bytes(self) -> int:
        return min(_LARGEST_BLOCK, max(_SMALLEST_BLOCK, sum(file.size for file in self.files) // _LEAST_BLOCKS))

    @cached_property
    def _first_blocks(self) -> Rows:
        return np.cumsum([0, *(file.size // self.block_bytes + 1 for file in self.files)])

    @cached_property
    def block_of(self) -> Rows:
        blocks: Rows = self._first_blocks[self.spans.archive_of] + self.spans.offsets // self.block_bytes
        return blocks

    @cached_property
    def _bounds(self) -> tuple[Rows, Rows]:
        starts, ends = np.full(self._first_blocks[-1], 1 << 62), np.zeros(self._first_blocks[-1], np.int64)
        np.minimum.at(starts, self.block_of, self.spans.offsets)
        np.maximum.at(ends, self.block_of, self.spans.offsets + self.spans.sizes)
        return starts, ends

    def fetch(self, block: int) -> tuple[int, bytes]:
        start, end = (int(bound[block]) for bound in self._bounds)
        file = self.files[int(np.searchsorted(self._first_blocks, block, side="right")) - 1]
        try:
            return start, file.read(start, end) if end > start else b""
        except StorageError:
            file.check_unchanged()  # a shorter file in its place is the likelier cause
            raise

    def extract(self, fetched: tuple[int, bytes], row: int) -> bytes:
        start = int(self.spans.offsets[row]) - fetched[0]
        return self._checked(fetched[1][start : start + int(self.spans.sizes[row])], row)

    def _checked(self, data: bytes, row: int) -> bytes:
        if xxhash.xxh3_64_intdigest(data) != self.checksums[row]:
            raise changed_since_setup(self.files[int(self.spans.archive_of[row])].title)
        return self.spans.inflated(data, row)


@dataclass(eq=False)
class RemoteParquet(RemoteColumn):
    """A column of remote Parquet files. A block is a row group; each row's is `groups[group_of[row]]`."""

    column: str
    groups: Sequence[tuple[RemoteFile, pq.FileMetaData, int]]
    group_of: Rows
    row_in_group: Rows
    survey: Callable[[RemoteFile, pq.FileMetaData, str], Hashes]  # a row for each image: its hash, then its shape
    _latest: tuple[int, Embedded] | None = None  # for the tools, which read row after row

    def __len__(self) -> int:
        return len(self.group_of)

    def read(self, row: int, limit: int | None = None) -> bytes:
        latest, group = self._latest, int(self.group_of[row])
        if latest is None or latest[0] != group:
            latest = self._latest = group, self.fetch(group)
        return self.extract(latest[1], row)

    def name(self, row: int) -> str:
        file, _, number = self.groups[self.group_of[row]]
        return f"{file.title}, row group {number}, row {self.row_in_group[row]}"

    def stamp(self, row: int) -> bytes:
        file, _, number = self.groups[self.group_of[row]]
        return b"%b %b %d %d" % (file.stamp(), self.column.encode(), number, self.row_in_group[row])

    def gather(self, rows: Rows) -> Self:
        return replace(self, group_of=self.group_of[rows], row_in_group=self.row_in_group[rows])

    @cached_property
    def hashes(self) -> Hashes:
        return np.ascontiguousarray(self._surveyed()[:, 0])

    def shapes(self) -> Rows:
        return self._surveyed()[:, 1:].astype(np.int64)

    def _surveyed(self) -> Hashes:
        files = {file: metadata for file, metadata, _ in self.groups}
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(self.survey, files, files.values(), repeat(self.column))
            hashes = np.concatenate(list(track(found, "Reading the images once", len(files))))
        starts = np.cumsum([0, *(metadata.row_group(number).num_rows for _, metadata, number in self.groups)])
        of_rows: Hashes = hashes[starts[self.group_of] + self.row_in_group]
        return of_rows

    @property
    def nameless(self) -> bool:
        return True

    @property
    def block_of(self) -> Rows:
        return self.group_of

    @cached_property
    def block_bytes(self) -> int:
        return max(1, int(np.mean([metadata.row_group(number).total_byte_size for _, metadata, number in self.groups])))

    def fetch(self, block: int) -> Embedded:
        file, metadata, number = self.groups[block]
        reader = pq.ParquetFile(pa.PythonFile(file.unbuffered(), "r"), metadata=metadata, pre_buffer=False)
        try:
            return Embedded.of(reader.read_row_group(number, [self.column], use_threads=False)[0], file.title)
        finally:
            file.check_unchanged()

    def extract(self, fetched: Embedded, row: int) -> bytes:
        return fetched.read(int(self.row_in_group[row]))
