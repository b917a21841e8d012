"""Crops, padding, flips and resizes: `draw` gives their parameters, and `plan` plays those out on indices.

Sizes, rounding and random distributions are torchvision's. Random numbers are a function of the sample's seed and
the step's number.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from datamodules.system.hashing import Hashes, scramble, uniform
from datamodules.system.jit import inline, inner, jit

Indices = npt.NDArray[np.int64]
StepTable = npt.NDArray[np.float64]  # a row for each step: its Move, its number, two filters, then its arguments
Windows = npt.NDArray[np.int64]  # for each sample and step, the columns below

FIRST_ARGUMENT, LEAST_ARGUMENTS = 4, 5
# A step resizes its input to HEIGHT and WIDTH with a FILTER, or else takes so many rows and columns of it, from TOP and
# LEFT on. DOWN and ACROSS are -1 where it goes backwards, and PADDING says what lies outside the input.
HEIGHT, WIDTH, RESIZES, FILTER, TOP, LEFT, DOWN, ACROSS, PADDING = range(9)
WINDOW_WIDTH = 9
# If RESIZES is ZOOMS, the result starts at TOP and LEFT of the input, and its pixels are DOWN apart, in units of ONE.
ZOOMS, ONE = 2, 1 << 32
FILL = -1  # the index of a padded row or column
_FILTER_DRAW = 100  # beyond the draws of a random area, which has the same number as its resize


class Move(IntEnum):
    RESIZE = 0  # height, width
    RESIZE_SHORTER = 1  # the shorter side, the most for the longer side or 0
    RESIZE_TO_COVER = 2  # height, width
    RANDOM_SHORTER = 3  # the least for the shorter side, and one more than the most
    SHORTER_OF_SEVERAL = 4  # the most for the longer side or 0, a count, and so many lengths for the shorter
    JITTER_SCALE = 5  # the height and width to fit into, and the least and most factor
    RESIZE_TO_FIT = 6  # height, width, what to add to a side before its fraction is cut off
    ZOOM = 7  # least and most factor, and the most shift across and down as shares of the sides; the size stays
    CENTER_CROP = 8  # height, width, whether half a pixel is rounded down and not to even
    RANDOM_CROP = 9  # height, width
    RANDOM_AREA = 10  # least and most share of the area, least and most aspect ratio
    PAD = 11  # left, top, right, bottom, Padding
    PAD_TO_FIT = 12  # height, width
    ZOOM_OUT = 13  # least and most factor, probability
    FLIP_COLUMNS = 14  # probability
    FLIP_ROWS = 15  # probability
    WINDOW = 16  # top, left, height, width, Padding
    CROP_BY_BOXES = 17  # those of `crop_by_boxes`; it stays, unless it is given a window
    STAY = 18


LAST_RESIZE = Move.ZOOM  # the moves up to this one resample


class Padding(IntEnum):
    CONSTANT = 0
    EDGE = 1
    REFLECT = 2
    SYMMETRIC = 3


class Axis(NamedTuple):
    """The indices `source` are resized to `resized` values, of which the output takes `picks`.

    With a `pitch`, those values are points so far apart from `start` on, and no area is averaged.
    """

    source: Indices
    resized: int
    picks: Indices
    start: float
    pitch: float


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
            arguments = steps[index, FIRST_ARGUMENT:]
            a, b, c, d = arguments[0], arguments[1], arguments[2], arguments[3]
            key = scramble(np.uint64(steps[index, 1]), seeds[sample])
            window = windows[sample, index]
            window[DOWN] = window[ACROSS] = 1
            if move == Move.ZOOM:  # as torchvision's affine does about the centre
                pitch = 1 / (a + (b - a) * uniform(key, 0))
                right, lower = (
                    round(c * width * (2 * uniform(key, 1) - 1)),
                    round(d * height * (2 * uniform(key, 2) - 1)),
                )
                window[RESIZES], window[FILTER], window[DOWN] = ZOOMS, steps[index, 2], pitch * ONE
                window[TOP] = (height / 2 - pitch * (height / 2 + lower)) * ONE
                window[LEFT] = (width / 2 - pitch * (width / 2 + right)) * ONE
            elif move <= LAST_RESIZE:
                window[RESIZES] = 1
                window[FILTER] = steps[index, 2 if uniform(key, _FILTER_DRAW) < 0.5 else 3]
                height, width = _resized(move, height, width, arguments, uniform(key, 0))
            elif move == Move.FLIP_COLUMNS:
                if uniform(key, 0) < a:
                    window[LEFT], window[ACROSS] = width - 1, -1
            elif move == Move.FLIP_ROWS:
                if uniform(key, 0) < a:
                    window[TOP], window[DOWN] = height - 1, -1
            elif move < Move.CROP_BY_BOXES:
                window[TOP], window[LEFT], height, width = _box(move, height, width, a, b, c, d, key)
                window[PADDING] = int(arguments[4])
            window[HEIGHT], window[WIDTH] = height, width
    return windows


@jit()
def draw_one(steps: StepTable, height: int, width: int, seed: np.uint64) -> Windows:
    """Making these two arrays in Python would take longer than the draw."""
    sizes, seeds = np.empty((1, 2), np.int64), np.empty(1, np.uint64)
    sizes[0, 0], sizes[0, 1], seeds[0] = height, width, seed
    return draw(steps, sizes, seeds)


@inner()
def plan(windows: Windows, height: int, width: int) -> tuple[Axis, Axis, int]:
    """The rows, columns and filter of one image after its windows. One may resize, and none before it may pad."""
    source_rows, source_columns = _count(height, 0.0, 0.0), _count(width, 0.0, 0.0)
    rows, columns = source_rows, source_columns
    resized_height, resized_width, filter = height, width, 0
    top = left = pitch = 0.0
    for step in range(len(windows)):
        height, width, padding = windows[step, HEIGHT], windows[step, WIDTH], windows[step, PADDING]
        if windows[step, RESIZES]:
            resized_height, resized_width, filter = height, width, windows[step, FILTER]
            source_rows, source_columns = rows, columns
            if windows[step, RESIZES] == ZOOMS:
                top, left, pitch = windows[step, TOP] / ONE, windows[step, LEFT] / ONE, windows[step, DOWN] / ONE
            rows, columns = _count(resized_height, top, pitch), _count(resized_width, left, pitch)
        else:
            rows = _window(rows, windows[step, TOP], height, windows[step, DOWN], padding)
            columns = _window(columns, windows[step, LEFT], width, windows[step, ACROSS], padding)
    return (
        Axis(source_rows, resized_height, rows, top, pitch),
        Axis(source_columns, resized_width, columns, left, pitch),
        filter,
    )


@inner()
def _resized(move: int, height: int, width: int, arguments: StepTable, chance: float) -> tuple[int, int]:
    a, b = int(arguments[0]), int(arguments[1])
    if move == Move.RESIZE:
        return a, b
    if move == Move.RESIZE_TO_COVER:
        scale = max(a / height, b / width)
        return max(a, round(height * scale)), max(b, round(width * scale))
    if move == Move.RESIZE_TO_FIT:
        if a * width <= b * height:
            return a, max(1, int(a * width / height + arguments[2]))
        return max(1, int(b * height / width + arguments[2])), b
    if move == Move.SHORTER_OF_SEVERAL:
        scale = arguments[2 + int(chance * b)] / min(height, width)
        scale = min(scale, a / max(height, width)) if a else scale
        return max(1, int(height * scale)), max(1, int(width * scale))
    if move == Move.JITTER_SCALE:  # torchvision reckons this one in single precision
        factor = np.float32(arguments[2] + chance * (arguments[3] - arguments[2]))
        single = np.float32(min(a / height, b / width)) * factor
        return max(1, int(np.float32(height) * single)), max(1, int(np.float32(width) * single))
    if move == Move.RANDOM_SHORTER:
        a, b = a + int(chance * (b - a)), 0
    short, long = a, int(a * max(height, width) / min(height, width))
    if b and long > b:
        short, long = max(1, int(b * short / long)), b
    return (long, short) if width <= height else (short, long)


@inner()
def _box(
    move: int, height: int, width: int, a: float, b: float, c: float, d: float, key: np.uint64
) -> tuple[int, int, int, int]:
    """Top, left, height and width of what a crop or pad keeps; it may reach outside the image."""
    if move == Move.RANDOM_AREA:
        return _random_area(height, width, a, b, c, d, key)
    if move == Move.WINDOW:
        return int(a), int(b), int(c), int(d)
    if move == Move.PAD:
        return -int(b), -int(a), height + int(b + d), width + int(a + c)
    if move == Move.ZOOM_OUT:
        factor = a + (b - a) * uniform(key, 0) if uniform(key, 3) < c else 1.0
        rows, columns = int(height * factor), int(width * factor)
        return -int((rows - height) * uniform(key, 1)), -int((columns - width) * uniform(key, 2)), rows, columns
    spare_rows, spare_columns = height - int(a), width - int(b)
    if move == Move.CENTER_CROP:
        return _centred(spare_rows, c != 0), _centred(spare_columns, c != 0), int(a), int(b)
    if move == Move.PAD_TO_FIT:
        top, left = min(spare_rows, 0), min(spare_columns, 0)
        return top, left, height - 2 * top, width - 2 * left
    if spare_rows < 0 or spare_columns < 0:
        raise ValueError("the image is smaller than its RandomCrop; resize it first, or set pad_if_needed=True")
    return int(uniform(key, 0) * (spare_rows + 1)), int(uniform(key, 1) * (spare_columns + 1)), int(a), int(b)


@inner()
def _centred(spare: int, floors: bool) -> int:
    return int(spare / 2) if floors or spare < 0 else round(spare / 2)


@inner()
def _random_area(
    height: int, width: int, least: float, most: float, narrowest: float, widest: float, key: np.uint64
) -> tuple[int, int, int, int]:
    for attempt in range(1, 11):
        area = height * width * (least + (most - least) * uniform(key, 2 * attempt))
        ratio = narrowest * (widest / narrowest) ** uniform(key, 2 * attempt + 1)
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = uniform(key, 0) * (height - rows + 1), uniform(key, 1) * (width - columns + 1)
            return int(top), int(left), rows, columns
    rows = max(1, round(width / narrowest)) if width / height < narrowest else height
    columns = max(1, round(height * widest)) if width / height > widest else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@inner()
def _window(indices: Indices, start: int, length: int, direction: int, padding: int) -> Indices:
    size = len(indices)
    if start == 0 and length == size and direction == 1:
        return indices
    window = np.empty(length, np.int64)
    for offset in range(length):
        at = padded_index(start + direction * offset, size, padding)
        window[offset] = FILL if at == FILL else indices[at]
    return window


@inline()
def padded_index(at: int, size: int, padding: int) -> int:
    """The pixel that stands at a place which may lie outside an axis, or FILL."""
    if 0 <= at < size:
        return at
    if padding == Padding.CONSTANT:
        return FILL
    if padding == Padding.EDGE or size == 1:
        return min(max(at, 0), size - 1)
    if padding == Padding.REFLECT:
        return size - 1 - abs(at % (2 * size - 2) - (size - 1))
    return min(at % (2 * size), (-at - 1) % (2 * size))


@inner()
def _count(length: int, start: float, pitch: float) -> Indices:
    """From 0 up, with FILL where a zoom looks outside the axis."""
    indices = np.empty(length, np.int64)
    for index in range(length):
        indices[index] = index if 0 <= start + (index + 0.5) * pitch < length else FILL
    return indices
