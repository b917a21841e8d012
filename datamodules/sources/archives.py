"""Zip and tar archives as folders. A path may go through one, as "photos.zip/train/ant" does; nothing is extracted."""

import io
import os
import posixpath
import re
import zipfile
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.sources.index import indexed
from datamodules.sources.naming import is_junk_file
from datamodules.sources.tar.members import members, seekable
from datamodules.system.files import nfc
from datamodules.system.storage import LocalFile, file_stamp
from datamodules.table import Files
from datamodules.table.archived import DEFLATED, ENTRY, PLAIN, STORED, Archived, read_member
from datamodules.table.columns import Arrow

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)(?=/|$)", re.IGNORECASE)
_ENCRYPTED, _UTF_8 = 1, 1 << 11  # flags of a zip's member
_ABSENT = np.array([(0, -1, 0, 0, 0)], ENTRY)
_Listed = Iterator[tuple[str, tuple[int, ...]]]


class Archive(NamedTuple):
    """`names` are sorted, so that the files of a folder lie together. A compressed tar's `file` is an unpacked copy."""

    path: str
    file: LocalFile
    names: pa.Array
    entries: npt.NDArray[np.void]

    def entry(self, name: str) -> np.void | None:
        at = self._first_from(name)
        return self.entries[at] if at < len(self.names) and self.names[at].as_py() == name else None

    def rows_below(self, folder: str) -> range:
        """ "0" is the character that follows "/"."""
        return (
            range(self._first_from(f"{folder}/"), self._first_from(f"{folder}0")) if folder else range(len(self.names))
        )

    def files_below(self, folder: str) -> list[str]:
        """As paths from the folder."""
        rows, start = self.rows_below(folder), len(folder) + 1 if folder else 0
        names: list[str] = pc.utf8_slice_codeunits(self.names[rows.start : rows.stop], start).to_pylist()
        return names

    def _first_from(self, name: str) -> int:
        return bisect_left(self.names, name, key=lambda each: each.as_py())


@dataclass(frozen=True, kw_only=True)
class ArchivedFile(LocalFile):
    """A manifest, say, within an archive."""

    archive: LocalFile
    entry: np.void

    @property
    def size(self) -> int:
        return int(self.entry["size"])

    def stamp(self) -> bytes:
        return self.archive.stamp()

    def check_unchanged(self, descriptor: int | None = None) -> None:
        self.archive.check_unchanged()

    def open(self) -> BinaryIO:
        try:
            return io.BytesIO(read_member(self.archive, self.entry))
        except DataError as error:
            raise DataError(f"{self.title}: {error}") from None


def is_archive_name(name: str) -> bool:
    return _ARCHIVE.search(name) is not None


def within(path: str | Path) -> tuple[Archive, str] | None:
    """The archive that a path goes through, and the rest of the path."""
    whole = os.fspath(path)
    for suffix in _ARCHIVE.finditer(whole):
        if os.path.isfile(outer := whole[: suffix.end()]):
            return _opened(outer, file_stamp(outer)), nfc(posixpath.normpath(whole[suffix.end() :] or "/")[1:])
    return None


def is_folder(path: str | Path) -> bool:
    found = within(path)
    return os.path.isdir(path) if found is None else bool(found[0].rows_below(found[1]))


def is_file(path: str | Path) -> bool:
    found = within(path)
    return os.path.isfile(path) if found is None else found[0].entry(found[1]) is not None


def file_at(path: str | Path) -> LocalFile:
    if (found := within(path)) and (entry := found[0].entry(found[1])) is not None:
        return ArchivedFile(os.fspath(path), archive=found[0].file, entry=entry)
    return LocalFile(os.fspath(path))


def in_place(files: Files) -> Files:
    """The column that reads these files, if the first lies in an archive. No path leads out of that."""
    found = within(files.root) or (within(os.path.normpath(files.path(0))) if len(files) else None)
    if found is None:
        return files
    archive = found[0]
    paths = (os.path.normpath(os.path.join(files.root, os.fsdecode(each or ""))) for each in files.paths.to_pylist())
    names = [nfc(path.removeprefix(f"{archive.path}/")) for path in paths]
    rows: Arrow = pc.index_in(pa.array(names, archive.names.type), archive.names).fill_null(-1)
    entries = np.concatenate([archive.entries, _ABSENT])[np.asarray(rows)]
    return Archived(files.root, files.paths, files.manifest, files.lines, file=archive.file, entries=entries)


@lru_cache(8)
def _opened(path: str, stamp: bytes) -> Archive:
    source = LocalFile(path)
    is_zip = path.lower().endswith(".zip")
    file = source if is_zip else seekable(source)
    assert isinstance(file, LocalFile)
    file.stamp()  # as it is when it is listed
    (table,) = indexed(source, "files", lambda: [_table(_zipped(path) if is_zip else _tarred(file, path), path)])
    names, entries = (table[name].combine_chunks() for name in ("name", "entry"))
    return Archive(path, file, names, np.frombuffer(entries.buffers()[1] or b"", ENTRY, len(names)))


def _table(listed: _Listed, title: str) -> pa.Table:
    """A name that comes twice is the later member, as it would be once unpacked."""
    found = {}
    for written, entry in listed:
        name = nfc(posixpath.normpath(written.replace("\\", "/")).lstrip("/"))
        if name.startswith("../"):
            raise DataError(f"{title} has the member {written!r}, whose name leads outside it. Pack it anew.")
        if not any(map(is_junk_file, name.split("/"))):
            found[name] = entry
    names = sorted(found)
    entries = pa.py_buffer(np.array([found[name] for name in names], ENTRY).tobytes())
    return pa.table(
        {
            "name": pa.array(names, pa.large_string()),
            "entry": pa.Array.from_buffers(pa.binary(ENTRY.itemsize), len(names), [None, entries]),
        }
    )


def _tarred(file: LocalFile, title: str) -> _Listed:
    return ((each.name, (each.offset, each.size, each.size, PLAIN, 0)) for each in members(file, title, ()))


def _zipped(path: str) -> _Listed:
    try:
        with zipfile.ZipFile(path) as archive:
            listed = sorted(archive.infolist(), key=lambda info: info.header_offset)
            ends = [*(info.header_offset for info in listed[1:]), archive.start_dir]
    except (zipfile.BadZipFile, UnicodeError, NotImplementedError) as error:
        raise DataError(f"{path} is not a whole zip file: {error}. Fetch it again.") from None
    for info, end in zip(listed, ends, strict=False):
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (STORED, DEFLATED):
            raise DataError(
                f"{path}, member {info.filename} is encrypted, or packed in a rare way. Unpack the archive."
            )
        # macOS writes UTF-8 without saying so. This gives the name that the file would have on a disk.
        name = info.filename if info.flag_bits & _UTF_8 else os.fsdecode(info.filename.encode("cp437"))
        if not name.endswith(("/", "\\")):
            yield name, (info.header_offset, end - info.header_offset, info.file_size, info.compress_type, info.CRC)
