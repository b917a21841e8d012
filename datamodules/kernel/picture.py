"""Decoded pixels on their way to the kernel."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

from datamodules.errors import DataError
from datamodules.system.jit import jit

Pixels = npt.NDArray[np.uint8]  # H×W×C, contiguous, with one channel or three
Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # top, left, bottom, right

LAYOUT_WIDTH = 11
PLACE_VALUES = (1, 256, 65536)  # of the three bytes in which a mask's class id travels


class Picture(NamedTuple):
    """An image of `size`, stored `reduction` times smaller. `pixels` may be only the part that a crop needs."""

    pixels: Pixels
    size: Size
    reduction: int
    original: Size  # before any step: pairs are aligned by this
    corner: tuple[int, int] = (0, 0)  # the top and left of `pixels` in the whole, at their scale

    @classmethod
    def of(cls, pixels: Pixels, original: Size | None = None) -> "Picture":
        size = pixels.shape[0], pixels.shape[1]
        return cls(np.ascontiguousarray(pixels).reshape(*size, -1), size, 1, original or size)

    @property
    def is_whole(self) -> bool:
        return self.pixels.shape[:2] == self.size

    def layout(self, offset: int = 0) -> tuple[int, ...]:
        """This picture's row in the kernel's `layouts`, followed by its original size."""
        return offset, *self.pixels.shape, *self.size, self.reduction, *self.corner, *self.original


def stacked_layouts(pixels: npt.NDArray[np.uint8], rows: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """The kernel's `layouts` for some rows of N×H×W×C pixels."""
    return _at_offsets(Picture.of(pixels[0]).layout(), rows * pixels[0].size)


@jit()  # NumPy would let go of the GIL, which costs a batch of small images more than the work does
def _at_offsets(layout: tuple[int, ...], offsets: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    layouts = np.empty((len(offsets), LAYOUT_WIDTH), np.int64)
    for index in range(len(offsets)):
        layouts[index, 0] = offsets[index]
        for column in range(1, LAYOUT_WIDTH):
            layouts[index, column] = layout[column]
    return layouts


def as_image(pixels: Pixels) -> Image.Image:
    # Pillow would share one-channel memory, which may be the cache's, with code that draws on the image.
    return Image.fromarray(pixels[..., 0].copy() if pixels.shape[2] == 1 else pixels)


def check_alignable(size: Size, wanted: Size, partner: str) -> None:
    """An image of another size than its partner will do if it has the same shape, to within a pixel."""
    if abs(size[0] * wanted[1] - size[1] * wanted[0]) > max(*size, *wanted):
        raise DataError(
            f"it is {size[1]}×{size[0]}, which cannot be aligned with the {wanted[1]}×{wanted[0]} of {partner}"
        )
