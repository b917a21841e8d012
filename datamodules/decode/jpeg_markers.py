"""A JPEG's markers from its first scan to its end: checking them, and taking them out."""

import numpy as np

from datamodules.decode.huffman import LONGEST_BLOCK
from datamodules.kernel.bits import Bytes, leading_zeros, put_word, word_at
from datamodules.kernel.geometry import Indices
from datamodules.system.jit import inline, inner, jit

HUFFMAN_TABLES, END_OF_IMAGE, START_OF_SCAN, RESTART_INTERVAL, RESTART = 0xC4, 0xD9, 0xDA, 0xDD, 0xD0

QUANTIZATION_TABLES = 0xDB

_ONES, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_STRETCH = 256  # bytes that are searched at once, with vector instructions


@jit()  # too brief to be worth passing the GIL around
def ends_cleanly(data: Bytes, at: int, one_scan: bool) -> bool:
    """Whether only scans and their tables lie between the scan at `at` and the end marker.

    A file that is cut off has no such marker, and bytes from another file bring markers of their own.
    """
    scans = 0
    while at + 2 <= len(data) and data[at] == 255:
        marker = data[at + 1]
        if marker == END_OF_IMAGE:
            return True
        if at + 5 > len(data) or (scans and one_scan):
            return False
        length = 256 * int(data[at + 2]) + int(data[at + 3])
        if marker == START_OF_SCAN and length == 6 + 2 * data[at + 4]:
            at = _next_marker(data, at + 2 + length)
            scans += 1
        elif marker in (HUFFMAN_TABLES, QUANTIZATION_TABLES, RESTART_INTERVAL):
            at += 2 + length
        else:
            return False
    return False


@inner()
def _next_marker(data: Bytes, at: int) -> int:
    while at + _STRETCH < len(data):
        found = False
        for offset in range(_STRETCH):
            found |= _is_marker(data[np.uint64(at + offset)], data[np.uint64(at + offset + 1)])
        if found:
            break
        at += _STRETCH
    while at + 1 < len(data) and not _is_marker(data[at], data[at + 1]):
        at += 1
    return at


@inline()
def _is_marker(first: int, second: int) -> bool:
    """Within a scan, 255 may be followed by a 0, by more padding, or by a restart."""
    return (first == 255) & (second != 0) & (second != 255) & (second & 0xF8 != RESTART)


@inner()
def unstuffed(scan: Bytes, intervals: int) -> tuple[Bytes, Indices]:
    """The first intervals without their markers or the 0 after each 255, and their bounds; none if some are missing."""
    stream, bounds = np.empty(len(scan) + 2 * LONGEST_BLOCK, np.uint8), np.zeros(intervals + 1, np.int64)
    at = size = found = 0
    while found < intervals:
        at, size = _copy_to_255(scan, at, stream, size)
        marker = scan[at + 1] if at + 1 < len(scan) else END_OF_IMAGE
        at += 2
        if not marker:
            stream[size] = 255
            size += 1
        elif marker == RESTART + found % 8 or (found == intervals - 1 and marker != 255):
            found += 1
            bounds[found] = size
        else:
            return stream, bounds[:0]
    stream[size : size + 2 * LONGEST_BLOCK] = 0
    return stream, bounds


@inline()
def _copy_to_255(source: Bytes, at: int, target: Bytes, size: int) -> tuple[int, int]:
    """Copy up to the next byte of 255, or to the end, and say where that leaves both."""
    while at + 8 <= len(source):
        word = word_at(source, at)
        put_word(target, size, word)
        marks = ((word & ~_HIGH_BITS) + _ONES) & word & _HIGH_BITS  # on each byte that is 255
        if marks:
            return at + leading_zeros(marks) // 8, size + leading_zeros(marks) // 8
        at, size = at + 8, size + 8
    while at < len(source) and source[np.uint64(at)] != 255:
        target[np.uint64(size)] = source[np.uint64(at)]
        at, size = at + 1, size + 1
    return at, size
