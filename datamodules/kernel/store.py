"""The last move of every pass: grey levels in planes are scaled, and stored in the batch's type and layout.

Unsigned indices spare Numba the test for negative ones, which would stop these loops from vectorising.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from datamodules.kernel.simd import CACHE_LINE, FLOATS_IN_A_LINE, stream_line
from datamodules.system.jit import inline

Floats = npt.NDArray[np.float32]
Array = npt.NDArray[Any]

# The rows of `colours`, which has a column for each channel. A MIX of zeros keeps the channels apart.
PAD_WITH, MIX, SCALE, SHIFT = range(4)

WORTH_STREAMING = 2 << 20  # floats; a smaller batch may stay in the CPU's cache until its memory is used again


@inline()
def image_shape(out: Array, interleaved: bool) -> tuple[int, int, int]:
    """The channels, height and width of a batch that is N×H×W×C if interleaved, else N×C×H×W."""
    return (out.shape[3], out.shape[1], out.shape[2]) if interleaved else (out.shape[1], out.shape[2], out.shape[3])


@inline()
def mix(planes: Floats, stride: int, colours: Floats) -> None:
    """Leave the weighted sum of three planes in the first."""
    red, green, blue = colours[MIX, 0], colours[MIX, 1], colours[MIX, 2]
    for x in range(stride):
        others = green * planes[np.uint64(stride + x)] + blue * planes[np.uint64(2 * stride + x)]
        value = np.rint(red * planes[x] + others)
        planes[x] = value - np.float32(1 << 24) * (value >= 1 << 23)  # a mask's three bytes have a sign


@inline()
def store_run(
    planes: Array,
    apart: int,
    count: int,
    colours: Floats,
    out: Array,
    shape: tuple[int, int, int],
    interleaved: bool,
    slot: int,
    first: int,
) -> None:
    """Store `count` pixels, from planes that lie `apart`, in one image of the flat batch from its pixel `first` on.

    The caller ends with `finish_streaming`.
    """
    depth, area = shape[0], shape[1] * shape[2]
    if interleaved and depth == 3:
        at = (slot * area + first) * 3
        scales = colours[SCALE, 0], colours[SCALE, 1], colours[SCALE, 2]
        shifts = colours[SHIFT, 0], colours[SHIFT, 1], colours[SHIFT, 2]
        for x in range(count):
            out[np.uint64(at + 3 * x)] = planes[x] * scales[0] + shifts[0]
            out[np.uint64(at + 3 * x + 1)] = planes[np.uint64(apart + x)] * scales[1] + shifts[1]
            out[np.uint64(at + 3 * x + 2)] = planes[np.uint64(2 * apart + x)] * scales[2] + shifts[2]
        return
    streams = out.itemsize == 4 and out.size >= WORTH_STREAMING
    for channel in range(depth):
        at, start = (slot * depth + channel) * area + first, channel * apart
        scale, shift = colours[SCALE, channel], colours[SHIFT, channel]
        is_aligned = (out.ctypes.data + 4 * at) % CACHE_LINE == 0
        streamed = count - count % FLOATS_IN_A_LINE if streams and is_aligned else 0
        for x in range(0, streamed, FLOATS_IN_A_LINE):
            stream_line(out, at + x, planes, start + x, scale, shift)
        for x in range(streamed, count):
            out[np.uint64(at + x)] = planes[np.uint64(start + x)] * scale + shift
