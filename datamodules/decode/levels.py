"""From any of Pillow's modes to the 8-bit RGB that a viewer shows, or an error where that would lose data."""

from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from datamodules.errors import DataError
from datamodules.kernel.picture import Pixels

PixelRange = tuple[float, float]  # black and white

BY_LOADER = "read such files with a function of yours, given as loader="


def to_rgb(image: Image.Image, pixel_range: PixelRange | None = None) -> Pixels:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _check_nothing_is_dropped(image)
    if is_deep(image):
        image = _to_eight_bits(image, pixel_range)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def is_deep(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def declared_white(image: Image.Image) -> int | None:
    """Of a deep image. None if its type has room for any measurement."""
    if image.mode == "F":
        return 1
    bits = int(np.max(_tag(image, TiffImagePlugin.BITSPERSAMPLE, 16)))
    return (1 << bits) - 1 if bits <= 16 else None


def _tag(image: Image.Image, number: int, default: int) -> Any:
    return getattr(image, "tag_v2", {}).get(number, default)


def _to_eight_bits(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    values = np.asarray(image)
    black, white = pixel_range or (0, declared_white(image))
    if white is None or not (pixel_range or 0 <= values.min() <= values.max() <= white):
        raise DataError(
            f"its values, {values.min()} to {values.max()}, are measurements with no fixed black and white; "
            f"give those in pixel_range=, or {BY_LOADER}"
        )
    scaled = (values - np.float32(black)) * np.float32(255 / (white - black))
    levels = np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)
    if _tag(image, TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 1) == 0:  # zero is white
        levels = ~levels
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def _check_nothing_is_dropped(image: TiffImagePlugin.TiffImageFile) -> None:
    if (bands := _tag(image, TiffImagePlugin.SAMPLESPERPIXEL, 1)) > len(image.getbands()):
        raise DataError(f"it has {bands} bands, of which some would be lost; {BY_LOADER}")
    if image.is_animated:
        size = image.size
        image.seek(1)
        if image.size == size:  # a smaller page is a thumbnail
            raise DataError(f"it has {image.n_frames} pages, of which all but one would be lost; {BY_LOADER}")
        image.seek(0)
    # Many writers call any fourth band transparency.
    if image.mode == "RGBA" and 0 < np.asarray(image.getchannel("A")).max() < 255:
        raise DataError(f"its fourth band is nowhere opaque, so it seems to be data and not transparency; {BY_LOADER}")
