"""Crops, padding, flips and resizes: `draw` gives their parameters, and `plan` plays those out on indices.

Sizes, rounding and random distributions are torchvision's. Random numbers are a function of the sample's seed and
the step's number.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from datamodules.system.hashing import Hashes, scramble
from datamodules.system.jit import jit

Indices = npt.NDArray[np.int64]
StepTable = npt.NDArray[np.float64]  # a row for each step: its Move, its number in the transform, five arguments
Windows = npt.NDArray[np.int64]  # for each sample and step, the columns below

STEP_WIDTH = 7
# A step resizes its input to HEIGHT and WIDTH, or else takes so many rows and columns of it, from TOP and LEFT on. DOWN
# and ACROSS are -1 where it goes backwards, and PADDING says what lies outside the input.
HEIGHT, WIDTH, RESIZES, TOP, LEFT, DOWN, ACROSS, PADDING = range(8)
WINDOW_WIDTH = 8
FILL = -1  # the index of a padded row or column


class Move(IntEnum):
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


@jit()  # too brief to be worth passing the GIL around
def draw(steps: StepTable, sizes: Indices, seeds: Hashes) -> Windows:
    """The parameters of the steps, for images of these heights and widths."""
    windows = np.zeros((len(seeds), len(steps), WINDOW_WIDTH), np.int64)
    for sample in range(len(seeds)):
        height, width = sizes[sample, 0], sizes[sample, 1]
        if height < 1 or width < 1:
            raise ValueError("the image is empty")
        for index in range(len(steps)):
            move = int(steps[index, 0])
            a, b, c, d = steps[index, 2], steps[index, 3], steps[index, 4], steps[index, 5]
            key = scramble(np.uint64(steps[index, 1]), seeds[sample])
            window = windows[sample, index]
            window[DOWN] = window[ACROSS] = 1
            if move == Move.RESIZE or move == Move.RESIZE_SHORTER or move == Move.RESIZE_TO_COVER:
                window[RESIZES] = 1
                height, width = _resized(move, height, width, int(a), int(b))
            elif move == Move.FLIP_COLUMNS:
                if _uniform(key, 0) < a:
                    window[LEFT], window[ACROSS] = width - 1, -1
            elif move == Move.FLIP_ROWS:
                if _uniform(key, 0) < a:
                    window[TOP], window[DOWN] = height - 1, -1
            else:
                window[TOP], window[LEFT], height, width = _box(move, height, width, a, b, c, d, key)
                window[PADDING] = int(steps[index, 6])
            window[HEIGHT], window[WIDTH] = height, width
    return windows


@jit()
def draw_one(steps: StepTable, height: int, width: int, seed: np.uint64) -> Windows:
    """Making these two arrays in Python would take longer than the draw."""
    sizes, seeds = np.empty((1, 2), np.int64), np.empty(1, np.uint64)
    sizes[0, 0], sizes[0, 1], seeds[0] = height, width, seed
    return draw(steps, sizes, seeds)


@jit(nogil=True)
def plan(windows: Windows, height: int, width: int) -> tuple[Axis, Axis]:
    """The rows and the columns of one image after its windows. One may resize, and none before it may pad."""
    source_rows, source_columns = _count(height), _count(width)
    rows, columns = source_rows, source_columns
    resized_height, resized_width = height, width
    for step in range(len(windows)):
        height, width, padding = windows[step, HEIGHT], windows[step, WIDTH], windows[step, PADDING]
        if windows[step, RESIZES]:
            resized_height, resized_width = height, width
            source_rows, source_columns = rows, columns
            rows, columns = _count(resized_height), _count(resized_width)
        else:
            rows = _window(rows, windows[step, TOP], height, windows[step, DOWN], padding)
            columns = _window(columns, windows[step, LEFT], width, windows[step, ACROSS], padding)
    return Axis(source_rows, resized_height, rows), Axis(source_columns, resized_width, columns)


@jit(nogil=True)
def _resized(move: int, height: int, width: int, a: int, b: int) -> tuple[int, int]:
    if move == Move.RESIZE:
        return a, b
    if move == Move.RESIZE_TO_COVER:
        scale = max(a / height, b / width)
        return max(a, round(height * scale)), max(b, round(width * scale))
    short, long = a, int(a * max(height, width) / min(height, width))
    if b and long > b:
        short, long = max(1, int(b * short / long)), b
    return (long, short) if width <= height else (short, long)


@jit(nogil=True)
def _box(
    move: int, height: int, width: int, a: float, b: float, c: float, d: float, key: np.uint64
) -> tuple[int, int, int, int]:
    """Top, left, height and width of what a crop or pad keeps; it may reach outside the image."""
    if move == Move.RANDOM_AREA:
        return _random_area(height, width, a, b, c, d, key)
    if move == Move.PAD:
        return -int(b), -int(a), height + int(b + d), width + int(a + c)
    spare_rows, spare_columns = height - int(a), width - int(b)
    if move == Move.CENTER_CROP:
        return _centred(spare_rows), _centred(spare_columns), int(a), int(b)
    if move == Move.PAD_TO_FIT:
        top, left = min(spare_rows, 0), min(spare_columns, 0)
        return top, left, height - 2 * top, width - 2 * left
    if spare_rows < 0 or spare_columns < 0:
        raise ValueError("the image is smaller than its RandomCrop; resize it first, or set pad_if_needed=True")
    return int(_uniform(key, 0) * (spare_rows + 1)), int(_uniform(key, 1) * (spare_columns + 1)), int(a), int(b)


@jit(nogil=True)
def _centred(spare: int) -> int:
    return round(spare / 2) if spare >= 0 else -(-spare // 2)


@jit(nogil=True)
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


@jit(nogil=True)
def _window(indices: Indices, start: int, length: int, direction: int, padding: int) -> Indices:
    size = len(indices)
    if start == 0 and length == size and direction == 1:
        return indices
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


@jit(nogil=True)
def _count(length: int) -> Indices:
    indices = np.empty(length, np.int64)
    for index in range(length):
        indices[index] = index
    return indices


@jit(nogil=True)
def _uniform(key: np.uint64, number: int) -> float:
    return float(scramble(np.uint64(number), key) >> np.uint64(11)) * 2.0**-53
