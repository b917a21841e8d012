"""Affine and perspective warps, in place on C×H×W bytes, with Pillow's filters, edges and rounding.

The planes are packed into a word for each pixel, so that one load gets all the channels of a row of neighbours.
"""

import math

import numpy as np
import numpy.typing as npt

from datamodules.kernel.bits import Bytes
from datamodules.kernel.edits import Arguments
from datamodules.kernel.filters import Filter
from datamodules.kernel.matrices import Matrix, matrix
from datamodules.kernel.simd import interpolator
from datamodules.kernel.store import Floats
from datamodules.system.jit import inline, inner

Words = npt.NDArray[np.uint32]
Places = npt.NDArray[np.int32]

STYLE = 4  # the first arguments: the filter, and the three levels of the fill

_BORDER = 2  # copies of the edge, for the filters to read
_OUTSIDE = -1
_BIAS = 1e-3  # Pillow cuts fractions off. In single precision, a flat area would lose a level to that.
_bilinear = interpolator([(-1, 1), (1, 0)], _BIAS)
_bicubic = interpolator([(-1, 2, -1, 0), (1, -2, 0, 1), (-1, 1, 1, 0), (1, -1, 0, 0)], _BIAS)


@inner(error_model="numpy")
def warp(image: Bytes, arguments: Arguments) -> None:
    channels, height, width = image.shape
    filter = int(arguments[0])
    fill = np.uint32(int(arguments[1]) | int(arguments[2]) << 8 | int(arguments[3]) << 16)
    mapping = matrix(int(arguments[STYLE]), arguments[STYLE + 1 :], height, width)
    if filter == Filter.NEAREST:
        mapping = _in_fixed_point(mapping)
    levels, pitch = image.reshape(-1), width + 2 * _BORDER
    apart = height * width if channels == 3 else 0
    words = _packed(levels, apart, height, width)
    places, across, down = np.empty(width, np.int32), np.empty(width, np.float32), np.empty(width, np.float32)
    row = np.empty(width, np.uint32)
    a, b, c, d, e, f, g, h = mapping
    ahead = 0.0 if filter == Filter.NEAREST else 0.5
    for y in range(height):
        if a == 1 and d == g == h == 0:  # a row is only shifted, so all of its pixels have the same fractions
            u, v = c + b * (y + 0.5) + 0.5, f + e * (y + 0.5)
            first, end = int(min(max(np.ceil(-u), 0), width)), int(min(max(np.ceil(width - u), 0), width))
            place, right, lower = _place(u + first, v, height, width, ahead)
            row[:] = fill
            for x in range(0 if place == _OUTSIDE else end - first):
                row[np.uint64(first + x)] = _sample(filter, words, int(place) + x, pitch, right, lower)
        else:
            _locate(mapping, y, height, width, ahead, places, across, down)
            for x in range(width):
                row[x] = fill if places[x] == _OUTSIDE else _sample(filter, words, places[x], pitch, across[x], down[x])
        for channel in range(channels):
            start, shift = channel * apart + y * width, np.uint32(8 * channel)
            for x in range(width):
                levels[np.uint64(start + x)] = np.uint32(row[x] >> (shift & np.uint32(31)))


@inline()
def _sample(filter: int, words: Words, place: int, pitch: int, across: np.float32, down: np.float32) -> np.uint32:
    if filter == Filter.NEAREST:
        word = words[np.uint64(place)]
    elif filter == Filter.BILINEAR:
        word = _bilinear(words, place - pitch - 1, pitch, across, down)
    else:
        word = _bicubic(words, place - 2 * pitch - 2, pitch, across, down)
    return np.uint32(word)


@inline(error_model="numpy")
def _locate(
    mapping: Matrix, y: int, height: int, width: int, ahead: float, places: Places, across: Floats, down: Floats
) -> None:
    """For each pixel of a row, the word that lies `ahead` of its place in the input, and the fractions beyond that."""
    a, b, c, d, e, f, g, h = mapping
    c, f, depth = c + b * (y + 0.5), f + e * (y + 0.5), 1 + h * (y + 0.5)
    if g == 0 and h == 0:
        for x in range(width):
            centre = float(np.int32(x)) + 0.5
            places[x], across[x], down[x] = _place(a * centre + c, d * centre + f, height, width, ahead)
    else:
        for x in range(width):
            centre = float(np.int32(x)) + 0.5
            u, v = (a * centre + c) / (g * centre + depth), (d * centre + f) / (g * centre + depth)
            places[x], across[x], down[x] = _place(u, v, height, width, ahead)


@inline()
def _place(u: float, v: float, height: int, width: int, ahead: float) -> tuple[np.int32, np.float32, np.float32]:
    inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
    column, line, pitch = np.floor(u + ahead), np.floor(v + ahead), width + 2.0 * _BORDER
    place = (line + _BORDER) * pitch + column + _BORDER if inside else float(_OUTSIDE)
    return np.int32(place), np.float32(u + ahead - column), np.float32(v + ahead - line)


@inner()
def _packed(levels: Bytes, apart: int, height: int, width: int) -> Words:
    pitch = width + 2 * _BORDER
    words = np.empty((height + 2 * _BORDER) * pitch, np.uint32)
    for row in range(height + 2 * _BORDER):
        start, at = min(max(row - _BORDER, 0), height - 1) * width, row * pitch + _BORDER
        for x in range(width):
            red, green = levels[np.uint64(start + x)], levels[np.uint64(start + apart + x)]
            words[np.uint64(at + x)] = red | green << 8 | levels[np.uint64(start + 2 * apart + x)] << 16
        for x in range(_BORDER):
            words[at - 1 - x], words[at + width + x] = words[at], words[at + width - 1]
    return words


@inner()
def _in_fixed_point(mapping: Matrix) -> Matrix:
    """Pillow steps through a turned or sheared image with 16 bits of fraction, and that decides the nearest pixel."""
    a, b, c, d, e, f, g, h = mapping
    if g or h or not (b or d):
        return mapping
    c, f = _fixed(c + a / 2 + b / 2), _fixed(f + d / 2 + e / 2)
    a, b, d, e = _fixed(a), _fixed(b), _fixed(d), _fixed(e)
    return a, b, c - a / 2 - b / 2, d, e, f - d / 2 - e / 2, g, h


@inline()
def _fixed(value: float) -> float:
    return math.floor(value * 65536 + 0.5) / 65536
