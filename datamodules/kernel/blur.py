"""Gaussian blurs, in place on C×H×W bytes: torchvision's, and Pillow's, which is three box blurs each way."""

import math

import numpy as np
import numpy.typing as npt

from datamodules.kernel.bits import Bytes
from datamodules.kernel.edits import Arguments
from datamodules.kernel.geometry import Padding, padded_index
from datamodules.kernel.simd import LANES, WEIGHT_BITS, convolve
from datamodules.system.jit import inline, inner

Weights = npt.NDArray[np.uint32]  # from the middle outwards

_WHOLE = 1 << WEIGHT_BITS
_REACH = 3.3  # deviations; all the weights beyond come to a quarter of a grey level
_BOXES = 3


@inner(error_model="numpy")
def gaussian_blur(image: Bytes, arguments: Arguments) -> None:
    sigma = arguments[0]
    across, down = _bell(sigma, int(arguments[1]) // 2), _bell(sigma, int(arguments[2]) // 2)
    _separable(image, across, down, 1, Padding.REFLECT.value)


@inner(error_model="numpy")
def box_blurs(image: Bytes, arguments: Arguments) -> None:
    """Each box has a third of the variance. It gets there with a lighter pixel at each end (Gwosdek et al., 2011)."""
    variance = np.float32(arguments[0]) * np.float32(arguments[0]) / np.float32(_BOXES)
    whole = np.float32(int((math.sqrt(12 * variance + 1) - 1) / 2))
    one, two, three, six = np.float32(1), np.float32(2), np.float32(3), np.float32(6)  # Pillow's precision decides ties
    ends = (two * whole + one) * (whole * (whole + one) - three * variance)
    radius = whole + ends / (six * (variance - (whole + one) * (whole + one)))
    weights = np.empty(int(radius) + 2, np.uint32)
    weights[:] = int(np.float32(_WHOLE) / (radius * two + one))
    weights[-1] = (_WHOLE - (2 * int(radius) + 1) * int(weights[0])) // 2
    _separable(image, weights, weights, _BOXES, Padding.EDGE.value)


@inner(error_model="numpy")
def _bell(sigma: float, most: int) -> Weights:
    weights, total = np.empty(min(most, int(_REACH * sigma + 0.5)) + 1, np.uint32), 1.0
    for tap in range(1, len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    for tap in range(len(weights)):
        weights[tap] = _WHOLE * math.exp(-0.5 * (tap / sigma) ** 2) / total
    return weights


@inner(error_model="numpy")
def _separable(image: Bytes, across: Weights, down: Weights, times: int, padding: int) -> None:
    """Each plane goes to and fro between two padded copies, which are filtered as if they were one long row."""
    channels, height, width = image.shape
    left, top = len(across) - 1, len(down) - 1
    pitch = width + 2 * left
    corner, count = top * pitch + left, height * pitch - 2 * left
    size = (height + 2 * top) * pitch + LANES
    source, target, levels = np.zeros(size, np.uint8), np.zeros(size, np.uint8), image.reshape(-1)
    for channel in range(channels):
        for y in range(height):
            _copy(levels, (channel * height + y) * width, source, corner + y * pitch, width)
        for turn in range(2 * times):
            if turn < times:
                _pad_columns(source, corner, pitch, height, width, left, padding)
            else:
                _pad_rows(source, corner, pitch, height, width, top, padding)
            step, weights = (1, across) if turn < times else (pitch, down)
            for at in range(corner, corner + count, LANES):
                convolve(source, target, at, step, weights)
            source, target = target, source
        for y in range(height):
            _copy(source, corner + y * pitch, levels, (channel * height + y) * width, width)


@inline()
def _pad_columns(plane: Bytes, corner: int, pitch: int, height: int, width: int, count: int, padding: int) -> None:
    for offset in range(1, count + 1):
        for outside in (-offset, width - 1 + offset):
            inside = padded_index(outside, width, padding)
            for row in range(corner, corner + height * pitch, pitch):
                plane[np.uint64(row + outside)] = plane[np.uint64(row + inside)]


@inline()
def _pad_rows(plane: Bytes, corner: int, pitch: int, height: int, width: int, count: int, padding: int) -> None:
    for offset in range(1, count + 1):
        for outside in (-offset, height - 1 + offset):
            _copy(
                plane, corner + padded_index(outside, height, padding) * pitch, plane, corner + outside * pitch, width
            )


@inline()
def _copy(source: Bytes, start: int, target: Bytes, at: int, count: int) -> None:
    for x in range(count):
        target[np.uint64(at + x)] = source[np.uint64(start + x)]
