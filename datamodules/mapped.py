"""Files that processes share through memory. Anonymous ones have no name, so not even a kill leaves them behind."""

import glob
import mmap
import os
import tempfile
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt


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
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create(name))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    @classmethod
    def meet(cls, name: str) -> "MappedFile":
        """The one anonymous file that this user's processes on this machine have under `name`.

        Each makes its own, looks for the others', and keeps the oldest. Nobody waits for anybody.
        """
        own = cls.anonymous(f"datamodules-{name}-{time.monotonic_ns():020}")
        found = []
        for process in glob.glob("/proc/[0-9]*"):
            with suppress(OSError):
                for link in glob.glob(f"{process}/fd/*") if os.stat(process).st_uid == os.geteuid() else ():
                    with suppress(OSError):
                        if (target := os.readlink(link)).startswith(f"/memfd:datamodules-{name}-"):
                            found.append((target, link))
        for target, link in sorted(found):
            with suppress(OSError):
                other = cls(os.open(link, os.O_RDWR))
                if os.readlink(other.path) == target:  # the number may have gone to another file since
                    return other
        return own

    @property
    def path(self) -> str:
        """Where other processes can open the file, on Linux."""
        return f"/proc/{os.getpid()}/fd/{self.descriptor}"

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def grow(self, size: int) -> None:
        if size > self.size:
            os.ftruncate(self.descriptor, size)

    def view(self, at_least: int) -> npt.NDArray[np.uint8]:
        """The file's bytes. Earlier views stay valid."""
        mapped = self._bytes
        if len(mapped) < at_least:
            mapped = self._bytes = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return mapped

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
            with mmap.mmap(self.descriptor, 0) as mapped:
                mapped.madvise(mmap.MADV_REMOVE, start)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).open, (self.path,)
