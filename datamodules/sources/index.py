"""Indexes: what was slow to find out about a file, kept as Arrow tables that later runs map instead of loading."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import filelock
import numpy.typing as npt
import pyarrow as pa
import xxhash

from datamodules.errors import StorageError
from datamodules.sources.index_folder import Lease, folder, locked
from datamodules.system.files import replacing
from datamodules.system.hashing import digest
from datamodules.system.progress import track
from datamodules.system.storage import File, LocalFile

S = TypeVar("S")
T = TypeVar("T")

VERSION = 5

_ENDING = b"datamodules index %d" % VERSION
_WORTH_MAPPING = 1 << 20  # bytes; a process may have only some 65,000 mappings
_THREADS = 8

_this_thread = threading.local()


class Contents:
    """Values in memory, which an index is made from as it would be from a file."""

    def __init__(self, title: str, arrays: Iterable[npt.NDArray[Any]]) -> None:
        self.title, self.identity = title, digest(*(xxhash.xxh3_64_intdigest(each.tobytes()) for each in arrays))

    def stamp(self) -> bytes:
        return b""

    def check_unchanged(self) -> None:
        """Other values have another identity."""


def derived(source: File | Contents, purpose: object, write: Callable[[BinaryIO], None]) -> LocalFile:
    """A file that `write` makes from `source`, again only when that has changed. Other jobs wait, and then use it."""
    name = f"{digest(source.identity, purpose):016x}"
    state = f"{digest(VERSION, source.stamp()):016x}"
    try:
        lease = Lease.take()
        lease.claim(path := lease.root / name / state)
        if not _is_whole(path):
            lease.make_room()
            with locked(name).acquire(timeout=getattr(_this_thread, "patience", -1)):
                if not _is_whole(path):
                    for left_by_a_kill in path.parent.glob("*.partial"):
                        left_by_a_kill.unlink()
                    with replacing(path) as partial, partial.open("wb") as out:
                        write(out)
                        out.write(_ENDING)
                        source.check_unchanged()
    except filelock.Timeout:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot index {source.title} in {folder()}: {error}. "
            "Make room there, or set DATAMODULES_HOME to another folder."
        ) from error
    with suppress(OSError):  # the folder's time is that of the last use; the file's own must not change
        os.utime(path.parent)
    return LocalFile(str(path), lease)


def index_each(index: Callable[[S], T], sources: Sequence[S], description: str) -> list[T]:
    """Processes that do this at once share the work: each first passes over what another is indexing."""

    def unless_taken(source: S) -> T | None:
        _this_thread.patience = 0
        with suppress(filelock.Timeout):
            return index(source)
        return None

    with ThreadPoolExecutor(_THREADS) as pool:
        results = list(track(pool.map(unless_taken, sources), description, len(sources)))
    return [index(source) if result is None else result for source, result in zip(sources, results, strict=True)]


def indexed(source: File | Contents, purpose: object, build: Callable[[], Iterable[pa.Table]]) -> list[pa.Table]:
    """The tables that `build` gives, which need not share a schema, and are never all in memory."""

    def write(out: BinaryIO) -> None:
        for table in build():
            with pa.ipc.new_stream(out, table.schema) as writer:
                writer.write_table(table)

    file = derived(source, purpose, write)
    with (pa.memory_map if file.size >= _WORTH_MAPPING else pa.OSFile)(file.title) as opened:
        content = opened.read_buffer(file.size - len(_ENDING))
    # The tables hold the lease, since on NFS a file that is deleted takes its mappings with it.
    reader, tables = pa.BufferReader(pa.foreign_buffer(content.address, content.size, (content, file.lease))), []
    while reader.tell() < content.size:
        tables.append(pa.ipc.open_stream(reader).read_all())
    return tables


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-len(_ENDING), os.SEEK_END)
            return file.read() == _ENDING
    except OSError:
        return False
