"""Edits of colour, in place on C×H×W bytes. The arithmetic is Pillow's, but for hue, which is torchvision's on tensors.

Each takes the image and its `Kernel`'s arguments. The loops are over flat planes in float32, so that LLVM vectorises.
"""

import numpy as np

from datamodules.kernel.bits import Bytes
from datamodules.kernel.edits import Arguments
from datamodules.system.jit import inline, inner


@inline()
def _level(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(min(max(value, np.float32(0)), np.float32(255))))


@inline()
def _blend(base: np.float32, value: np.uint8, factor: np.float32) -> np.uint8:
    return _level(base + factor * (np.float32(value) - base))


@inline()
def _luma(red: np.uint8, green: np.uint8, blue: np.uint8) -> np.int32:
    return np.int32(np.int32(red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)


@inner()
def _planes(image: Bytes) -> Bytes:
    return image.reshape(len(image), -1)


@inner()
def brightness(image: Bytes, arguments: Arguments) -> None:
    levels, factor = image.reshape(-1), np.float32(arguments[0])
    for at in range(len(levels)):
        levels[at] = _level(factor * np.float32(levels[at]))


@inner()
def contrast(image: Bytes, arguments: Arguments) -> None:
    planes, total = _planes(image), 0
    red, green, blue = planes[0], planes[len(planes) // 2], planes[-1]
    for at in range(len(red)):
        total += int(_luma(red[at], green[at], blue[at]))
    mean = np.float32(int(total / len(red) + 0.5))
    levels, factor = image.reshape(-1), np.float32(arguments[0])
    for at in range(len(levels)):
        levels[at] = _blend(mean, levels[at], factor)


@inner()
def saturation(image: Bytes, arguments: Arguments) -> None:
    if len(image) == 1:
        return
    planes, factor = _planes(image), np.float32(arguments[0])
    red, green, blue = planes[0], planes[1], planes[2]
    for at in range(len(red)):
        r, g, b = red[at], green[at], blue[at]
        grey = np.float32(_luma(r, g, b))
        red[at], green[at], blue[at] = _blend(grey, r, factor), _blend(grey, g, factor), _blend(grey, b, factor)


@inner(fastmath={"nnan", "nsz", "contract"})
def hue(image: Bytes, arguments: Arguments) -> None:
    """The hue is kept times the chroma, so a full turn is six chromas and nothing is divided."""
    if len(image) == 1:
        return
    planes, sixths = _planes(image), np.float32(6 * arguments[0])
    red, green, blue = planes[0], planes[1], planes[2]
    two, four, six = np.float32(2), np.float32(4), np.float32(6)
    for at in range(len(red)):
        r, g, b = np.float32(red[at]), np.float32(green[at]), np.float32(blue[at])
        most = max(r, g, b)
        chroma = most - min(r, g, b)
        angle = g - b if most == r else two * chroma + b - r if most == g else four * chroma + r - g
        angle += sixths * chroma
        red[at] = _channel(angle, most, chroma, six * chroma)
        green[at] = _channel(angle - two * chroma, most, chroma, six * chroma)
        blue[at] = _channel(angle - four * chroma, most, chroma, six * chroma)


@inline(fastmath={"nnan", "nsz", "contract"})
def _channel(angle: np.float32, most: np.float32, chroma: np.float32, turn: np.float32) -> np.uint8:
    """A channel is at its most within a sixth of a turn from its own hue, and at its least beyond a third."""
    distance = min(abs(angle), abs(turn - abs(angle)))
    return np.uint8(np.int32(most + np.float32(0.5) - min(max(distance - chroma, np.float32(0)), chroma)))


@inner()
def sharpness(image: Bytes, arguments: Arguments) -> None:
    channels, height, width = image.shape
    if min(height, width) < 3:
        return
    factor, planes = np.float32(arguments[0]), _planes(image)
    columns, before = np.empty((height - 2) * width, np.uint16), np.empty(height * width, np.uint8)
    for channel in range(channels):
        plane = planes[channel]
        for at in range(len(plane)):
            before[at] = plane[at]
        for at in range(len(columns)):
            columns[at] = before[at] + before[np.uint64(at + width)] + before[np.uint64(at + 2 * width)]
        middle = plane[width + 1 :]
        for at in range(len(columns) - 2):
            total = np.int32(columns[at] + columns[at + 1] + columns[at + 2] + 4 * middle[at])
            smooth = np.float32(np.int32(np.float32(total) * np.float32(1 / 13) + np.float32(0.5)))
            middle[at] = _blend(smooth, middle[at], factor)
        for start in range(width, len(plane), width):  # the border stays as it was
            plane[start - 1], plane[start] = before[start - 1], before[start]


@inner()
def solarize(image: Bytes, arguments: Arguments) -> None:
    if arguments[0] > 255:
        return
    levels, threshold = image.reshape(-1), np.uint8(max(np.ceil(arguments[0]), 0))
    for at in range(len(levels)):
        levels[at] = ~levels[at] if levels[at] >= threshold else levels[at]


@inner()
def solarize_add(image: Bytes, arguments: Arguments) -> None:
    levels, addend = image.reshape(-1), np.uint8(arguments[0])
    for at in range(len(levels)):
        levels[at] = np.uint8(levels[at] + addend) if levels[at] < 128 else levels[at]


@inner()
def posterize(image: Bytes, arguments: Arguments) -> None:
    levels, kept = image.reshape(-1), np.uint8(0xFF00 >> min(max(int(arguments[0]), 0), 8))
    for at in range(len(levels)):
        levels[at] &= kept


@inner()
def autocontrast(image: Bytes, arguments: Arguments) -> None:
    planes = _planes(image)
    for channel in range(len(planes)):
        plane, least, most = planes[channel], np.uint8(255), np.uint8(0)
        for at in range(len(plane)):
            least, most = min(least, plane[at]), max(most, plane[at])
        if 0 < most - least < 255:
            scale = 255 / (most - least)
            offset = 1e-6 - scale * least  # or a whole level could come out just below itself
            for at in range(len(plane)):
                plane[at] = np.uint8(np.int32(np.int32(plane[at]) * scale + offset))


@inner()
def equalize(image: Bytes, arguments: Arguments) -> None:
    planes, table = _planes(image), np.empty(256, np.uint8)
    red, green, blue = planes[0], planes[len(planes) // 2], planes[-1]
    # Neighbours are often equal, and a count must wait for the last to the same bin. Three at once hide that.
    counts = np.zeros((3, 256), np.int64)
    for at in range(len(red)):
        counts[0, red[at]] += 1
        counts[1, green[at]] += 1
        counts[2, blue[at]] += 1
    for channel in range(len(planes)):
        plane, brightest = planes[channel], 255
        while not counts[channel, brightest]:
            brightest -= 1
        step = (len(plane) - counts[channel, brightest]) // 255
        if not step:
            continue
        below = step // 2
        for level in range(256):
            table[level] = min(below // step, 255)
            below += counts[channel, level]
        for at in range(len(plane)):
            plane[at] = table[plane[at]]


@inner()
def permute(image: Bytes, arguments: Arguments) -> None:
    if len(image) == 1:
        return
    planes = _planes(image)
    red, green, blue = planes[0], planes[1], planes[2]
    before = planes.copy()
    first, second, third = before[int(arguments[0])], before[int(arguments[1])], before[int(arguments[2])]
    for at in range(len(red)):
        red[at], green[at], blue[at] = first[at], second[at], third[at]
