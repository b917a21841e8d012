"""The weights of an antialiased resize along one axis, as Pillow defines them."""

import math
from enum import IntEnum

import numpy as np
import numpy.typing as npt

from datamodules.kernel.geometry import FILL, Axis, Indices
from datamodules.system.jit import inner

Weights = npt.NDArray[np.float32]


class Filter(IntEnum):
    """A filter's value is its radius in pixels."""

    NEAREST = 0
    BILINEAR = 1
    BICUBIC = 2
    LANCZOS = 3


@inner(error_model="numpy")
def taps(axis: Axis, radius: int, reduction: int) -> tuple[Indices, Weights]:
    """For each pick, the first stored pixel that it reads, and the weights of that pixel and the next ones.

    The stored image is `reduction` times smaller than the one that the axis describes. Padding has zero weights.
    """
    source, picks = axis.source, axis.picks
    if radius == Filter.NEAREST or (axis.resized == len(source) and reduction == 1 and not axis.pitch):
        return _nearest(axis)
    low, high = min(source[0], source[-1]), max(source[0], source[-1]) + 1
    lowest, highest = low // reduction, -(-high // reduction)
    scale = len(source) / axis.resized / reduction
    stretch = max(scale, 1.0)  # a zoom keeps the size, so it has none
    support = radius * stretch
    count = min(math.ceil(2 * support), highest - lowest)
    first = np.full(len(picks), lowest, np.int64)
    weights = np.zeros((len(picks), count), np.float32)
    for index in range(len(picks)):
        if picks[index] == FILL:
            continue
        place = axis.start + (picks[index] + 0.5) * (axis.pitch or 1.0)
        centre = low / reduction + (place if source[0] <= source[-1] else axis.resized - place) * scale
        first[index] = min(max(math.floor(centre - support + 0.5), lowest), highest - count)
        total = 0.0
        for tap in range(count):
            weights[index, tap] = _weight(radius, abs(first[index] + tap + 0.5 - centre) / stretch)
            total += weights[index, tap]
        for tap in range(count):
            weights[index, tap] /= total
    return first, weights


@inner(error_model="numpy")
def _nearest(axis: Axis) -> tuple[Indices, Weights]:
    source, picks = axis.source, axis.picks
    chosen = source
    if axis.resized != len(source):
        chosen = np.empty(axis.resized, np.int64)
        # Pillow adds the step up rather than multiplying, and its rounding decides ties.
        step = len(source) / axis.resized
        at = step / 2
        for index in range(axis.resized):
            chosen[index] = source[min(int(at), len(source) - 1)]
            at += step
    first = np.empty(len(picks), np.int64)
    weights = np.empty((len(picks), 1), np.float32)
    for index in range(len(picks)):
        pick = max(picks[index], 0)
        first[index] = chosen[
            min(max(int(axis.start + (pick + 0.5) * axis.pitch), 0), len(chosen) - 1) if axis.pitch else pick
        ]
        weights[index, 0] = picks[index] != FILL
    return first, weights


@inner(error_model="numpy")
def _weight(radius: int, distance: float) -> float:
    if distance >= radius:
        return 0.0
    if radius == Filter.BILINEAR:
        return 1.0 - distance
    if radius == Filter.BICUBIC:
        if distance < 1.0:
            return (1.5 * distance - 2.5) * distance * distance + 1.0
        return ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0
    angle = math.pi * distance
    return radius * math.sin(angle) * math.sin(angle / radius) / (angle * angle) if distance else 1.0
