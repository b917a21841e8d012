"""Files that processes share through memory. Anonymous ones have no name, so not even a kill leaves them behind."""

import ctypes
import errno
import glob
import mmap
import os
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt

_SECONDS_OF_PATIENCE = 30  # past them, a second copy is better than a hang
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class MappedFile:
    """Owns an open file, and maps it again whenever it has grown."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._bytes: npt.NDArray[np.uint8] = np.empty(0, np.uint8)
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def open(cls, path: str) -> "MappedFile":
        return cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))

    @classmethod
    def anonymous(cls, name: str = "datamodules") -> "MappedFile":
        """Memory that does not count against the size of /dev/shm."""
        if has_memfd():
            return cls(memfd_create(name))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    @classmethod
    def open_shared(cls, name: str) -> "MappedFile":
        """The one anonymous file that this user's processes on this machine have under `name`. The first makes it."""
        if not has_proc():  # they cannot find each other's, so each has its own
            return cls.anonymous()
        name = f"datamodules-{os.geteuid()}-{name}"
        target = f"/memfd:{name} (deleted)"
        with _one_at_a_time(name):
            for link in _links_to(target):
                with suppress(OSError):
                    other = cls(os.open(link, os.O_RDWR))
                    if os.readlink(other.path) == target:  # the number may have gone to another file since
                        return other
            return cls.anonymous(name)

    @property
    def path(self) -> str:
        """Where other processes can open the file, on Linux."""
        return f"/proc/{os.getpid()}/fd/{self.descriptor}"

    @property
    def lock_path(self) -> str:
        """A name under which all who have the file can lock it."""
        return self.path if has_proc() else f"{tempfile.gettempdir()}/datamodules-{os.geteuid()}.lock"

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def grow(self, size: int) -> None:
        if size > self.size:
            os.ftruncate(self.descriptor, size)

    def view(self, at_least: int) -> npt.NDArray[np.uint8]:
        """The file's bytes. Earlier views stay valid."""
        view = self._bytes
        if len(view) < at_least:
            view = self._bytes = mapped(self.descriptor, self.size)
        return view

    def write(self, offset: int, data: Any) -> None:
        """Unlike writing to a view, this raises OSError on a full disk instead of killing the process."""
        rest = memoryview(data).cast("B")
        while rest:
            written = os.pwrite(self.descriptor, rest, offset)
            offset, rest = offset + written, rest[written:]

    def release(self, start: int) -> None:
        """Give back the memory from `start` on, which then reads as zeros."""
        start = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        if hasattr(mmap, "MADV_REMOVE") and start < self.size:
            with mmap.mmap(self.descriptor, 0) as whole:
                whole.madvise(mmap.MADV_REMOVE, start)


def mapped(descriptor: int, size: int) -> npt.NDArray[np.uint8]:
    """A file's bytes. Python's own mmap would keep a descriptor open for each, and batches in flight are many."""
    libc = _libc()
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise _libc_error()
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False
    return np.frombuffer(memory, np.uint8)


def memfd_create(name: str) -> int:
    """Conda's builds of Python lack `os.memfd_create`, even where the system has it."""
    descriptor: int = _libc().memfd_create(os.fsencode(name), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise _libc_error()
    return descriptor


def _libc_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return libc


@cache
def has_memfd() -> bool:
    return hasattr(_libc(), "memfd_create")


@cache
def has_proc() -> bool:
    return sys.platform == "linux" and os.path.isdir("/proc/self/fd")


def _links_to(target: str) -> Iterator[str]:
    """The descriptors, in this user's processes, that have `target` open."""
    for process in glob.glob("/proc/[0-9]*"):
        with suppress(OSError):
            if os.stat(process).st_uid == os.geteuid():
                for link in glob.glob(f"{process}/fd/*"):
                    with suppress(OSError):
                        if os.readlink(link) == target:
                            yield link


@contextmanager
def _one_at_a_time(name: str) -> Iterator[None]:
    """A lock among processes that needs no file: on Linux, only one socket can have a given abstract address."""
    deadline = time.monotonic() + _SECONDS_OF_PATIENCE
    with socket.socket(socket.AF_UNIX) as lock:
        while _is_taken(lock, f"\0{name}") and time.monotonic() < deadline:
            time.sleep(0.002)
        yield


def _is_taken(lock: socket.socket, address: str) -> bool:
    try:
        lock.bind(address)
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
