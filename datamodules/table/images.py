"""Columns of images. They say where each image lies, and read its bytes when asked."""

import io
import os
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from PIL import Image

from datamodules.errors import DataError
from datamodules.system.hashing import Hashes, hash_strings, keyed
from datamodules.system.storage import RemoteFile, common_folder, file_stamp, is_url, without_secrets
from datamodules.table.columns import Arrow, Column, Rows

MAX_FILE_BYTES = 2 << 30


class ImageColumn(Column):
    @property
    def nameless(self) -> bool:
        """Whether an image is known only by its content, so that ids may shift when rows are added."""
        return False

    @abstractmethod
    def read(self, row: int, limit: int | None = None) -> bytes:
        """The encoded image. With a limit, that many bytes from its start are enough."""

    @abstractmethod
    def name(self, row: int) -> str:
        """Where the image lies, for a message."""

    def stamp(self, row: int) -> bytes:
        """Bytes that differ for another image, and once this one has changed."""
        return xxhash.xxh3_128_digest(self.read(row))

    def take(self, rows: Rows) -> Sequence[Any]:
        return [self.read(row) for row in rows.tolist()]

    def gather(self, rows: Rows) -> "ImageColumn":
        return Gathered(self, rows)


@dataclass(eq=False)
class Files(ImageColumn):
    """`paths` start from `root`. `lines` tell where in `manifest` each one is listed."""

    root: str
    paths: Arrow
    manifest: str = ""
    lines: Arrow | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, row: int) -> str:
        path = os.fsdecode(self.paths[row].as_py() or "")
        return path if is_url(path) else os.path.join(self.root, path)

    def read(self, row: int, limit: int | None = None) -> bytes:
        path = self.path(row)
        return RemoteFile(path).read() if is_url(path) else read_span(path, 0, limit)

    def name(self, row: int) -> str:
        line = self.lines is not None and self.lines[row].as_py()
        return f"{self.path(row)} ({self.manifest}, line {line})" if line else without_secrets(self.path(row))

    def stamp(self, row: int) -> bytes:
        path = self.path(row)
        return RemoteFile(path).stamp() if is_url(path) else file_stamp(path)

    @cached_property
    def hashes(self) -> Hashes:
        return hash_strings(self.paths)


@dataclass(eq=False)
class Spans(ImageColumn):
    """Members of archives. `archives` are the files to read, `titles` what the user knows them as."""

    archives: Sequence[str]
    titles: Sequence[str]
    archive_of: Rows
    offsets: Rows
    sizes: Rows
    members: Arrow

    def __len__(self) -> int:
        return len(self.offsets)

    def read(self, row: int, limit: int | None = None) -> bytes:
        size = int(self.sizes[row])
        return read_span(self.archives[self.archive_of[row]], int(self.offsets[row]), min(size, limit or size))

    def name(self, row: int) -> str:
        return f"{self.titles[self.archive_of[row]]}, member {self.members[row].as_py()}"

    def stamp(self, row: int) -> bytes:
        return b"%b@%d" % (file_stamp(self.archives[self.archive_of[row]]), self.offsets[row])

    @cached_property
    def hashes(self) -> Hashes:
        return hash_strings(self.members) ^ keyed(self.archive_of, 0)


@dataclass(eq=False)
class Embedded(ImageColumn):
    """Bytes within the table. A row without bytes is the file of that row in `files`."""

    content: Arrow
    title: str
    files: Files | None = None

    @classmethod
    def of(cls, array: Arrow, title: str, root: str = "") -> "Embedded":
        """From binary values, or from the `datasets` library's pairs of bytes and path."""
        if not pa.types.is_struct(array.type):
            return cls(array, title)
        has_paths = array.type.get_field_index("path") >= 0
        return cls(
            pc.struct_field(array, "bytes"), title, Files(root, pc.struct_field(array, "path")) if has_paths else None
        )

    def __len__(self) -> int:
        return len(self.content)

    @property
    def nameless(self) -> bool:
        return True

    def _file(self, row: int) -> Files | None:
        return self.files if self.files and not self.content[row].is_valid and self.files.paths[row].is_valid else None

    def read(self, row: int, limit: int | None = None) -> bytes:
        if files := self._file(row):
            return files.read(row, limit)
        return self.content[row].as_py() or b""

    def name(self, row: int) -> str:
        files = self._file(row)
        return files.name(row) if files else f"{self.title}, row {row}"

    def stamp(self, row: int) -> bytes:
        files = self._file(row)
        return files.stamp(row) if files else super().stamp(row)

    @cached_property
    def stored_paths(self) -> Arrow | None:
        """Without the folder that they share, which differs between machines."""
        if self.files is None or self.files.paths.null_count == len(self):
            return None
        shared = common_folder(*pc.min_max(self.files.paths).as_py().values())
        return pc.utf8_slice_codeunits(self.files.paths, len(shared))

    @cached_property
    def hashes(self) -> Hashes:
        hashes = hash_strings(self.content)
        if self.content.null_count and self.stored_paths is not None:
            return np.where(np.asarray(self.content.is_valid()), hashes, hash_strings(self.stored_paths))
        return hashes


@dataclass(eq=False)
class Arrays(ImageColumn):
    """Images that are decoded already: N×H×W×C bytes, with one channel or three."""

    pixels: npt.NDArray[np.uint8]
    title: str

    def __post_init__(self) -> None:
        self.pixels = np.ascontiguousarray(self.pixels).reshape(*self.pixels.shape[:3], -1)

    def __len__(self) -> int:
        return len(self.pixels)

    def read(self, row: int, limit: int | None = None) -> bytes:
        """As a PNG, for the tools that want a file."""
        out = io.BytesIO()
        Image.fromarray(self.pixels[row] if self.pixels.shape[3] == 3 else self.pixels[row, ..., 0]).save(out, "PNG")
        return out.getvalue()

    def name(self, row: int) -> str:
        return f"{self.title}, image {row}"

    @cached_property
    def hashes(self) -> Hashes:
        return keyed(np.arange(len(self)), 0)


@dataclass(eq=False)
class Gathered(ImageColumn):
    """Some rows of another column, in any order and any number of times."""

    column: ImageColumn
    rows: Rows

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nameless(self) -> bool:
        return self.column.nameless

    def read(self, row: int, limit: int | None = None) -> bytes:
        return self.column.read(int(self.rows[row]), limit)

    def name(self, row: int) -> str:
        return self.column.name(int(self.rows[row]))

    def stamp(self, row: int) -> bytes:
        return self.column.stamp(int(self.rows[row]))

    @cached_property
    def hashes(self) -> Hashes:
        return self.column.hashes[self.rows]


def read_span(path: str, offset: int, size: int | None) -> bytes:
    """`size` bytes of a file, or all of it. Each system call passes the GIL around, so this makes few."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END) if size is None else size
        if size >= MAX_FILE_BYTES:
            os.read(descriptor, 0)  # a folder seeks to a huge size too, and fails here with the true cause
            raise DataError(f"{size:,} bytes is past the limit of {MAX_FILE_BYTES >> 30} GiB for one image")
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)
