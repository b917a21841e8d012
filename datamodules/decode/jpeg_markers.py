"""Checking a JPEG's markers from its first scan to its end, without decoding it."""

import numpy as np

from datamodules.kernel.bits import Bytes
from datamodules.system.jit import inline, inner, jit

HUFFMAN_TABLES, END_OF_IMAGE, START_OF_SCAN, RESTART_INTERVAL, RESTART = 0xC4, 0xD9, 0xDA, 0xDD, 0xD0

_QUANTIZATION_TABLES = 0xDB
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
        elif marker in (HUFFMAN_TABLES, _QUANTIZATION_TABLES, RESTART_INTERVAL):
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
