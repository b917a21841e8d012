"""Decoded pixels kept for later epochs, in memory or in a folder. It changes speed and never pixels."""

import errno
import gc
import logging
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
import simplejpeg
import xxhash

from datamodules.cache import folder as cache_folder
from datamodules.cache import seek
from datamodules.cache.store import VERSION, Store
from datamodules.errors import OptionError
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import Picture
from datamodules.system.hashing import digest
from datamodules.system.limits import available_memory
from datamodules.system.shared_memory import MappedFile

log = logging.getLogger(__name__)

_GROWTH = 8 << 20
_WORTH_COLLECTING = 1 << 20  # bytes in other caches; a collection takes a few tenths of a second
_LEAP = 16  # each new mapping must fault every page in again
_SECONDS_BETWEEN_CHECKS = 0.2
_DECODERS = f"{VERSION} {PIL.__version__} {simplejpeg.__version__}".encode()


_in_memory: "weakref.WeakSet[PixelCache]" = weakref.WeakSet()


class CacheConfig(NamedTuple):
    """`limit` is in bytes, and None means automatic. `contents` describes the data, which has about so many `images`.

    `name` is the same for a copy of it elsewhere. Its largest split has so many `samples`.
    """

    limit: int | None
    folder: Path | None
    contents: str
    images: int
    name: str = ""
    samples: int = 0


def open_cache(config: CacheConfig, job: str | None = None) -> "PixelCache | None":
    """Processes that give the same `job` share one copy. None if the disk has no room even for an empty one."""
    if config.folder is None and sum(each.store.used for each in list(_in_memory)) > _WORTH_COLLECTING:
        gc.collect()  # a finished Trainer is a cycle, which holds its module and so its cache
    try:
        return PixelCache(config, job)
    except OSError as error:
        if config.folder is None:
            raise
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OptionError(f"cache_dir={str(config.folder)!r} cannot be used: {error}. Name another.") from error
        log.warning("There is no room for a cache in %s, so images are decoded as usual.", config.folder)
        return None


class PixelCache:
    """Pictures by a key that is made of their content or of their file's state, so that any data may share them."""

    def __init__(self, config: CacheConfig, job: str | None = None) -> None:
        limit, folder = config.limit, config.folder
        slots = 1 << ((4 if folder is None else 8) * config.images + 64).bit_length()
        name = f"{digest(_DECODERS, config.contents if folder is None else config.name, slots):016x}"
        in_memory = available_memory() // 4 if limit is None or folder else limit
        self._config, self._opened, self._memory = config, time.time_ns(), _RoomInMemory(limit)
        self._seek_bytes = min(seek.MOST_BYTES, in_memory // max(1, config.images)) & ~7
        self.room = in_memory if folder is None else limit or cache_folder.automatic_limit(folder)
        self.is_on_disk = folder is not None
        self._releases_memory = limit is None and not self.is_on_disk
        self._full = False
        self._checked = 0.0
        if folder is None:
            file = MappedFile.open_shared(f"{digest(job, name):016x}") if job else MappedFile.anonymous()
            self.store = Store(file, slots, self._memory)
            _in_memory.add(self)
        else:
            file = cache_folder.open_file(folder, name, config.contents)
            make_room = partial(cache_folder.make_room, folder, limit, _GROWTH)
            self.store = Store(file, slots, make_room, cache_folder.lock_path(folder, name))
            self.store.recover()
            with cache_folder.alone_with(file) as is_alone:
                if is_alone:
                    self.store.compact()

    def memo(self, rows: int, shared_as: str | None) -> MappedFile:
        """Room for the offset of each row's record, which spares later epochs a look at each file.

        A memo is a new one, unless it is `shared_as` a name that the ranks have made up for this column and this run.
        """
        memo = self._in_memory(shared_as)
        memo.grow(8 * max(rows, 1))
        return memo

    def seek_indexes(self, rows: int, shared_as: str | None) -> seek.SeekIndexes | None:
        """They are in memory, and shared as a memo is. None if there is too little room for each image."""
        if self._seek_bytes < seek.LEAST_BYTES:
            return None
        file = self._in_memory(shared_as and f"{shared_as} seek {self._seek_bytes}")
        return seek.SeekIndexes(file, rows, self._seek_bytes)

    def leave_room_for_seek_indexes(self) -> None:
        self._memory.reserve(self._seek_bytes * self._config.images)

    def _in_memory(self, shared_as: str | None) -> MappedFile:
        if shared_as is None:
            return MappedFile.anonymous()
        return MappedFile.open_shared(f"{digest(shared_as, cache_folder.identity(self.store.file)):016x}")

    @property
    def has_pictures(self) -> bool:
        return self.store.used > 0

    @property
    def has_room(self) -> bool:
        return not self._full

    def key(self, recipe: bytes, stamp: bytes) -> bytes:
        return xxhash.xxh3_128_digest(recipe + stamp)

    def find(self, key: bytes) -> int:
        return self.store.find(key, on_disk=self.is_on_disk)

    def put(self, key: bytes, picture: Picture) -> int:
        try:
            offset = self.store.put(key, picture, on_disk=self.is_on_disk)
        except OSError as error:
            log.warning("The cache cannot grow (%s); the other images are decoded as usual.", error.strerror)
            offset = 0
        self._full |= not offset
        return offset

    def link(self, key: bytes, target: bytes) -> None:
        """Have `follow` find the target's picture under this key."""
        if not self.find(key):
            with suppress(OSError):
                self.store.put(key, Picture.of(np.frombuffer(target, np.uint8)[None]), on_disk=True)

    def follow(self, key: bytes) -> int:
        link = (offset := self.find(key)) and self.store.picture(offset)
        return self.find(link.pixels.tobytes()) if link else 0

    def note_a_pass(self, samples: int) -> None:
        """After one over the largest split, a picture that this run has not used is of an old file or recipe."""
        if self.is_on_disk and samples >= self._config.samples:
            self.store.condemn_unused(self._opened)

    def release_memory(self) -> None:
        """Release memory if the rest of the job has grown into it."""
        if self._releases_memory and time.monotonic() > self._checked + _SECONDS_BETWEEN_CHECKS:
            self._checked = time.monotonic()
            used, available = self.store.used, available_memory()
            if used > max(available, _GROWTH):
                self.store.shrink((used + available) // 4)
                log.info("Memory is short: the cache shrank from %d to %d MB.", used >> 20, self.store.used >> 20)


def offsets_in(memo: MappedFile) -> Indices:
    return memo.view(1).view(np.int64)


class _RoomInMemory:
    """Looks at the free memory after every few records. The file grows in leaps, since pages cost only once written."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._granted, self._reserved = limit, 0, 0

    def reserve(self, size: int) -> None:
        """Keep so much of the limit for something else."""
        if size != self._reserved:
            self._granted, self._reserved = 0, size

    def __call__(self, file: MappedFile, size: int) -> bool:
        if size > self._granted:
            most = (available_memory() + size) // 4 if self._limit is None else self._limit
            most = (most - self._reserved) & ~7
            self._granted = min(size + _GROWTH, most)
            if file.size < self._granted:
                file.grow(min(_LEAP * self._granted, most))
        return size <= self._granted
