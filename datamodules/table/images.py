"""Columns of images. They say where each image lies, and read its bytes when asked."""

import io
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from PIL import Image

from datamodules.errors import DataError
from datamodules.system.hashing import Hashes, hash_strings, keyed
from datamodules.system.retry import NotFoundError, without_secrets
from datamodules.system.storage import RemoteFile, common_folder, file_stamp, is_url
from datamodules.table.columns import Arrow, Column, Rows

MAX_FILE_BYTES = 2 << 30

_EXCERPT = 16 << 10


class ImageColumn(Column):
    """Images that lie somewhere. A subclass adds `__len__`, `read` and `name`; `read` is called from several threads.

    Examples:
        >>> class Blobs(ImageColumn):
        ...     def __len__(self): return len(keys)
        ...     def read(self, row, limit=None): return store.get(keys[row])
        ...     def name(self, row): return keys[row]
    """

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

    def excerpt(self, row: int) -> bytes:
        """A few bytes that are quick to get, the same for a copy of the data, and seldom for another image."""
        return self.read(row, _EXCERPT)[:_EXCERPT]

    def local_path(self, row: int) -> str | None:
        """If the image is a file of its own on this machine."""
        return None

    def take(self, rows: Rows) -> Sequence[Any]:
        return [self.read(row) for row in rows.tolist()]

    def gather(self, rows: Rows) -> "ImageColumn":
        return Gathered(self, rows)


@dataclass(eq=False)
class Files(ImageColumn):
    """Images that are files.

    Args:
        root: The folder that the paths start from.
        paths: An Arrow array with a path for each row.
        manifest: The file that lists them, for messages.
        lines: Where in `manifest` each is listed.

    Examples:
        >>> Files("photos", pa.array(["ant/1.jpg", "bee/2.jpg"]))
    """

    root: str
    paths: Arrow
    manifest: str = ""
    lines: Arrow | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, row: int) -> str:
        path = os.fsdecode(self.paths[row].as_py() or "")
        return path if path.startswith("/") or is_url(path) else self._prefix + path

    @cached_property
    def _prefix(self) -> str:
        return os.path.join(self.root, "")

    def read(self, row: int, limit: int | None = None) -> bytes:
        path = self.path(row)
        return _ask(RemoteFile(path).read) if is_url(path) else read_span(path, 0, limit)

    def name(self, row: int) -> str:
        line = self.lines is not None and self.lines[row].as_py()
        listed = (
            f" ({self.manifest}, line {line})" if line else f" (listed in {self.manifest})" if self.manifest else ""
        )
        return without_secrets(self.path(row)) + listed

    def local_path(self, row: int) -> str | None:
        return None if is_url(path := self.path(row)) else path

    def gather(self, rows: Rows) -> Self:
        return replace(self, paths=self.paths.take(rows), lines=None if self.lines is None else self.lines.take(rows))

    def excerpt(self, row: int) -> bytes:
        return b"" if is_url(self.path(row)) else super().excerpt(row)

    def stamp(self, row: int) -> bytes:
        path = self.path(row)
        return _ask(RemoteFile(path).stamp) if is_url(path) else file_stamp(path)

    @cached_property
    def hashes(self) -> Hashes:
        return hash_strings(self.paths)


@dataclass(eq=False)
class Embedded(ImageColumn):
    """Encoded images within the table.

    Args:
        content: An Arrow array of bytes.
        title: What to call it in messages.
        files: Where a row without bytes has its file.

    Examples:
        >>> Embedded(pa.array([jpeg_bytes]), "samples.db")
    """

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

    def local_path(self, row: int) -> str | None:
        files = self._file(row)
        return files.local_path(row) if files else None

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
    """Images that are decoded already.

    Args:
        pixels: N×H×W×C bytes, with one channel or three.
        title: What to call them in messages.
        as_tensors: Whether a transform gets them as tensors, unless it asks for PIL images.

    Examples:
        >>> Arrays(np.zeros((100, 32, 32, 3), np.uint8), "tiles")
    """

    pixels: npt.NDArray[np.uint8]
    title: str = "the array"
    as_tensors: bool = False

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

    def excerpt(self, row: int) -> bytes:
        return bytes(self.pixels[row].data)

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

    def excerpt(self, row: int) -> bytes:
        return self.column.excerpt(int(self.rows[row]))

    def local_path(self, row: int) -> str | None:
        return self.column.local_path(int(self.rows[row]))

    @cached_property
    def hashes(self) -> Hashes:
        return self.column.hashes[self.rows]


def _ask(request: Callable[[], bytes]) -> bytes:
    """Where a URL is one image, its absence is that sample's fault."""
    try:
        return request()
    except NotFoundError as error:
        raise DataError(str(error)) from None


def read_span(path: str, offset: int, size: int | None, check: Callable[[int], None] | None = None) -> bytes:
    """`size` bytes of a file, or all of it. `check` gets its descriptor after the read.

    Each system call passes the GIL around, so this makes few.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END) if size is None else size
        if size >= MAX_FILE_BYTES:
            os.read(descriptor, 0)  # a folder seeks to a huge size too, and fails here with the true cause
            raise DataError(f"{size:,} bytes is past the limit of {MAX_FILE_BYTES >> 30} GiB for one image")
        data = os.pread(descriptor, size, offset)
        if check:
            check(descriptor)
        return data
    finally:
        os.close(descriptor)
