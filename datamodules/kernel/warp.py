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
    for y in range(height):
        _locate(mapping, y, height, width, 0.0 if filter == Filter.NEAREST else 0.5, places, across, down)
        if filter == Filter.NEAREST:
            for x in range(width):
                row[x] = fill if places[x] == _OUTSIDE else words[np.uint32(places[x])]
        elif filter == Filter.BILINEAR:
            for x in range(width):
                at = places[x] - pitch - 1
                row[x] = fill if places[x] == _OUTSIDE else _bilinear(words, at, pitch, across[x], down[x])
        else:
            for x in range(width):
                at = places[x] - 2 * pitch - 2
                row[x] = fill if places[x] == _OUTSIDE else _bicubic(words, at, pitch, across[x], down[x])
        for channel in range(channels):
            start, shift = channel * apart + y * width, np.uint32(8 * channel)
            for x in range(width):
                levels[np.uint64(start + x)] = np.uint32(row[x] >> (shift & np.uint32(31)))


@inline()
def _locate(
    mapping: Matrix, y: int, height: int, width: int, ahead: float, places: Places, across: Floats, down: Floats
) -> None:
    """For each pixel of a row, the word that lies `ahead` of its place in the input, and the fractions beyond that."""
    a, b, c, d, e, f, g, h = mapping
    c, f, depth = c + b * (y + 0.5), f + e * (y + 0.5), 1 + h * (y + 0.5)
    pitch = np.int32(width + 2 * _BORDER)
    is_affine = g == 0 and h == 0
    for x in range(width):
        centre = float(np.int32(x)) + 0.5
        u, v = a * centre + c, d * centre + f
        if not is_affine:
            u, v = u / (g * centre + depth), v / (g * centre + depth)
        inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
        u, v = (u + ahead if inside else 0.0), (v + ahead if inside else 0.0)
        column, line = np.int32(u), np.int32(v)
        places[x] = np.int32((line + _BORDER) * pitch + column + _BORDER) if inside else np.int32(_OUTSIDE)
        across[x], down[x] = u - column, v - line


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
