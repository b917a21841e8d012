"""Indexes: what was slow to find out about a file, kept as Arrow tables that later runs map instead of loading."""

import fcntl
import os
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy.typing as npt
import platformdirs
import pyarrow as pa
import xxhash
from filelock import FileLock

from datamodules.errors import StorageError
from datamodules.system.files import replacing
from datamodules.system.hashing import digest
from datamodules.system.storage import File, LocalFile

VERSION = 4

_UNTIL_MAPPED = timedelta(minutes=10)
_IN_USE = "jobs.lock"
_ENDING = b"datamodules index %d" % VERSION


def home() -> Path:
    return Path(os.environ.get("DATAMODULES_HOME") or platformdirs.user_cache_path("datamodules"))


def folder() -> Path:
    return home() / "indexes"


def locked(name: str) -> FileLock:
    folder().mkdir(parents=True, exist_ok=True)
    return FileLock(folder() / f"{name}.lock")


class Lease:
    """While any process holds one, `clear` deletes nothing. One descriptor serves all of a process's files."""

    _held: ClassVar[weakref.WeakValueDictionary[Path, "Lease"]] = weakref.WeakValueDictionary()

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)

    @classmethod
    def take(cls) -> "Lease":
        path = folder() / _IN_USE
        if (lease := cls._held.get(path)) is None:
            folder().mkdir(parents=True, exist_ok=True)
            lease = cls._held[path] = cls(path)
        return lease

    def __reduce__(self) -> tuple[object, ...]:
        return Lease.take, ()


def size() -> int:
    return sum(path.stat().st_size for path in folder().glob("*"))


def clear() -> bool:
    """Delete all, unless a job is indexing or reads unpacked shards. An index that is mapped outlives its name."""
    folder().mkdir(parents=True, exist_ok=True)
    with (folder() / _IN_USE).open("ab") as in_use:
        try:
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        for path in folder().iterdir():
            if path.suffix != ".lock":
                path.unlink()
    return True


class Contents:
    """Values in memory, which an index is made from as it would be from a file."""

    def __init__(self, title: str, arrays: Iterable[npt.NDArray[Any]]) -> None:
        self.title, self.identity = title, digest(*(xxhash.xxh3_64_intdigest(each.tobytes()) for each in arrays))

    def stamp(self) -> bytes:
        return b""

    def check_unchanged(self) -> None:
        """Other values have another identity."""


def derived(
    source: File | Contents, purpose: object, write: Callable[[BinaryIO], None], in_use_for: timedelta
) -> LocalFile:
    """A file that `write` makes from `source`, again only when that has changed. Other jobs wait, and then use it.

    Earlier ones stay while they may be in use, as by a machine with its own copy of the source.
    """
    name = f"{digest(source.identity, purpose):016x}"
    path = folder() / f"{name}-{digest(VERSION, source.stamp()):016x}"
    try:
        lease = Lease.take()
        if not _is_whole(path):
            with locked(name):
                if not _is_whole(path):
                    _delete_outdated(name, in_use_for)
                    with replacing(path) as partial, partial.open("wb") as out:
                        write(out)
                        out.write(_ENDING)
                        source.check_unchanged()
    except OSError as error:
        raise StorageError(
            f"Cannot index {source.title} in {folder()}: {error}. "
            "Make room there, or set DATAMODULES_HOME to another folder."
        ) from error
    return LocalFile(str(path), lease)


def _delete_outdated(name: str, in_use_for: timedelta) -> None:
    for path in folder().glob(f"*{name}-*"):
        if path.suffix == ".partial" or time.time() - path.stat().st_mtime > in_use_for.total_seconds():
            path.unlink()


def indexed(source: File | Contents, purpose: object, build: Callable[[], Iterable[pa.Table]]) -> list[pa.Table]:
    """The tables that `build` gives, which need not share a schema, and are never all in memory."""

    def write(out: BinaryIO) -> None:
        for table in build():
            with pa.ipc.new_stream(out, table.schema) as writer:
                writer.write_table(table)

    file, tables = derived(source, purpose, write, _UNTIL_MAPPED), []
    with pa.memory_map(file.title) as mapped:
        while mapped.tell() < mapped.size() - len(_ENDING):
            tables.append(pa.ipc.open_stream(mapped).read_all())
    return tables


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(_ENDING), os.SEEK_END)
            return file.read() == _ENDING
    except OSError:
        return False
