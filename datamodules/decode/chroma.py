"""From a JPEG's planes to RGB, with libjpeg's arithmetic: its triangle filter for halved colour, and its constants."""

from typing import Any

import numpy as np
from numba import types

from datamodules.kernel.bits import Bytes
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import Pixels
from datamodules.kernel.simd import LANES, Integers, address, intrinsic, load_vector, saturated_bytes, shuffle
from datamodules.system.jit import inline, inner

# The columns of `planes`, which has a row for each component. So many ROWS of its pixels, from TOP and LEFT on, lie in
# `memory` at START, PITCH apart. The whole would be HEIGHT by WIDTH, each standing for DOWN by ACROSS of the image's.
START, PITCH, ROWS, TOP, LEFT, HEIGHT, WIDTH, DOWN, ACROSS = range(9)
PLANE_COLUMNS = 9
SPARE_COLUMNS = 2  # after each row, and before the first. After the last, `memory` needs LANES more.


@inner()
def to_rgb(memory: Bytes, planes: Indices, box: tuple[int, ...], blends: bool) -> Pixels:
    """The pixels within `box`, whose left is even. Unless it `blends`, halved colour is only repeated."""
    top, left, bottom, right = box
    pitch = 3 * (right - left)
    pixels = np.empty((bottom - top) * pitch + 3 * LANES, np.uint8)
    last = len(planes) - 1
    is_halved, is_halved_down = planes[last, ACROSS] == 2, planes[last, DOWN] == 2
    for component in range(1, len(planes) if is_halved else 0):
        _repeat_edges(memory, planes, component)
    biases = (8, 7) if is_halved_down else (4, 8)  # which alternate, so that ties favour no side
    for y in range(top, bottom):
        near = y // 2 if is_halved_down else y
        far = min(max(near - 1 + 2 * (y & 1), 0), planes[last, HEIGHT] - 1) if is_halved_down and blends else near
        luma, blue, red = _row(planes, 0, y), _row(planes, last // 2, near), _row(planes, last, near)
        to_far, at = (far - near) * planes[last, PITCH], (y - top) * pitch
        for x in range(left, right, LANES):
            if is_halved:
                _from_halved(memory, luma + x, blue + x // 2, red + x // 2, pixels, at, to_far, int(blends), *biases)
            elif last:
                _from_whole(memory, luma + x, blue + x, red + x, pixels, at)
            else:
                _from_grey(memory, luma + x, pixels, at)
            at += 3 * LANES
    return pixels[: (bottom - top) * pitch].reshape(bottom - top, right - left, 3)


@inline()
def _row(planes: Indices, component: int, y: int) -> int:
    """Where column 0 of this row of the whole plane would lie."""
    start = planes[component, START] - planes[component, LEFT]
    return int(start + (y - planes[component, TOP]) * planes[component, PITCH])


@inline()
def _repeat_edges(memory: Bytes, planes: Indices, component: int) -> None:
    """For the filter to read. Where the plane is cut off before the image's edge, nothing reads that far."""
    pitch = planes[component, PITCH]
    width = min(planes[component, WIDTH] - planes[component, LEFT], pitch - SPARE_COLUMNS)
    for row in range(planes[component, ROWS]):
        start = planes[component, START] + row * pitch
        memory[start - 1], memory[start + width] = memory[start], memory[start + width - 1]


def _levels(context: Any, builder: Any, array: Any, value: Any, at: Any, count: int) -> Integers:
    return Integers(builder, load_vector(context, builder, array, value, at, count)).widened(16)


def _store(context: Any, builder: Any, array: Any, value: Any, at: Any, red: Any, green: Any, blue: Any) -> None:
    first, second = shuffle(builder, red, green, range(2 * LANES)), shuffle(builder, blue, blue, range(2 * LANES))
    pixels = shuffle(builder, first, second, [channel * LANES + x for x in range(LANES) for channel in range(3)])
    builder.store(pixels, address(context, builder, array, value, at, 3 * LANES)[0], align=1)


def _channels(luma: Integers, blue: Integers, red: Integers) -> list[Any]:
    """The constants have 16 bits of fraction."""
    cb, cr = ((each + -128).widened(32, signed=True) for each in (blue, red))
    shifts = cr * 91881, cb * -22554 - cr * 46802, cb * 116130
    return [saturated_bytes(luma.builder, (luma + ((each + 32768) >> 16).narrowed(16)).value) for each in shifts]


@intrinsic
def _from_grey(_: Any, memory: Any, luma: Any, pixels: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        levels = load_vector(context, builder, memory, args[0], args[1], LANES)
        _store(context, builder, pixels, args[2], args[3], levels, levels, levels)

    return types.void(memory, types.intp, pixels, types.intp), emit


@intrinsic
def _from_whole(_: Any, memory: Any, luma: Any, blue: Any, red: Any, pixels: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        components = [_levels(context, builder, memory, args[0], start, LANES) for start in args[1:4]]
        _store(context, builder, pixels, args[4], args[5], *_channels(*components))

    return types.void(memory, *[types.intp] * 3, pixels, types.intp), emit


@intrinsic
def _from_halved(
    _: Any,
    memory: Any,
    luma: Any,
    blue: Any,
    red: Any,
    pixels: Any,
    at: Any,
    down: Any,
    across: Any,
    even: Any,
    odd: Any,
) -> Any:
    """Each way, colour is 3/4 of the nearest and 1/4 of the next, which lies so far `down` or `across`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def column(start: Any) -> Integers:
            near, far = (
                _levels(context, builder, memory, args[0], each, LANES // 2)
                for each in (start, builder.add(start, args[6]))
            )
            return near * 3 + far

        def enlarged(start: Any) -> Integers:
            neighbours = builder.sub(start, args[7]), builder.add(start, args[7])
            evens, odds = (
                (column(start) * 3 + column(each) + bias) >> 4 for each, bias in zip(neighbours, args[8:], strict=True)
            )
            return Integers(
                builder, shuffle(builder, evens.value, odds.value, [x // 2 + x % 2 * LANES // 2 for x in range(LANES)])
            )

        channels = _channels(_levels(context, builder, memory, args[0], args[1], LANES), *map(enlarged, args[2:4]))
        _store(context, builder, pixels, args[4], args[5], *channels)

    return types.void(memory, *[types.intp] * 3, pixels, *[types.intp] * 3, types.int16, types.int16), emit
