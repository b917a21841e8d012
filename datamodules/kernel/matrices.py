"""The matrix of each kind of warp. As in Pillow, it takes a place in the result to a place in the input.

With x and y at the centre of a pixel, that place is (a x + b y + c, d x + e y + f) / (g x + h y + 1).
"""

import math
from enum import IntEnum

from datamodules.kernel.edits import Arguments
from datamodules.system.jit import inner, jit

Matrix = tuple[float, float, float, float, float, float, float, float]

CENTRE = math.inf  # in place of a coordinate to turn about


class Warp(IntEnum):
    """Pairs of arguments are across, then down."""

    AFFINE = 0  # degrees clockwise, shifts as shares of the sides, scale, shears in degrees, the place to turn about
    SHEAR = 1  # slopes, from the top left corner
    SHIFT = 2  # distances, whether those are shares of the sides, whether they are cut to whole pixels
    PERSPECTIVE = 3  # distortion scale, then for each corner, clockwise, two shares of how far it may move
    FLIP = 4  # whether each axis is reversed


@jit(error_model="numpy")
def matrix(kind: int, arguments: Arguments, height: int, width: int) -> Matrix:
    across, down = arguments[0], arguments[1]
    if kind == Warp.AFFINE:
        return _affine(arguments, height, width)
    if kind == Warp.PERSPECTIVE:
        return _perspective(arguments, height, width)
    if kind == Warp.SHEAR:
        return 1.0, across, 0.0, down, 1.0, 0.0, 0.0, 0.0
    if kind == Warp.FLIP:
        return 1 - 2 * across, 0.0, across * width, 0.0, 1 - 2 * down, down * height, 0.0, 0.0
    if arguments[2]:
        across, down = across * width, down * height
    if arguments[3]:
        across, down = float(int(across)), float(int(down))
    return 1.0, 0.0, -across, 0.0, 1.0, -down, 0.0, 0.0


@inner(error_model="numpy")
def _affine(arguments: Arguments, height: int, width: int) -> Matrix:
    angle, scale = math.radians(arguments[0]), arguments[3]
    slope, tilt = math.tan(math.radians(arguments[4])), math.radians(arguments[5])
    e, d = math.cos(angle - tilt) / math.cos(tilt), -math.sin(angle - tilt) / math.cos(tilt)
    a, b = math.cos(angle) + d * slope, math.sin(angle) + e * slope
    a, b, d, e = a / scale, b / scale, d / scale, e / scale
    centre_x = width / 2 if arguments[6] == CENTRE else arguments[6]
    centre_y = height / 2 if arguments[7] == CENTRE else arguments[7]
    x, y = centre_x + round(arguments[1] * width), centre_y + round(arguments[2] * height)
    return a, b, centre_x - (a * x + b * y), d, e, centre_y - (d * x + e * y), 0.0, 0.0


@inner(error_model="numpy")
def _perspective(arguments: Arguments, height: int, width: int) -> Matrix:
    across, down = int(arguments[0] * (width // 2)) + 1, int(arguments[0] * (height // 2)) + 1
    right, bottom = width - 1.0, height - 1.0
    x0, y0 = float(int(arguments[1] * across)), float(int(arguments[2] * down))
    x1, y1 = right - int(arguments[3] * across), float(int(arguments[4] * down))
    x2, y2 = right - int(arguments[5] * across), bottom - int(arguments[6] * down)
    x3, y3 = float(int(arguments[7] * across)), bottom - int(arguments[8] * down)
    # From the unit square to those corners (Heckbert, 1989), and then the inverse of that, up to a factor.
    skew_x, skew_y = x0 - x1 + x2 - x3, y0 - y1 + y2 - y3
    determinant = (x1 - x2) * (y3 - y2) - (x3 - x2) * (y1 - y2)
    g = (skew_x * (y3 - y2) - skew_y * (x3 - x2)) / determinant
    h = (skew_y * (x1 - x2) - skew_x * (y1 - y2)) / determinant
    a, b, d, e = x1 - x0 + g * x1, x3 - x0 + h * x3, y1 - y0 + g * y1, y3 - y0 + h * y3
    factor = 1 / (a * e - b * d)
    to_x, to_y = right * factor, bottom * factor
    return (
        (e - y0 * h) * to_x,
        (x0 * h - b) * to_x,
        (b * y0 - x0 * e) * to_x,
        (y0 * g - d) * to_y,
        (a - x0 * g) * to_y,
        (x0 * d - a * y0) * to_y,
        (d * h - e * g) * factor,
        (b * g - a * h) * factor,
    )
