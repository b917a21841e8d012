"""The EXIF orientation: reading it, and turning pixels upright."""

import struct

import numpy as np

from datamodules.kernel.picture import Box, Pixels, Size

_ORIENTATION_TAG = 0x0112
# Stored pixels come upright by these moves, in this order.
_TRANSPOSED, _ROWS_FLIPPED, _COLUMNS_FLIPPED = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)


def exif_orientation(exif: bytes) -> int:
    """The orientation, 1 to 8; 1 if it is absent or broken. Pillow's parser would hold the GIL 20 times as long."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def upright_size(height: int, width: int, orientation: int) -> Size:
    return (width, height) if orientation in _TRANSPOSED else (height, width)


def keeps_shape(size: Size, orientation: int) -> bool:
    """Whether the image is turned or mirrored in a way that its size does not show."""
    return orientation != 1 and upright_size(*size, orientation) == size


def stored_box(box: Box, size: Size, orientation: int) -> Box:
    """Where a box of the upright image, which has `size`, lies in the stored one."""
    return _transposed(_flipped(box, size, orientation), orientation)


def upright_box(box: Box, size: Size, orientation: int) -> Box:
    return _flipped(_transposed(box, orientation), size, orientation)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation == 1:
        return pixels
    # Moving whole pixels is several times faster than moving their channels one by one.
    turned = np.ascontiguousarray(pixels).view(f"V{pixels.shape[2]}")
    if orientation in _TRANSPOSED:
        turned = turned.swapaxes(0, 1)
    if orientation in _ROWS_FLIPPED:
        turned = turned[::-1]
    if orientation in _COLUMNS_FLIPPED:
        turned = turned[:, ::-1]
    return turned.copy().view(np.uint8)


def _transposed(box: Box, orientation: int) -> Box:
    top, left, bottom, right = box
    return (left, top, right, bottom) if orientation in _TRANSPOSED else box


def _flipped(box: Box, size: Size, orientation: int) -> Box:
    top, left, bottom, right = box
    if orientation in _ROWS_FLIPPED:
        top, bottom = size[0] - bottom, size[0] - top
    if orientation in _COLUMNS_FLIPPED:
        left, right = size[1] - right, size[1] - left
    return top, left, bottom, right
