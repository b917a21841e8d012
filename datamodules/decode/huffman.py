"""The Huffman codes of a sequential JPEG: reading a block, or finding its end several codes at a time."""

import numpy as np
import numpy.typing as npt

from datamodules.kernel.bits import Bytes, bits_at
from datamodules.system.jit import inline, inner

Tables = npt.NDArray[np.uint16]
Shorts = npt.NDArray[np.int16]

FIRST_AC = 2  # a file's tables are numbered DC 0, DC 1, AC 0, AC 1
LONGEST_BLOCK = 256  # bytes
BLOCK_PITCH = 80  # a block's 64 coefficients, and room to drop what lies past its end
# The place in a block of each coefficient, as they follow one another: to and fro along the diagonals.
ZIGZAG = np.array(sorted(range(64), key=lambda at: (at // 8 + at % 8, at if (at // 8 + at % 8) % 2 else -at)))

_WIDTH = 11  # the bits that one look-up sees
_SIZE, _INDEX = 1 << _WIDTH, np.uint64(64 - _WIDTH)
_FIRST_LONG = (1 << 16) - _SIZE  # longer codes come last, so their 16 bits are at least this
# A jump is the bits that some codes take, plus `_STEP` for each coefficient that they stand for.
_STEP = 64
_END_OF_BLOCK, _NO_JUMP = 256, 512  # as so many coefficients
# A stride is for one code: the bits that it takes with its value, then the value's size and the places that it goes on.
_SIZE_AT, _PLACES_AT = 5, 9
_PLACES = np.array([*ZIGZAG, *[64] * 64], np.uint8)


@inner()
def read_tables(segments: Bytes) -> tuple[Tables, Tables, Tables]:
    """From the DHT segments' contents: each table's codes, jumps and strides. Empty if libjpeg would refuse one."""
    # A code's length and symbol, by the first `_WIDTH` bits; then those of the long codes, by 16 bits.
    codes = np.zeros((2 * FIRST_AC, 2 * _SIZE), np.uint16)
    jumps, strides = np.empty((len(codes), 2 * _SIZE), np.uint16), np.empty((len(codes), _SIZE), np.uint16)
    at = 0
    while at + 17 <= len(segments):
        kind, counts = segments[at], segments[at + 1 : at + 17]
        table = codes[(kind >> 4) * FIRST_AC + (kind & 1)] if not kind & ~0x11 else codes[0, :0]
        table[:], code = 0, 0
        at += 17
        for length in range(1, 17):
            for symbol in segments[at : at + counts[length - 1]]:
                after = code + (1 << 16 - length)
                if after >= 1 << 16 or (kind < 0x10 and symbol > 15):
                    return codes[:0], jumps, strides
                if length <= _WIDTH:
                    table[code >> 16 - _WIDTH : after >> 16 - _WIDTH] = length << 8 | symbol
                table[_SIZE + max(0, code - _FIRST_LONG) : _SIZE + max(0, after - _FIRST_LONG)] = length << 8 | symbol
                code = after
            at += counts[length - 1]
    for number in range(FIRST_AC, len(codes)):
        _find_jumps(codes[number], jumps[number])
        for bits in range(_SIZE):
            strides[number, bits] = _stride(codes[number, bits])
    return codes, jumps, strides


@inner()
def _find_jumps(codes: Tables, jumps: Tables) -> None:
    """`jumps[(1 << width) + bits]` passes all the codes within `width` bits. Wide ones build on narrow ones."""
    jumps[1] = 0
    for width in range(1, _WIDTH + 1):
        bits = 0
        while bits < 1 << width:
            code = codes[bits << _WIDTH - width]
            if not 0 < code >> 8 <= width:
                break  # the rest are longer still
            jump, count = _jump(code), 1 << width - (code >> 8)
            left = 0 if jump >= _END_OF_BLOCK * _STEP else max(0, width - jump % _STEP)
            start, rest, mask = np.uint64((1 << width) + bits), np.uint64(1 << left), np.uint64((1 << left) - 1)
            for offset in range(np.uint64(count)):
                jumps[start + offset] = jump + jumps[rest + (offset & mask)]
            bits += count
        jumps[(1 << width) + bits : 2 << width] = _NO_JUMP * _STEP if width == _WIDTH else 0


@inline()
def _jump(code: int) -> int:
    """Over one AC code, and the value's bits that follow it."""
    zeros, size = code >> 4 & 15, code & 15
    return (code >> 8) + size + _STEP * (zeros + 1 if size or zeros == 15 else _END_OF_BLOCK)


@inline()
def code_at(codes: Tables, table: int, bits: np.uint64) -> int:
    """The length of the code that these bits start with, times 256, plus its symbol; 0 if there is no such code."""
    long = np.int64(bits >> np.uint64(48)) - _FIRST_LONG
    return int(np.int64(codes[np.uint64(table), np.uint64(_SIZE + long if long >= 0 else np.int64(bits >> _INDEX))]))


@inline()
def block_end(stream: Bytes, position: int, bits: np.uint64, codes: Tables, jumps: Tables, table: int) -> int:
    """The position after the AC codes that start at this one with `bits`, or -1 if they are damaged."""
    done = 1
    while True:
        jump = int(np.int64(jumps[np.uint64(table), np.uint64(_SIZE) + (bits >> _INDEX)]))
        if done + jump // _STEP >= 64:
            if 0 <= jump // _STEP - _END_OF_BLOCK < 64 - done:
                return position + jump % _STEP
            # The block may end within this jump, so take one code of it.
            code = code_at(codes, table, bits)
            jump = _jump(code)
            if not code or done + jump // _STEP >= 64:
                return position + jump % _STEP if code else -1
        # Reading from the old position need not wait for the look-up.
        bits = bits_at(stream, position) << np.uint64(jump % _STEP)
        position += jump % _STEP
        done += jump // _STEP


@inline()
def _stride(code: int) -> int:
    zeros, size = code >> 4 & 15, code & 15
    places = zeros + 1 if size or zeros == 15 else 64
    return (code >> 8) + size | size << _SIZE_AT | places << _PLACES_AT if code else 0


@inline()
def signed_value(bits: np.uint64, size: int) -> int:
    """The number in the first `size` bits, which is negative if they start with 0."""
    plain = np.int64(bits >> np.uint64(48)) >> 16 - size
    return int(plain - ((1 << size) - 1 & ~(np.int64(bits) >> 63)))


@inline()
def read_block(
    stream: Bytes, position: int, bits: np.uint64, codes: Tables, strides: Tables, table: int, blocks: Shorts, at: int
) -> int:
    """As `block_end`, and write the coefficients from `blocks[at]` on."""
    place = 0
    while True:
        stride, word = int(np.int64(strides[np.uint64(table), bits >> _INDEX])), bits_at(stream, position)
        if not stride:
            stride = _stride(code_at(codes, table, word))
            if not stride:
                return -1
        taken, size = stride & 31, stride >> _SIZE_AT & 15
        bits, position, place = word << np.uint64(taken), position + taken, place + (stride >> _PLACES_AT)
        blocks[np.uint64(at + _PLACES[np.uint64(place)])] = signed_value(word << np.uint64(taken - size), size)
        if place >= 63:
            return -1 if place > 63 and size else position
