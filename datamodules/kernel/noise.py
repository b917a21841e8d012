"""Edits that also work on the finished floats: erasing, noise, and a normalisation that follows them.

Each is in place on C×H×W values in any layout.
"""

import math
from enum import IntEnum
from statistics import NormalDist

import numpy as np

from datamodules.kernel.edits import Arguments
from datamodules.kernel.store import Array, Floats
from datamodules.system.hashing import scramble, uniform
from datamodules.system.jit import inline, inner

_BITS = 16  # for each normal value, so a hash gives four, and none lies beyond 4.3 deviations
# Not by torch, whose threads would start on import, and hang any process that is forked afterwards.
_QUANTILES = np.fromiter(map(NormalDist().inv_cdf, ((np.arange(1 << _BITS) + 0.5) / (1 << _BITS)).tolist()), np.float32)


class Patch(IntEnum):
    """What an erased box is filled with."""

    CONSTANT = 0
    RANDOM_COLOUR = 1
    RANDOM_PIXELS = 2


@inner(error_model="numpy")
def erase(image: Array, arguments: Arguments) -> None:
    channels, height, width = image.shape
    count, patch = int(arguments[1]), int(arguments[6])
    row = np.empty(width + 3, np.float32)
    for number in range(count):
        key = scramble(np.uint64(number), np.uint64(arguments[0]))
        top, left, rows, columns = _box(height, width, count, arguments, key)
        for channel in range(channels):
            for y in range(rows):
                if patch == Patch.RANDOM_PIXELS:
                    _normals(row, columns, scramble(np.uint64(channel * height + y), ~key))
                elif y == 0:
                    _normals(row, 1, scramble(np.uint64(channel), ~key))
                    row[:] = row[0] if patch == Patch.RANDOM_COLOUR else arguments[7 + channel]
                for x in range(columns):
                    image[channel, top + y, np.uint64(left + x)] = row[x]


@inner(error_model="numpy")
def _box(height: int, width: int, count: int, arguments: Arguments, key: np.uint64) -> tuple[int, int, int, int]:
    least, most, widest, tallest = arguments[2], arguments[3], arguments[4], arguments[5]
    for attempt in range(1, 11):
        area = height * width * (least + (most - least) * uniform(key, 2 * attempt)) / count
        ratio = widest * (tallest / widest) ** uniform(key, 2 * attempt + 1)
        rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if rows < height and columns < width:
            top, left = uniform(key, 0) * (height - rows + 1), uniform(key, 1) * (width - columns + 1)
            return int(top), int(left), rows, columns
    return 0, 0, 0, 0


@inner(error_model="numpy")
def add_noise(image: Array, arguments: Arguments) -> None:
    channels, height, width = image.shape
    key, mean, deviation = np.uint64(arguments[0]), np.float32(arguments[1]), np.float32(arguments[2])
    least, most, is_whole = np.float32(arguments[3]), np.float32(arguments[4]), arguments[5] != 0
    row = np.empty(width + 3, np.float32)
    for channel in range(channels):
        for y in range(height):
            _normals(row, width, scramble(np.uint64(channel * height + y), key))
            for x in range(width):
                noise = mean + deviation * row[x]
                value = np.float32(image[channel, y, x]) + (np.trunc(noise) if is_whole else noise)
                image[channel, y, x] = min(max(value, least), most)


@inner(error_model="numpy")
def normalize(image: Array, arguments: Arguments) -> None:
    channels, height, width = image.shape
    if arguments[0] > channels:
        raise ValueError("Normalize has 3 means for an image with one channel")
    for channel in range(channels):
        mean, deviation = np.float32(arguments[1 + channel]), np.float32(arguments[4 + channel])
        for y in range(height):
            for x in range(width):
                image[channel, y, x] = (image[channel, y, x] - mean) / deviation


@inline()
def _normals(row: Floats, count: int, key: np.uint64) -> None:
    """Up to three more than `count` are written."""
    for group in range((count + 3) // 4):
        bits = scramble(np.uint64(group), key)
        for lane in range(4):
            row[np.uint64(4 * group + lane)] = _QUANTILES[np.uint16(bits >> np.uint64(_BITS * lane))]
