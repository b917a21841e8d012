"""Where each output pixel comes from: crops, padding, flips and one resize, played out on row and column indices.

Sizes, rounding and random distributions are torchvision's. Random numbers are a function of the sample's seed and
the step's number, so every image of a pair draws the same ones.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from numba import njit

from datamodules.system.hashing import scramble

Indices = npt.NDArray[np.int64]
Steps = npt.NDArray[np.float64]  # a row per step: its Op, its number in the transform, five arguments

STEP_WIDTH = 7
FILL = -1  # the index of a padded row or column


class Op(IntEnum):
    RESIZE = 0  # height, width
    RESIZE_SHORTER = 1  # the shorter side, the most for the longer side or 0
    RESIZE_TO_COVER = 2  # height, width
    CENTER_CROP = 3  # height, width
    RANDOM_CROP = 4  # height, width
    RANDOM_AREA = 5  # least and most share of the area, least and most aspect ratio
    PAD = 6  # left, top, right, bottom, Padding
    PAD_TO_FIT = 7  # height, width
    FLIP_COLUMNS = 8  # probability
    FLIP_ROWS = 9  # probability


class Padding(IntEnum):
    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


class Axis(NamedTuple):
    """The indices `source` are resized to `resized` values, of which the output takes `picks`."""

    source: Indices
    resized: int
    picks: Indices


@njit(nogil=True, cache=True)
def plan(steps: Steps, height: int, width: int, seed: np.uint64) -> tuple[Axis, Axis]:
    """The rows and the columns of an image after the steps. No padding may come before the resize."""
    if height < 1 or width < 1:
        raise ValueError("the image is empty")
    source_rows, source_columns = _count(height), _count(width)
    rows, columns = source_rows, source_columns
    resized_height, resized_width = height, width
    for index in range(len(steps)):
        op, a, b, c, d = int(steps[index, 0]), steps[index, 2], steps[index, 3], steps[index, 4], steps[index, 5]
        key = scramble(np.uint64(steps[index, 1]), seed)
        height, width = len(rows), len(columns)
        if op == Op.RESIZE or op == Op.RESIZE_SHORTER or op == Op.RESIZE_TO_COVER:
            resized_height, resized_width = _resized(op, height, width, int(a), int(b))
            source_rows, source_columns = rows, columns
            rows, columns = _count(resized_height), _count(resized_width)
        elif op == Op.FLIP_COLUMNS:
            if _uniform(key, 0) < a:
                columns = _window(columns, width - 1, width, -1, Padding.CONSTANT.value)
        elif op == Op.FLIP_ROWS:
            if _uniform(key, 0) < a:
                rows = _window(rows, height - 1, height, -1, Padding.CONSTANT.value)
        else:
            top, left, height, width = _box(op, height, width, a, b, c, d, key)
            padding = int(steps[index, 6])
            rows, columns = _window(rows, top, height, 1, padding), _window(columns, left, width, 1, padding)
    return Axis(source_rows, resized_height, rows), Axis(source_columns, resized_width, columns)


@njit(nogil=True, cache=True)
def _resized(op: int, height: int, width: int, a: int, b: int) -> tuple[int, int]:
    if op == Op.RESIZE:
        return a, b
    if op == Op.RESIZE_TO_COVER:
        scale = max(a / height, b / width)
        return max(a, round(height * scale)), max(b, round(width * scale))
    short, long = a, int(a * max(height, width) / min(height, width))
    if b and long > b:
        short, long = max(1, int(b * short / long)), b
    return (long, short) if width <= height else (short, long)


@njit(nogil=True, cache=True)
def _box(
    op: int, height: int, width: int, a: float, b: float, c: float, d: float, key: np.uint64
) -> tuple[int, int, int, int]:
    """Top, left, height and width of what a crop or pad keeps; it may reach outside the image."""
    if op == Op.RANDOM_AREA:
        return _random_area(height, width, a, b, c, d, key)
    if op == Op.PAD:
        return -int(b), -int(a), height + int(b + d), width + int(a + c)
    spare_rows, spare_columns = height - int(a), width - int(b)
    if op == Op.CENTER_CROP:
        return _centred(spare_rows), _centred(spare_columns), int(a), int(b)
    if op == Op.PAD_TO_FIT:
        top, left = min(spare_rows, 0), min(spare_columns, 0)
        return top, left, height - 2 * top, width - 2 * left
    if spare_rows < 0 or spare_columns < 0:
        raise ValueError("the image is smaller than its RandomCrop; resize it first, or set pad_if_needed=True")
    return int(_uniform(key, 0) * (spare_rows + 1)), int(_uniform(key, 1) * (spare_columns + 1)), int(a), int(b)


@njit(nogil=True, cache=True)
def _centred(spare: int) -> int:
    return round(spare / 2) if spare >= 0 else -(-spare // 2)


@njit(nogil=True, cache=True)
def _random_area(
    height: int, width: int, least: float, most: float, narrowest: float, widest: float, key: np.uint64
) -> tuple[int, int, int, int]:
    for attempt in range(1, 11):
        area = height * width * (least + (most - least) * _uniform(key, 2 * attempt))
        ratio = narrowest * (widest / narrowest) ** _uniform(key, 2 * attempt + 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = _uniform(key, 0) * (height - rows + 1), _uniform(key, 1) * (width - columns + 1)
            return int(top), int(left), rows, columns
    rows = max(1, round(width / narrowest)) if width / height < narrowest else height
    columns = max(1, round(height * widest)) if width / height > widest else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@njit(nogil=True, cache=True)
def _window(indices: Indices, start: int, length: int, direction: int, padding: int) -> Indices:
    size = len(indices)
    window = np.empty(length, np.int64)
    for offset in range(length):
        at = start + direction * offset
        if not 0 <= at < size:
            if padding == Padding.CONSTANT:
                window[offset] = FILL
                continue
            if padding == Padding.EDGE or size == 1:
                at = min(max(at, 0), size - 1)
            elif padding == Padding.REFLECT:
                at = size - 1 - abs(at % (2 * size - 2) - (size - 1))
            else:
                at = min(at % (2 * size), (-at - 1) % (2 * size))
        window[offset] = indices[at]
    return window


@njit(nogil=True, cache=True)
def _count(length: int) -> Indices:
    indices = np.empty(length, np.int64)
    for index in range(length):
        indices[index] = index
    return indices


@njit(nogil=True, cache=True)
def _uniform(key: np.uint64, draw: int) -> float:
    return float(scramble(np.uint64(draw), key) >> np.uint64(11)) * 2.0**-53
