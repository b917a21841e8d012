"""Decoded pixels kept for later epochs, in memory or in a folder. It changes speed and never pixels."""

import logging
import time
from functools import partial
from pathlib import Path

import numpy as np
import PIL
import simplejpeg
import xxhash

from datamodules.cache import folder as cache_folder
from datamodules.cache.store import VERSION, Store
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import Picture
from datamodules.system.hashing import digest
from datamodules.system.limits import available_memory
from datamodules.system.shared_memory import MappedFile

log = logging.getLogger(__name__)

_GROWTH = 8 << 20
_LEAP = 16  # each new mapping must fault every page in again
_SECONDS_BETWEEN_CHECKS = 0.2
_DECODERS = f"{VERSION} {PIL.__version__} {simplejpeg.__version__}".encode()


class PixelCache:
    """`limit` is in bytes, and None means automatic. Processes that give the same `job` share one copy.

    `contents` names the data and recipes; `images` is about how many pictures there are.
    """

    def __init__(self, limit: int | None, folder: Path | None, contents: str, images: int, job: str | None) -> None:
        slots = 1 << (4 * images + 64).bit_length()
        name = f"{digest(_DECODERS, contents, slots):016x}"
        self._job = job and f"{digest(job, name):016x}"
        self._lasting = folder is not None
        self._releases_memory = limit is None and not self._lasting
        self._full = False
        self._checked = 0.0
        self._memos: dict[str, MappedFile] = {}
        if folder is None:
            file = self._anonymous("pixels")
            self.store = Store(file, slots, _RoomInMemory(limit))
        else:
            file = cache_folder.open_file(folder, name, contents)
            make_room = partial(cache_folder.make_room, folder, limit, _GROWTH)
            self.store = Store(file, slots, make_room, cache_folder.lock_path(folder, name))

    def memo(self, name: str, rows: int) -> MappedFile:
        """For each row of a column, the offset of its record once this run has found it."""
        if name not in self._memos:
            self._memos[name] = self._anonymous(f"{digest(name, cache_folder.identity(self.store.file)):016x}")
            self._memos[name].grow(8 * max(rows, 1))
        return self._memos[name]

    @property
    def has_room(self) -> bool:
        return not self._full

    def key(self, recipe: bytes, stamp: bytes) -> bytes:
        return xxhash.xxh3_128_digest(recipe + stamp)

    def find(self, key: bytes) -> int:
        return self.store.find(key, on_disk=self._lasting)

    def put(self, key: bytes, picture: Picture) -> int:
        try:
            offset = self.store.put(key, picture, on_disk=self._lasting)
        except OSError as error:
            log.warning("The cache cannot grow (%s); the other images are decoded as usual.", error.strerror)
            offset = 0
        self._full |= not offset
        return offset

    def release_memory(self) -> None:
        """Release memory if the rest of the job has grown into it."""
        if self._releases_memory and time.monotonic() > self._checked + _SECONDS_BETWEEN_CHECKS:
            self._checked = time.monotonic()
            used, available = self.store.used, available_memory()
            if used > max(available, _GROWTH):
                self.store.shrink((used + available) // 4)
                log.info("Memory is short: the cache shrank from %d to %d MB.", used >> 20, self.store.used >> 20)

    def _anonymous(self, name: str) -> MappedFile:
        return MappedFile.open_shared(f"{self._job}-{name}") if self._job else MappedFile.anonymous()


def offsets_in(memo: MappedFile) -> Indices:
    return memo.view(1).view(np.int64)


class _RoomInMemory:
    """Looks at the free memory after every few records. The file grows in leaps, since pages cost only once written."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._granted = limit, 0

    def __call__(self, file: MappedFile, size: int) -> bool:
        if size > self._granted:
            most = ((available_memory() + size) // 4 if self._limit is None else self._limit) & ~7
            self._granted = min(size + _GROWTH, most)
            if file.size < self._granted:
                file.grow(min(_LEAP * self._granted, most))
        return size <= self._granted
