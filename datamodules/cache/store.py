"""An append-only table of pictures in one file, which threads and processes read without locks.

    header (4 KiB) | slots: the offsets of records, by key, open addressing | records: head, then pixels

A record is written whole before a slot points to it, so a kill wastes space at worst. LMDB would do the same job, but
has one writer at a time, cannot be used across a fork, and cannot give memory back.
"""

import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import numpy.typing as npt
import xxhash

from datamodules.kernel.bits import Bytes
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import LAYOUT_WIDTH, Picture
from datamodules.kernel.resample import CHANNELS, OFFSET, STORED_HEIGHT, STORED_WIDTH
from datamodules.system.jit import jit
from datamodules.system.progress import track
from datamodules.system.shared_memory import MappedFile

VERSION = 3

_END, _FLOOR = 0, 8  # the header: where the next record goes, and where released memory begins (0 for nowhere)
_WAS_FULL, _UNUSED_BEFORE = 16, 24  # times: when a record last found no room, and before which a last use is too old
_SLOTS = 4096
_WORD = struct.Struct("q")
_HEAD = struct.Struct(f"16sQq{LAYOUT_WIDTH}q")  # key, checksum, time of last use, layout
_LAST_USE = 24
_WORDS_BEFORE_LAYOUT = 4
_PROBES = 32
_WORTH_COMPACTING = 0.05  # of the records, dead
_ALIGNMENT = 32


class Store:
    """`make_room(file, size)` grows the file to at least `size` and says whether it did.

    Writers take turns by locking the file, or else `lock_path`.
    """

    def __init__(
        self, file: MappedFile, slots: int, make_room: Callable[[MappedFile, int], bool], lock_path: str | None = None
    ) -> None:
        self.file, self._slots, self._make_room, self._lock_path = file, slots, make_room, lock_path

    @property
    def floor(self) -> int:
        """Changes when records are released: what was read of them meanwhile may be zeros."""
        header = self.file.view(0)  # if it is mapped, which spares every batch three system calls
        return _WORD.unpack_from(header.data, _FLOOR)[0] if len(header) >= _SLOTS else self._word(_FLOOR)

    @property
    def used(self) -> int:
        return self.floor or self._word(_END)

    def recover(self) -> None:
        """After a power cut, the header may be older than the slots. New records must not overwrite those in use."""
        with self._locked():
            size = _aligned(self.file.size, _WORD.size)
            self.file.grow(size)
            if (last := int(self._slot_words().max(initial=0))) and last >= self._word(_END):
                end = max(size, _SLOTS + _WORD.size * self._slots, min(last, 2 * size) + _HEAD.size)
                self.file.write(_END, _WORD.pack(_aligned(end)))

    def find(self, key: bytes, on_disk: bool) -> int:
        """The record's offset, or 0. On a disk, a checksum catches what a power cut left half written."""
        for slot in self._probe(key):
            offset = self._word(slot)
            if not offset:
                break
            head = os.pread(self.file.descriptor, _HEAD.size, offset)
            if len(head) == _HEAD.size and head.startswith(key):
                _, checksum, _, *layout = _HEAD.unpack(head)
                length = layout[STORED_HEIGHT] * layout[STORED_WIDTH] * layout[CHANNELS]
                if not on_disk:
                    return offset
                if checksum == _checksum(key, layout, self._pixels(offset + _HEAD.size, length)):
                    self._note_time(offset + _LAST_USE)
                    return offset
        return 0

    def put(self, key: bytes, picture: Picture, on_disk: bool) -> int:
        """The new record's offset, or 0 if there is no room."""
        with self._locked():
            offset = self._word(_END) or _SLOTS + _WORD.size * self._slots
            end = offset + _HEAD.size + _aligned(picture.pixels.size)
            if self.floor or not self._make_room(self.file, end):
                self._note_time(_WAS_FULL)
                return 0
            self.file.write(_END, _WORD.pack(end))
        layout = picture.layout(offset + _HEAD.size)
        if on_disk:
            self.file.write(offset + _HEAD.size, picture.pixels)
        else:  # the system lets only one thread at a time write to a file, but all of them fill its mapping
            self._pixels(offset + _HEAD.size, picture.pixels.size)[:] = picture.pixels.reshape(-1)
        checksum = _checksum(key, layout, picture.pixels) if on_disk else 0
        self.file.write(offset, _HEAD.pack(key, checksum, time.time_ns(), *layout))
        with self._locked():
            if free := next((slot for slot in self._probe(key) if not self._word(slot)), None):
                self.file.write(free, _WORD.pack(offset))
            else:
                self._note_time(_WAS_FULL)
        return offset

    def condemn_unused(self, since: int) -> None:
        """If room has run out since that time, what was not used since then is for `compact` to drop."""
        if self._word(_WAS_FULL) >= since:
            self.file.write(_UNUSED_BEFORE, _WORD.pack(since))

    def compact(self) -> None:
        """Move the records that are still in use to the front. No other process may have the file open."""
        if not (since := self._word(_UNUSED_BEFORE)):
            return
        self.file.write(_UNUSED_BEFORE, _WORD.pack(0))
        offsets = np.sort(self._slot_words()[self._slot_words() > 0]).tolist()
        live = [offset for offset in offsets if self._word(offset + _LAST_USE) >= since]
        if len(live) > (1 - _WORTH_COMPACTING) * len(offsets):
            return
        keys = [os.pread(self.file.descriptor, 16, offset) for offset in live]
        whole = [(key, offset) for key, offset in zip(keys, live, strict=True) if self.find(key, True) == offset]
        self.file.write(_SLOTS, bytes(_WORD.size * self._slots))
        self.file.write(_END, _WORD.pack(0))
        for key, offset in track(whole, "Compacting the cache"):
            if picture := self.picture(offset):
                self.put(key, picture._replace(pixels=picture.pixels.copy()), on_disk=True)

    def locate(self, offsets: Indices) -> tuple[Bytes, Indices, npt.NDArray[np.bool_]]:
        """The memory, the records' layouts, and which offsets do hold a record."""
        memory = self.file.view(int(offsets.max()) + _HEAD.size)
        layouts, found, end = _layouts_at(memory.view(np.int64), offsets, self.floor)
        return self.file.view(end), layouts, found

    def picture(self, offset: int) -> Picture | None:
        head = _HEAD.unpack_from(self.file.view(offset + _HEAD.size).data, offset)
        start, rows, columns, channels, height, width, reduction, _, _, original_height, original_width = head[3:]
        length = rows * columns * channels
        if not length or 0 < self.floor < start + length:
            return None
        pixels = self._pixels(start, length).reshape(rows, columns, channels)
        return Picture(pixels, (height, width), reduction, (original_height, original_width))

    def shrink(self, size: int) -> None:
        """Release the records past `size`, and take no more."""
        with self._locked():
            floor = max(min(size, self.used), _SLOTS + _WORD.size * self._slots)
            self.file.write(_FLOOR, _WORD.pack(floor))
            self.file.release(floor)

    def _slot_words(self) -> Indices:
        return self.file.view(self.file.size)[_SLOTS : _SLOTS + _WORD.size * self._slots].view(np.int64)

    def _note_time(self, offset: int) -> None:
        with suppress(OSError):  # on a full disk
            if offset < self.file.size:
                self.file.write(offset, _WORD.pack(time.time_ns()))

    def _pixels(self, start: int, length: int) -> Bytes:
        return self.file.view(start + length)[start : start + length]

    def _word(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.file.descriptor, _WORD.size, offset), "little")

    def _probe(self, key: bytes) -> Iterator[int]:
        first = int.from_bytes(key[:8])
        return (_SLOTS + _WORD.size * ((first + step) % self._slots) for step in range(_PROBES))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A descriptor of its own excludes threads and forks alike; lockf's lock would end with any unmapping."""
        descriptor = os.open(self._lock_path or self.file.lock_path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may have copied the descriptor meanwhile
            os.close(descriptor)


@jit()  # NumPy would let go of the GIL several times
def _layouts_at(words: Indices, offsets: Indices, floor: int) -> tuple[Indices, npt.NDArray[np.bool_], int]:
    """Each record's layout, whether it is whole and below the floor, and where the last of those ends."""
    layouts, found, last = np.empty((len(offsets), LAYOUT_WIDTH), np.int64), np.empty(len(offsets), np.bool_), 0
    for index in range(len(offsets)):
        for column in range(LAYOUT_WIDTH):
            layouts[index, column] = words[offsets[index] // 8 + _WORDS_BEFORE_LAYOUT + column]
        size = layouts[index, STORED_HEIGHT] * layouts[index, STORED_WIDTH] * layouts[index, CHANNELS]
        end = layouts[index, OFFSET] + size
        found[index] = 0 < offsets[index] < end and not 0 < floor < end
        if found[index]:
            last = max(last, end)
    return layouts, found, last


def _aligned(size: int, to: int = _ALIGNMENT) -> int:
    return -(-size // to) * to


def _checksum(key: bytes, layout: tuple[int, ...] | list[int], pixels: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(
        pixels.data, seed=xxhash.xxh3_64_intdigest(key + struct.pack(f"{LAYOUT_WIDTH}q", *layout))
    )
