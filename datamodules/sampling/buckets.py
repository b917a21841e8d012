"""Aspect-ratio buckets: every batch has one of a few shapes, the nearest to its images' own."""

import math
from collections.abc import Sequence

import numpy as np

from datamodules.table.columns import Rows

Size = tuple[int, int]

_WIDEST = 2.0


def default_buckets(size: Size) -> list[Size]:
    """Shapes of up to the same area, from 2:1 to 1:2, whose sides are multiples of 64 (or less, for small sizes)."""
    area = size[0] * size[1]
    unit = next((unit for unit in (64, 32, 16, 8) if 7 * unit <= math.isqrt(area)), 4)
    shapes = {(side, area // side // unit * unit) for side in range(unit, math.isqrt(area) + 1, unit)}
    shapes = {(short, long) for short, long in shapes if long <= _WIDEST * short} or {size}
    return sorted(shapes | {(long, short) for short, long in shapes})


def nearest_buckets(sizes: Rows, buckets: Sequence[Size]) -> Rows:
    """The bucket of each height and width."""
    ratios = np.log([width / height for height, width in buckets])
    order = ratios.argsort()
    borders = (ratios[order][:-1] + ratios[order][1:]) / 2
    nearest: Rows = order[np.searchsorted(borders, np.log(sizes[:, 1] / sizes[:, 0]))]
    return nearest


def without_small_buckets(bucket_of: Rows, buckets: Sequence[Size], least: int) -> Rows:
    """The samples of a bucket with fewer than `least` join the nearest that is in use, the smallest bucket first."""
    ratios = np.log([width / height for height, width in buckets])
    counts = np.bincount(bucket_of, minlength=len(buckets))
    moved_to = np.arange(len(buckets))
    while len(used := np.flatnonzero(counts)) > 1 and counts[used].min() < least:
        small = used[counts[used].argmin()]
        others = used[used != small]
        nearest = others[np.abs(ratios[others] - ratios[small]).argmin()]
        counts[nearest], counts[small] = counts[nearest] + counts[small], 0
        moved_to[moved_to == small] = nearest
    return moved_to[bucket_of]
