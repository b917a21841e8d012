"""A `cache_dir`: a file of pixels for each data set and recipe, with a note of what it holds."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from datamodules.system.shared_memory import MappedFile

_PIXELS, _NOTE = ".pixels", ".about"


class Entry(NamedTuple):
    path: Path
    size: int
    last_used: float
    contents: str


def entries(folder: Path) -> list[Entry]:
    """The folder's caches, the longest unused first."""
    found = []
    for path in folder.glob(f"{'[0-9a-f]' * 16}{_PIXELS}"):
        with suppress(FileNotFoundError):
            note = path.with_suffix(_NOTE)
            status = path.stat()
            found.append(Entry(path, status.st_size, status.st_mtime, note.read_text() if note.exists() else ""))
    return sorted(found, key=lambda entry: entry.last_used)


def clear(folder: Path) -> list[Entry]:
    """Delete the caches that no job is using, and return them."""
    with _locked(folder):
        return [entry for entry in entries(folder) if _delete_if_idle(entry.path)]


def open_file(folder: Path, name: str, contents: str) -> MappedFile:
    with _locked(folder):
        path = folder / f"{name}{_PIXELS}"
        file = MappedFile.open(str(path))
        # The shared lock is held as long as the file is open, and marks it as in use.
        fcntl.flock(file.descriptor, fcntl.LOCK_SH)
        path.touch()
        if not (note := path.with_suffix(_NOTE)).exists() or not note.stat().st_size:  # the disk may be full by now
            note.write_text(contents, errors="replace")
    return file


@contextmanager
def alone_with(file: MappedFile) -> Iterator[bool]:
    """Whether no other job has the file open. If so, none can open it meanwhile."""
    try:
        fcntl.flock(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_alone = True
    except BlockingIOError:
        is_alone = False
    try:
        yield is_alone
    finally:
        fcntl.flock(file.descriptor, fcntl.LOCK_SH)


def lock_path(folder: Path, name: str) -> str:
    """What writers lock, since the lock on the pixels themselves says that they are in use."""
    return str(folder / f"{name}{_NOTE}")


def automatic_limit(folder: Path) -> int:
    """A quarter of what the disk would have free without the caches."""
    folder.mkdir(parents=True, exist_ok=True)
    return (shutil.disk_usage(folder).free + sum(entry.size for entry in entries(folder))) // 4


def make_room(folder: Path, limit: int | None, growth: int, file: MappedFile, size: int) -> bool:
    """Grow the file, deleting idle caches as needed."""
    if size <= file.size:
        return True
    with _locked(folder):
        present = entries(folder)
        total = sum(entry.size for entry in present)
        most = automatic_limit(folder) if limit is None else limit
        most -= sum(len(entry.contents) for entry in present)
        others = total - file.size
        for entry in present:
            if size <= most < others + size and _delete_if_idle(entry.path):
                others -= entry.size
        if others + size <= most:
            file.grow(min(size + growth, most - others) & ~7)
    return size <= file.size


def identity(file: MappedFile) -> tuple[int, int]:
    status = os.fstat(file.descriptor)
    return status.st_dev, status.st_ino


def _delete_if_idle(path: Path) -> bool:
    try:
        with path.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.with_suffix(_NOTE).unlink(missing_ok=True)
            path.unlink()
    except OSError:
        return False
    return True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "datamodules.lock"):
        yield
