"""Stable 64-bit hashes. Splits, orders and checkpoints rest on their values, which must never change."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash
from numba import njit

from datamodules.system.jit import inner, jit

Hashes = npt.NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def digest(*parts: object) -> int:
    """One hash of several plain values, such as a seed and an epoch."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, parts)).encode(errors="surrogateescape"))


def keyed(values: npt.ArrayLike, key: int) -> Hashes:
    """A hash of each whole number; different keys give unrelated hashes."""
    return _keyed(np.array(values, dtype=np.uint64, ndmin=1), np.uint64(key))


def hash_strings(strings: pa.Array | pa.ChunkedArray) -> Hashes:
    """A hash of each string or binary value, computed on Arrow's own buffers."""
    hashes = np.empty(len(strings), np.uint64)
    done = 0
    for chunk in strings.chunks if isinstance(strings, pa.ChunkedArray) else [strings]:
        if len(chunk):
            wide = chunk.cast(pa.large_binary())
            _, offsets, data = wide.buffers()
            bounds = np.frombuffer(offsets, np.int64)[wide.offset : wide.offset + len(wide) + 1].copy()
            content = np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8)
            _hash_spans(content, bounds, hashes[done : done + len(wide)])
            done += len(wide)
    return hashes


def has_repeats(hashes: Hashes) -> bool:
    ordered = np.sort(hashes)
    return bool((ordered[1:] == ordered[:-1]).any())


@inner()
def scramble(value: np.uint64, key: np.uint64) -> np.uint64:
    """Output number `value` of the SplitMix64 generator seeded with `key`."""
    mixed = key + (value + np.uint64(1)) * _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


@inner()
def uniform(key: np.uint64, number: int) -> float:
    """Random number `number` of the key's, from 0 up to 1."""
    return float(scramble(np.uint64(number), key) >> np.uint64(11)) * 2.0**-53


@jit()
def _keyed(values: Hashes, key: np.uint64) -> Hashes:
    for index in range(len(values)):
        values[index] = scramble(values[index], key)
    return values


@jit(nogil=True)
def _hash_spans(data: npt.NDArray[np.uint8], bounds: npt.NDArray[np.int64], hashes: Hashes) -> None:
    for index in range(len(hashes)):
        start, stop = bounds[index], bounds[index + 1]
        state = np.uint64(stop - start)
        while start + 8 <= stop:
            state = scramble(_word(data, start, 8), state)  # a fixed length compiles to one load
            start += 8
        hashes[index] = scramble(_word(data, start, stop - start), state) if start < stop else state


@njit(inline="always")
def _word(data: npt.NDArray[np.uint8], start: int, length: int) -> np.uint64:
    word = np.uint64(0)
    for offset in range(length):
        word = (word << np.uint64(8)) | np.uint64(data[np.uint64(start) + np.uint64(offset)])
    return word
