"""The folder that indexes lie in: who is using what, and what may be deleted.

indexes/<source and purpose>/<state of the source>     an index, or an unpacked shard
indexes/jobs/<job>                                     the files that a running job has taken, a line for each
"""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import ClassVar

import platformdirs
from filelock import FileLock

_JOBS, _GATE = "jobs", "jobs.lock"
_SECONDS_OF_GRACE = 600  # after a use, for storage on which one machine does not see another's locks
_SECONDS_UNUSED = 30 * 86400


def home() -> Path:
    if given := os.environ.get("DATAMODULES_HOME"):
        return Path(given)
    usual = platformdirs.user_cache_path("datamodules")
    nearest = next(each for each in (usual, *usual.parents) if os.path.exists(each))
    return usual if nearest.is_dir() and os.access(nearest, os.W_OK) else _temporary_home()


@cache
def _temporary_home() -> Path:
    """For a user who has none, as under `docker run --user`."""
    path, owner = tempfile.mkdtemp(prefix="datamodules-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(path, ignore_errors=True) if os.getpid() == owner else None)
    return Path(path)


def folder() -> Path:
    return home() / "indexes"


def locked(name: str) -> FileLock:
    (folder() / name).mkdir(parents=True, exist_ok=True)
    return FileLock(folder() / name / ".lock")


class Lease:
    """This process's claim on the files that it uses. No job deletes those while any reference to it is left."""

    _held: ClassVar[weakref.WeakValueDictionary[Path, "Lease"]] = weakref.WeakValueDictionary()
    _lock: ClassVar = threading.Lock()

    def __init__(self, root: Path) -> None:
        (root / _JOBS).mkdir(parents=True, exist_ok=True)
        self.root, self._has_swept, path = root, False, root / _JOBS / uuid.uuid4().hex
        with _gate(root, fcntl.LOCK_SH):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        weakref.finalize(self, _end, self._descriptor, path, os.getpid())

    @classmethod
    def take(cls) -> "Lease":
        with cls._lock:
            if (lease := cls._held.get(root := folder())) is None:
                lease = cls._held[root] = cls(root)
        return lease

    def claim(self, path: Path) -> None:
        """Before the file is looked for, or made."""
        with _gate(self.root, fcntl.LOCK_SH):
            os.write(self._descriptor, f"{path.parent.name}/{path.name}\n".encode())

    def make_room(self) -> None:
        """Once in a job, before it adds to the folder."""
        with self._lock:
            if not self._has_swept:
                self._has_swept = True
                sweep()

    def __reduce__(self) -> tuple[object, ...]:
        return Lease.take, ()


def _end(descriptor: int, path: Path, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:
        path.unlink(missing_ok=True)


def size() -> int:
    return sum(status.st_size for _, status in _files())


def sweep() -> None:
    """Delete what is outdated or a month unused, and then the longest unused, down to a quarter of the free disk."""
    with _gate(folder(), fcntl.LOCK_EX):
        claimed, files, now = _claimed(), sorted(_files(), key=lambda each: each[1].st_mtime), time.time()
        latest = {path.parent: path for path, _ in files if path.suffix != ".partial"}
        last_use = {parent: parent.stat().st_mtime for parent in {path.parent for path, _ in files}}
        total = sum(status.st_size for _, status in files)
        most, busy = (shutil.disk_usage(folder()).free + total) // 4, {path.parent for path in claimed}
        for path, status in sorted(files, key=lambda each: last_use[each[0].parent]):
            is_outdated = latest.get(path.parent) != path
            age = now - (status.st_mtime if is_outdated else last_use[path.parent])
            is_in_use = (
                path in claimed or (path.suffix == ".partial" and path.parent in busy) or age < _SECONDS_OF_GRACE
            )
            if (is_outdated or age > _SECONDS_UNUSED or total > most) and not is_in_use:
                total -= status.st_size
                _delete(path, with_its_folder=path.parent not in busy)


def clear() -> bool:
    """Delete all that no job is using, and say whether that was all."""
    with _gate(folder(), fcntl.LOCK_EX):
        busy, files = {path.parent for path in _claimed()}, list(_files())
        for path in (path for path, _ in files if path.parent not in busy):
            _delete(path, with_its_folder=True)
    return all(path.parent not in busy for path, _ in files)


def _delete(path: Path, with_its_folder: bool) -> None:
    with suppress(OSError):  # it may be another user's
        path.unlink()
        if with_its_folder and path.parent != folder() and os.listdir(path.parent) in ([], [".lock"]):
            shutil.rmtree(path.parent)


def _files() -> Iterator[tuple[Path, os.stat_result]]:
    for parent, _, names in os.walk(folder()):
        for name in (name for name in names if os.path.basename(parent) != _JOBS and not name.endswith(".lock")):
            with suppress(FileNotFoundError):
                yield (path := Path(parent, name)), path.stat()


def _claimed() -> set[Path]:
    """By the jobs that are running. The lists of those that were killed are deleted."""
    root, claimed = folder(), set()
    for path in root.glob(f"{_JOBS}/*"):
        with suppress(FileNotFoundError, PermissionError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                claimed |= {root / line for line in file.read().split()}
    return claimed


@contextmanager
def _gate(root: Path, mode: int) -> Iterator[None]:
    """Claims share it, and deleting takes it alone."""
    root.mkdir(parents=True, exist_ok=True)
    with (root / _GATE).open("a+b") as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a fork may have copied the descriptor meanwhile
