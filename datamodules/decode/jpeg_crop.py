"""Decodes a box of a sequential JPEG, and nothing else, to the pixels that libjpeg-turbo gives.

Most of a decode goes on the Huffman codes, and libjpeg's own cropping still decodes all of those down to the crop's
last row. Stepping over them costs far less. A unit is JPEG's MCU: the blocks that cover one spot.
"""

import numpy as np
import numpy.typing as npt

from datamodules.decode.chroma import (
    ACROSS,
    DOWN,
    HEIGHT,
    LEFT,
    PITCH,
    PLANE_COLUMNS,
    ROWS,
    SPARE_COLUMNS,
    START,
    TOP,
    WIDTH,
    to_rgb,
)
from datamodules.decode.huffman import BLOCK_PITCH, Shorts, block_end, code_at, read_block, read_tables, signed_value
from datamodules.decode.idct import inverse_2, inverse_4, inverse_8
from datamodules.decode.jpeg_markers import unstuffed
from datamodules.kernel.bits import Bytes, bits_at
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import Pixels
from datamodules.kernel.simd import LANES
from datamodules.system.jit import inline, inner, jit

# The columns of `blocks`, which has a row for each block of a unit: ROW and COLUMN are its place in the unit.
COMPONENT, DC_TABLE, AC_TABLE, ROW, COLUMN = range(5)

# A seek index. Each mark stands for a unit, at even steps: its position in bits, then the three DC values before it. It
# is one word, so that no other process meets half of one, and 0 until a decode has passed that way.
Marks = npt.NDArray[np.uint64]
NO_MARKS: Marks = np.zeros(0, np.uint64)
_LEVEL_BITS, _POSITION_BITS = 12, 27
_LEVEL_BIAS = 1 << _LEVEL_BITS - 1


@jit(nogil=True)
def decode_box(
    scan: Bytes,
    tables: Bytes,
    steps: Shorts,
    blocks: Indices,
    interval: int,
    height: int,
    width: int,
    reduction: int,
    box: tuple[int, ...],
    marks: Marks,
) -> Pixels:
    """RGB within `box` of the reduced image: top, an even left, bottom, right. Empty if anything is doubtful.

    `steps` has each component's 64 steps of quantisation. Only the first component may have several blocks to a unit.
    The scan has a restart marker after every `interval` units, or none if that is 0.
    """
    components = blocks[-1, COMPONENT] + 1
    down, across = blocks[-components, ROW] + 1, blocks[-components, COLUMN] + 1
    side = 8 // reduction
    # Where colour is halved both ways, a reduced image gets it at full size from a larger inverse.
    chroma_side = 2 * side if down == across == 2 and side < 8 else side
    margin = 2 if across * side > chroma_side else 0  # for its neighbours
    top, bottom = _units(box[0], box[2], margin if down == 2 else 0, down * side, -(-height // reduction))
    left, right = _units(box[1], box[3], margin, across * side, -(-width // reduction))

    planes, size = np.empty((components, PLANE_COLUMNS), np.int64), SPARE_COLUMNS
    for component in range(components):
        rows, columns = (chroma_side, chroma_side) if component else (down * side, across * side)
        planes[component, START], planes[component, PITCH] = size, (right - left) * columns + SPARE_COLUMNS
        planes[component, ROWS] = (bottom - top) * rows
        planes[component, TOP], planes[component, LEFT] = top * rows, left * columns
        planes[component, HEIGHT] = -(-height * rows // (8 * down))
        planes[component, WIDTH] = -(-width * columns // (8 * across))
        planes[component, DOWN], planes[component, ACROSS] = down * side // rows, across * side // columns
        size += planes[component, ROWS] * planes[component, PITCH]
    memory = np.empty(size + LANES, np.uint8)
    grid = -(-height // (8 * down)), -(-width // (8 * across))
    units = (top, left, bottom, right), grid, marks
    if not _read_units(scan, tables, steps, blocks, interval, *units, (side, chroma_side), planes, memory):
        return memory[:0].reshape(0, 0, 3)
    return to_rgb(memory, planes, box, side > 1)


@inline()
def _units(start: int, stop: int, margin: int, unit: int, size: int) -> tuple[int, int]:
    return max(0, start - margin) // unit, -(-min(size, stop + margin) // unit)


@inner()
def _read_units(
    scan: Bytes,
    tables: Bytes,
    steps: Shorts,
    blocks: Indices,
    interval: int,
    box: tuple[int, ...],
    grid: tuple[int, int],
    marks: Marks,
    sides: tuple[int, int],
    planes: Indices,
    memory: Bytes,
) -> bool:
    """Fill the planes with the units within `box` of the `grid`. False if they, or any before, are damaged."""
    top, left, bottom, right = box
    across, spacing = grid[1], grid[0] * grid[1] // max(1, len(marks)) + 1
    interval = interval or across * bottom
    stream, bounds = unstuffed(scan, -(-across * bottom // interval))
    codes, jumps, strides = read_tables(tables)
    if not len(bounds) or not len(codes):
        return False
    coefficients = np.zeros((right - left) * len(blocks) * BLOCK_PITCH, np.int16)  # of a row of units
    levels = np.zeros(3, np.int64)  # each block's DC value is stored as a difference from the last
    for number in range(len(bounds) - 1):
        position, limit = 8 * bounds[number], 8 * bounds[number + 1]
        levels[0] = levels[1] = levels[2] = 0
        unit, end = number * interval, _end_within(box, across, (number + 1) * interval)
        row, column = unit // across, unit % across
        mark, may_seek = -(-unit // spacing), len(marks) > 0
        while unit < end:
            wanted = row >= top and left <= column < right
            if may_seek and not wanted:
                next_wanted = max(top, row + (column >= right)) * across + left
                known = _last_known(marks, next_wanted // spacing, unit // spacing)
                if known:
                    position = _from_mark(marks[known], levels)
                    unit, mark = known * spacing, known
                    row, column = unit // across, unit % across
                    wanted = unit == next_wanted
            may_seek = wanted and len(marks) > 0
            if unit == mark * spacing and mark < len(marks):
                marks[mark] = _as_mark(position, levels)
                mark += 1
            unit += 1
            for block in range(len(blocks)):
                component, bits = np.uint64(blocks[block, COMPONENT]), bits_at(stream, position)
                code = code_at(codes, blocks[block, DC_TABLE], bits)
                length, size = code >> 8, code & 15
                levels[component] += signed_value(bits << np.uint64(length), size)
                position, bits = position + length + size, bits << np.uint64(length + size)
                at = ((column - left) * len(blocks) + block) * BLOCK_PITCH
                if wanted:
                    coefficients[np.uint64(at)] = levels[component]
                if wanted and sides[min(component, np.uint64(1))] > 1:
                    position = read_block(
                        stream, position, bits, codes, strides, blocks[block, AC_TABLE], coefficients, at
                    )
                else:
                    position = block_end(stream, position, bits, codes, jumps, blocks[block, AC_TABLE])
                if not code or not 0 <= position <= limit:
                    return False
            is_row_read = wanted and column == right - 1
            if is_row_read and not _invert_row(coefficients, steps, blocks, row - top, sides, planes, memory):
                return False
            row, column = (row + 1, 0) if column + 1 == across else (row, column + 1)
    return True


@inline()
def _last_known(marks: Marks, last: int, after: int) -> int:
    while last > after and not marks[last]:
        last -= 1
    return last if last > after else 0


@inline()
def _as_mark(position: int, levels: Indices) -> int:
    """0 if the values do not fit."""
    mark, excess = position, position >> _POSITION_BITS
    for component in range(3):
        level = levels[component] + _LEVEL_BIAS
        mark, excess = mark << _LEVEL_BITS | level, excess | level >> _LEVEL_BITS
    return 0 if excess else mark


@inline()
def _from_mark(mark: np.uint64, levels: Indices) -> int:
    """Sets the levels, and gives the position."""
    rest = np.int64(mark)
    for component in range(2, -1, -1):
        levels[component] = (rest & (1 << _LEVEL_BITS) - 1) - _LEVEL_BIAS
        rest >>= _LEVEL_BITS
    return int(rest)


@inner()
def _invert_row(
    coefficients: Shorts,
    steps: Shorts,
    blocks: Indices,
    row: int,
    sides: tuple[int, int],
    planes: Indices,
    memory: Bytes,
) -> bool:
    """Turn a row of units into pixels, and zero their coefficients. False if any is beyond what an image can have."""
    excess, last_luma = 0, len(blocks) - len(planes)
    for block in range(len(blocks)):
        component = blocks[block, COMPONENT]
        side, pitch, first = sides[min(component, 1)], planes[component, PITCH], 64 * component
        down, across = (1, 1) if component else (blocks[last_luma, ROW] + 1, blocks[last_luma, COLUMN] + 1)
        corner = planes[component, START] + ((row * down + blocks[block, ROW]) * pitch + blocks[block, COLUMN]) * side
        for at in range(block * BLOCK_PITCH, len(coefficients), len(blocks) * BLOCK_PITCH):
            if side == 8:
                excess |= inverse_8(coefficients, at, steps, first, memory, corner, pitch)
            elif side == 4:
                excess |= inverse_4(coefficients, at, steps, first, memory, corner, pitch)
            elif side == 2:
                excess |= inverse_2(coefficients, at, steps, first, memory, corner, pitch)
            else:
                level = (np.int64(coefficients[at]) * steps[first] + 4) >> 3
                excess |= not -512 <= level < 512
                memory[corner] = min(max(level + 128, 0), 255)
            corner += across * side
    return not excess


@inline()
def _end_within(box: tuple[int, ...], across: int, end: int) -> int:
    """The number after that of the box's last unit before `end`, or 0 if it has none."""
    top, left, bottom, right = box
    row, column = divmod(min(end, bottom * across) - 1, across)
    row, column = (row - 1, right) if column < left else (row, min(column + 1, right))
    return row * across + column if row >= top else 0
