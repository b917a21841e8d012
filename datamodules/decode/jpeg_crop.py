"""Cuts a rectangle of blocks out of a sequential JPEG without loss, so that libjpeg-turbo decodes nothing else.

Most of a decode goes on the Huffman codes, and libjpeg's own cropping still decodes all of those down to the crop's
last row. Stepping over them costs far less. A unit is JPEG's MCU: the blocks that cover one spot.
"""

import numpy as np

from datamodules.decode.huffman import LONGEST_BLOCK, block_end, code_at, read_tables
from datamodules.decode.jpeg_markers import END_OF_IMAGE, RESTART
from datamodules.kernel.bits import Bytes, bits_at, leading_zeros, put_word, word_at
from datamodules.kernel.geometry import Indices
from datamodules.system.jit import inline, inner, jit

_DC_SIZES = 13
# A block's DC value is stored as a difference from the last, so it is written anew, with its size as a code of 4 bits.
_DC_TABLE = bytes([0, 0, 0, _DC_SIZES, *[0] * 12, *range(_DC_SIZES)])
SEGMENTS = b"\xff\xc4%b\0%b\1%b" % ((4 + 2 * len(_DC_TABLE)).to_bytes(2), _DC_TABLE, _DC_TABLE) + b"\xff\xdd\0\4\0\0"
"""What the cut scan needs before it: our DC tables, and no restart interval."""

_ONES, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_MOST_BITS = 56  # that one write takes


@jit(nogil=True)
def cut(
    header: Bytes, scan: Bytes, tables: Bytes, blocks: Indices, interval: int, across: int, box: tuple[int, ...]
) -> Bytes:
    """A file of `header` and the scan's units within `box`: top, left, bottom, right. It is empty if they are damaged.

    `blocks` has the component, DC table and AC table of each block of a unit. The scan has `across` units to a row,
    and a restart marker after every `interval`.
    """
    top, left, bottom, right = box
    stream, bounds = _unstuffed(scan, -(-across * bottom // interval))
    codes, jumps = read_tables(tables)
    out = np.empty(len(stream) + 2 * len(blocks) * (bottom - top) * (right - left), np.uint8)
    pending, written = np.uint64(0), 0
    read_dc, written_dc = np.zeros(3, np.int64), np.zeros(3, np.int64)
    for number in range(len(bounds) - 1):
        position, limit = 8 * bounds[number], 8 * bounds[number + 1]
        read_dc[:] = 0
        row, column = divmod(number * interval, across)
        for _ in range(number * interval, _end_within(box, across, (number + 1) * interval)):
            wanted = row >= top and left <= column < right
            for block in range(len(blocks)):
                component, bits = np.uint64(blocks[block, 0]), bits_at(stream, position)
                code = code_at(codes, blocks[block, 1], bits)
                length, size = code >> 8, code & 15
                read_dc[component] += _value(bits << np.uint64(length), size)
                start, bits = position + length + size, bits << np.uint64(length + size)
                position = block_end(stream, start, bits, codes, jumps, blocks[block, 2])
                if not code or code & 0xF0 or not 0 <= position <= limit:
                    return out[:0]
                if wanted:
                    difference = read_dc[component] - written_dc[component]
                    written_dc[component] = read_dc[component]
                    if abs(difference) >> _DC_SIZES - 1:
                        return out[:0]
                    bits, count = _dc_bits(difference)
                    pending, written = _write(out, pending, written, bits, count)
                    while start < position:
                        count = min(position - start, _MOST_BITS)
                        pending, written = _write(out, pending, written, bits_at(stream, start), count)
                        start += _MOST_BITS
            row, column = (row + 1, 0) if column + 1 == across else (row, column + 1)
    written = _write(out, pending, written, ~np.uint64(0), 7)[1]
    return _stuffed(header, out[: written >> 3]) if len(bounds) else out[:0]


@inline()
def _end_within(box: tuple[int, ...], across: int, end: int) -> int:
    """The number after that of the box's last unit before `end`, or 0 if it has none."""
    top, left, bottom, right = box
    row, column = divmod(min(end, bottom * across) - 1, across)
    row, column = (row - 1, right) if column < left else (row, min(column + 1, right))
    return row * across + column if row >= top else 0


@inline()
def _value(bits: np.uint64, size: int) -> int:
    """The number in the first `size` bits, which is negative if they start with 0."""
    plain = np.int64(bits >> np.uint64(48)) >> 16 - size
    return int(plain - ((1 << size) - 1 & ~(np.int64(bits) >> 63)))


@inline()
def _dc_bits(value: int) -> tuple[np.uint64, int]:
    size = 64 - leading_zeros(abs(value))
    return np.uint64(size << size | (value - (value < 0)) & (1 << size) - 1) << np.uint64(60 - size), 4 + size


@inline()
def _write(out: Bytes, pending: np.uint64, written: int, bits: np.uint64, count: int) -> tuple[np.uint64, int]:
    """Add the first `count` of `bits`. `pending` starts with the bits of the last byte, which is not yet full."""
    word = pending | (bits & ~(~np.uint64(0) >> np.uint64(count))) >> np.uint64(written & 7)
    put_word(out, written >> 3, word)
    return word << np.uint64((written & 7) + count & ~7), written + count


@inner()
def _unstuffed(scan: Bytes, intervals: int) -> tuple[Bytes, Indices]:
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


@inner()
def _stuffed(header: Bytes, stream: Bytes) -> Bytes:
    file = np.empty(len(header) + 2 * len(stream) + 2, np.uint8)
    for size in range(len(header)):
        file[size] = header[size]
    at, size = _copy_to_255(stream, 0, file, len(header))
    while at < len(stream):
        file[size], file[size + 1] = 255, 0
        at, size = _copy_to_255(stream, at + 1, file, size + 2)
    file[size], file[size + 1] = 255, END_OF_IMAGE
    return file[: size + 2]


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
