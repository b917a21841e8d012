"""Crops and constant padding as plain copies of rows, which is several times as fast as the kernel's way."""

import numpy as np

from datamodules.kernel.geometry import Padding, Windows
from datamodules.kernel.picture import Pixels
from datamodules.kernel.steps import Colour


def copied(pixels: Pixels, windows: Windows, fill: Colour | None) -> Pixels | None:
    """After one sample's windows; None if any flips, or pads otherwise."""
    (height, width), top, left = pixels.shape[:2], 0, 0
    for height, width, _, _, lower, right, down, across, padding in windows.tolist():
        if min(down, across) < 0 or padding != Padding.CONSTANT:
            return None
        top, left = top - lower, left - right
        pixels = pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
        top, left = max(top, 0), max(left, 0)
    if pixels.shape[:2] == (height, width):
        return pixels
    canvas = filled((height, width, pixels.shape[2]), (fill or (0, 0, 0))[: pixels.shape[2]])
    paste(canvas, pixels, top, left)
    return canvas


def filled(shape: tuple[int, int, int], colour: object) -> Pixels:
    canvas = np.empty(shape, np.uint8)
    canvas.reshape(shape[0], -1)[:] = np.tile(np.broadcast_to(np.asarray(colour, np.uint8), shape[2]), shape[1])
    return canvas


def paste(canvas: Pixels, pixels: Pixels, top: int, left: int) -> None:
    """As much of it as lies on the canvas."""
    place = canvas[max(top, 0) : max(top + pixels.shape[0], 0), max(left, 0) : max(left + pixels.shape[1], 0)]
    place[:] = pixels[max(-top, 0) :, max(-left, 0) :][: place.shape[0], : place.shape[1]]
