"""The fused kernel: crop, resize, flip, pad and normalise in one pass, straight into the batch, without the GIL.

Each output row is made in three moves that stay in the CPU's cache: blend the source rows into one line of floats,
blend that line's pixels into three planes, then round, scale and store them.
"""

import numpy as np
import numpy.typing as npt

from datamodules.kernel.bits import Bytes
from datamodules.kernel.filters import Weights, taps
from datamodules.kernel.geometry import FILL, Axis, Indices, Windows, plan
from datamodules.kernel.picture import Box
from datamodules.kernel.simd import (
    CACHE_LINE,
    LANES,
    PIXELS,
    PLACES,
    copy_run,
    copy_run_backwards,
    finish_streaming,
    load,
    load_pixels,
    multiply_add,
    prefetch,
    repeat,
    store,
    store_planes,
    whole_levels,
)
from datamodules.kernel.store import MIX, PAD_WITH, Floats, image_shape, mix, store_run
from datamodules.system.jit import inline, inner, jit

# The columns of `layouts`, which has a row for each picture in `memory`.
OFFSET, STORED_HEIGHT, STORED_WIDTH, CHANNELS, HEIGHT, WIDTH, REDUCTION, TOP, LEFT = range(9)

_BAND_PIXELS = 1024
_AHEAD = 2048  # bytes. A CPU's own prefetching stops at the end of each page, so it misses most of a crop


@jit(nogil=True, error_model="numpy")
def render(
    windows: Windows,
    blends: bool,
    colours: Floats,
    memory: Bytes,
    layouts: Indices,
    slots: Indices,
    out: npt.NDArray[np.generic],
    interleaved: bool,
) -> None:
    """Render picture `i` with `windows[i]` into `out[slots[i]]`. Unless it `blends`, a resize takes the nearest."""
    shape = image_shape(out, interleaved)
    _, height, width = shape
    stride = -(-width // PIXELS) * PIXELS
    # Rows that are only copied are so quick that storing each by itself would take most of their time.
    band = max(1, _BAND_PIXELS // stride)
    planes = np.zeros(3 * band * stride, np.float32)
    padded = np.empty(width, np.int64)  # the columns that are padding
    singles = np.empty(width, np.int64)  # those that are copied one by one, outside the run
    flat = out.reshape(-1)
    mixed = colours[MIX, 0] != 0
    for index in range(len(layouts)):
        layout = layouts[index]
        _prefetch(memory, layouts[min(index + 1, len(layouts) - 1), OFFSET], _AHEAD)
        rows, columns, filter = plan(windows[index], layout[HEIGHT], layout[WIDTH])
        radius = filter if blends else 0
        if len(rows.picks) != height or len(columns.picks) != width or not 0 <= slots[index] < len(out):
            raise ValueError("the picture does not fit its place in the batch")
        channels = layout[CHANNELS]
        pitch = layout[STORED_WIDTH] * channels
        tops, row_weights = taps(rows, radius, layout[REDUCTION])
        lefts, column_weights = taps(columns, radius, layout[REDUCTION])
        _subtract(tops, layout[TOP])
        _subtract(lefts, layout[LEFT])
        (top, bottom), (left, right) = _reach(tops, row_weights), _reach(lefts, column_weights)
        if min(top, left) < 0 or right > layout[STORED_WIDTH] or bottom > layout[STORED_HEIGHT]:
            raise ValueError("the picture is smaller than its header says")
        if layout[OFFSET] < 0 or layout[OFFSET] + bottom * pitch > len(memory):
            raise ValueError("the picture lies outside its memory")

        span = (right - left) * channels
        # One pixel for each needs no blending, and most of a row is usually one run, forwards or backwards.
        copies = row_weights.shape[1] == 1 and column_weights.shape[1] == 1
        line = planes if copies else np.zeros(span + LANES, np.float32)
        run = _middle_run(lefts, channels) if copies else (0, 0, 1)
        starts, spread = (lefts, line) if copies else _spread(lefts, column_weights, left, channels, stride)
        pad_count = single_count = 0
        for x in range(width):
            padded[pad_count] = singles[single_count] = x
            pad_count += columns.picks[x] == FILL
            single_count += columns.picks[x] != FILL and not run[0] <= x < run[1]
        together = band if copies else 1
        size = together * stride  # of a plane
        for first in range(0, height, together):
            count = min(together, height - first)
            for y in range(first, first + count):
                at = (y - first) * width
                if rows.picks[y] == FILL:
                    for x in range(width):
                        _pad(planes, size, at + x, colours)
                    continue
                start = layout[OFFSET] + tops[y] * pitch
                if copies:
                    _copy_row(memory, start, lefts, run, singles[:single_count], channels, planes, size, at)
                    _prefetch(memory, start + left * channels + _AHEAD, span)
                else:
                    _blend_rows(memory, start + left * channels, pitch, row_weights, y, line, span)
                    _blend_columns(line, starts, spread, column_weights.shape[1], channels, planes, stride)
                for pad in range(pad_count):
                    _pad(planes, size, at + padded[pad], colours)
            if mixed and channels == 3:
                mix(planes, size, colours)
            apart = size if channels == 3 and not mixed else 0
            store_run(planes, apart, count * width, colours, flat, shape, interleaved, slots[index], first * width)
    finish_streaming()


@jit()  # too brief to be worth passing the GIL around
def extent(windows: Windows, height: int, width: int, reduction: int) -> Box:
    """The stored pixels that it takes to make one result."""
    rows, columns, radius = plan(windows, height, width)
    top, bottom = _reach(*taps(_ends(rows), radius, reduction))
    left, right = _reach(*taps(_ends(columns), radius, reduction))
    return top, left, bottom, right


@inner()
def _ends(axis: Axis) -> Axis:
    """With only the picks that reach furthest: the first, the last, and padding if there is any."""
    ends = np.empty(3, np.int64)
    ends[0] = ends[1] = ends[2] = axis.picks[0]
    for pick in axis.picks:
        ends[0], ends[1] = min(ends[0], pick), max(ends[1], pick)
        if ends[2] == FILL or FILL != pick < ends[2]:
            ends[2] = pick
    return Axis(axis.source, axis.resized, ends, axis.start, axis.pitch)


@inline()
def _subtract(values: Indices, amount: int) -> None:
    """`-=` on an array is slow to compile."""
    for index in range(len(values)):
        values[index] -= amount


@inline()
def _reach(first: Indices, weights: Weights) -> tuple[int, int]:
    low = high = first[0]
    for value in first:
        low, high = min(low, value), max(high, value)
    return low, high + weights.shape[1]


@inner()
def _spread(lefts: Indices, weights: Weights, left: int, channels: int, stride: int) -> tuple[Indices, Floats]:
    """Each output pixel's start in the line, and its weights laid out as `_blend_columns` loads them."""
    count = weights.shape[1]
    starts = np.zeros(stride, np.int64)
    spread = np.zeros(stride * count * 4, np.float32)
    for x in range(len(lefts)):
        starts[x] = (lefts[x] - left) * channels
        for tap in range(count):
            for lane in range(4):
                spread[np.uint64((x // PIXELS * count + tap) * LANES + PLACES[x % PIXELS] * 4 + lane)] = weights[x, tap]
    return starts, spread


@inline()
def _blend_rows(memory: Bytes, start: int, pitch: int, weights: Weights, y: int, line: Floats, span: int) -> None:
    count = weights.shape[1]
    # A vector may reach past the end of the span, but not past the end of the memory.
    safe = len(memory) - start - (count - 1) * pitch - LANES + 1
    end = max(0, min(span, safe))
    # The commonest counts are written out, so that their loops are unrolled.
    if count == 2:
        _blend_vectors(memory, start, pitch, weights, y, line, end, 2)
    elif count == 3:
        _blend_vectors(memory, start, pitch, weights, y, line, end, 3)
    elif count == 4:
        _blend_vectors(memory, start, pitch, weights, y, line, end, 4)
    else:
        _blend_vectors(memory, start, pitch, weights, y, line, end, count)
    done = -(-end // LANES) * LANES
    if done < span:
        _blend_tail(memory, start, pitch, weights, y, line, done, span)


@inline()
def _blend_vectors(
    memory: Bytes, start: int, pitch: int, weights: Weights, y: int, line: Floats, end: int, count: int
) -> None:
    for x in range(0, end, LANES):
        total = repeat(np.float32(0))
        for tap in range(count):
            total = multiply_add(load(memory, start + tap * pitch + x), repeat(weights[y, tap]), total)
            prefetch(memory, start + (count + tap) * pitch + x)
        store(line, x, total)


@inner()
def _blend_tail(
    memory: Bytes, start: int, pitch: int, weights: Weights, y: int, line: Floats, x: int, span: int
) -> None:
    """The same arithmetic, so that pixels do not depend on where the picture lies."""
    total = repeat(np.float32(0))
    for tap in range(weights.shape[1]):
        for at in range(x, span):
            line[np.uint64(at)] = memory[np.uint64(start + tap * pitch + at)]
        total = multiply_add(load(line, x), repeat(weights[y, tap]), total)
    store(line, x, total)


@inline()
def _blend_columns(
    line: Floats, starts: Indices, spread: Floats, count: int, channels: int, planes: Floats, stride: int
) -> None:
    if count == 2:
        _blend_pixels(line, starts, spread, 2, channels, planes, stride)
    elif count == 3:
        _blend_pixels(line, starts, spread, 3, channels, planes, stride)
    elif count == 4:
        _blend_pixels(line, starts, spread, 4, channels, planes, stride)
    else:
        _blend_pixels(line, starts, spread, count, channels, planes, stride)


@inline()
def _blend_pixels(
    line: Floats, starts: Indices, spread: Floats, count: int, channels: int, planes: Floats, stride: int
) -> None:
    at = 0
    for x in range(0, stride, PIXELS):
        total = repeat(np.float32(0))
        for tap in range(count):
            total = multiply_add(load_pixels(line, starts, x, tap * channels), load(spread, at), total)
            at += LANES
        store_planes(planes, x, stride, whole_levels(total))


@inline()
def _prefetch(memory: Bytes, start: int, length: int) -> None:
    for at in range(start, start + length, CACHE_LINE):
        prefetch(memory, at)


@inline()
def _pad(planes: Floats, stride: int, x: int, colours: Floats) -> None:
    for channel in range(3):
        planes[np.uint64(channel * stride + x)] = colours[PAD_WITH, channel]


# Unsigned indices spare Numba the test for negative ones, which would stop these loops from vectorising.


@inline()
def _middle_run(lefts: Indices, channels: int) -> tuple[int, int, int]:
    """The start, end and direction of the run of neighbouring pixels that passes through the middle, if any."""
    middle, start, end = len(lefts) // 2, 0, len(lefts)
    direction = -1 if middle and lefts[middle] < lefts[middle - 1] else 1
    for x in range(1, len(lefts)):
        is_break = lefts[x] != lefts[x - 1] + direction
        start = x if is_break and x <= middle else start
        end = min(end, x) if is_break and x > middle else end
    is_of_use = end - start >= PIXELS and (channels == 3 or direction > 0)
    return (start, end, direction) if is_of_use else (0, 0, 1)


@inline()
def _copy_row(
    memory: Bytes,
    start: int,
    lefts: Indices,
    run: tuple[int, int, int],
    singles: Indices,
    channels: int,
    planes: Floats,
    size: int,
    at: int,
) -> None:
    """To `at` in each of the planes, which have this `size`."""
    first, end, direction = run
    if channels == 1:
        source = start + lefts[first] - first
        for x in range(first, end):
            planes[np.uint64(at + x)] = memory[np.uint64(source + x)]
    elif direction > 0:
        source = start + 3 * (lefts[first] - first)
        for block in range(first, end, PIXELS):
            x = min(block, end - PIXELS)
            copy_run(planes, at + x, size, memory, source + 3 * x)
    else:
        source = start + 3 * (lefts[first] + first - PIXELS + 1)
        for block in range(first, end, PIXELS):
            x = min(block, end - PIXELS)
            copy_run_backwards(planes, at + x, size, memory, source - 3 * x)
    for x in singles:
        for channel in range(channels):
            planes[np.uint64(channel * size + at + x)] = memory[np.uint64(start + lefts[x] * channels + channel)]
