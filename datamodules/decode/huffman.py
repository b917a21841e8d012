"""Finding where the blocks of a sequential JPEG end, several codes at a time and without decoding them."""

import numpy as np
import numpy.typing as npt

from datamodules.kernel.bits import Bytes, bits_at
from datamodules.system.jit import inline, inner, jit

Tables = npt.NDArray[np.uint16]

FIRST_AC = 2  # a file's tables are numbered DC 0, DC 1, AC 0, AC 1
LONGEST_BLOCK = 256  # bytes

_WIDTH = 11  # the bits that one look-up sees
_SIZE, _INDEX = 1 << _WIDTH, np.uint64(64 - _WIDTH)
_FIRST_LONG = (1 << 16) - _SIZE  # longer codes come last, so their 16 bits are at least this
# A jump is the bits that some codes take, plus `_STEP` for each coefficient that they stand for.
_STEP = 64
_END_OF_BLOCK, _NO_JUMP = 256, 512  # as so many coefficients


@jit(nogil=True)
def read_tables(segments: Bytes) -> tuple[Tables, Tables]:
    """From the contents of the DHT segments: each table's codes, and its jumps."""
    # A code's length and symbol, by the first `_WIDTH` bits; then those of the long codes, by 16 bits.
    codes = np.zeros((2 * FIRST_AC, 2 * _SIZE), np.uint16)
    at = 0
    while at + 17 <= len(segments):
        kind, counts = segments[at], segments[at + 1 : at + 17]
        table = codes[(kind >> 4) * FIRST_AC + (kind & 1)] if not kind & ~0x11 else codes[0, :0]
        table[:], code = 0, 0
        at += 17
        for length in range(1, 17):
            for symbol in segments[at : at + counts[length - 1]]:
                after = code + (1 << 16 - length)
                if length <= _WIDTH and after <= 1 << 16:
                    table[code >> 16 - _WIDTH : after >> 16 - _WIDTH] = length << 8 | symbol
                table[_SIZE + max(0, code - _FIRST_LONG) : _SIZE + max(0, after - _FIRST_LONG)] = length << 8 | symbol
                code = after
            at += counts[length - 1]
    jumps = np.zeros_like(codes)
    for number in range(FIRST_AC, len(codes)):
        _find_jumps(codes[number], jumps[number])
    return codes, jumps


@inner()
def _find_jumps(codes: Tables, jumps: Tables) -> None:
    """`jumps[(1 << width) + bits]` passes all the codes within `width` bits. Wide ones build on narrow ones."""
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
    jumps[_SIZE + bits :] = _NO_JUMP * _STEP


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
