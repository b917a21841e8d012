"""Bytes to the RGB pixels that an image viewer shows. The format is told by content."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, UnidentifiedImageError

from datamodules.decode import png
from datamodules.decode.jpeg import Jpeg
from datamodules.decode.orientation import exif_orientation, stored_box, upright, upright_box, upright_size
from datamodules.errors import DataError
from datamodules.kernel.picture import Box, Picture, Pixels, Size, as_image

MAX_JPEG_PIXELS = 300_000_000  # other formats have Pillow's limit, 179 million unless the user raised it

_WORTH_CROPPING = 4 << 10  # bytes; a smaller file is decoded whole in less time than finding its crop takes

# Given an image's size, how much smaller it may be decoded; given that too, which part of it is needed.
Reduction = Callable[[Size], int]
Needed = Callable[[Size, int], Box]

Image.preinit()  # the common formats, which are then tried first
Image.init()  # now, so that no loader thread is importing a plugin at a fork


def decode(data: bytes, reduction: Reduction | None = None, needed: Needed | None = None) -> Picture:
    jpeg = Jpeg.parse(data)
    if jpeg and jpeg.height * jpeg.width > MAX_JPEG_PIXELS:
        raise DataError(f"{jpeg.width}×{jpeg.height} is past the limit of {MAX_JPEG_PIXELS:,} pixels")
    if jpeg and jpeg.whole:
        try:
            return _decode_jpeg(jpeg, reduction, needed)
        except ValueError:
            pass  # Pillow reads rare kinds of subsampling, and words the error for the rest.
    if (pixels := png.decode_png(data, (png.RGB, png.RGBA, png.GREY))) is not None:
        return Picture.of(pixels if pixels.shape[2] == 3 else to_rgb(as_image(pixels)))
    image = open_image(data)
    return Picture.of(upright(to_rgb(image), orientation_of(image)))


def _decode_jpeg(jpeg: Jpeg, reduction: Reduction | None, needed: Needed | None) -> Picture:
    turn = jpeg.orientation
    size = upright_size(jpeg.height, jpeg.width, turn)
    factor = reduction(size) if reduction else 1
    # A partial last block would end up first in a turned image, and shift it.
    while turn != 1 and (jpeg.height % factor or jpeg.width % factor):
        factor //= 2
    box = needed(size, factor) if needed and len(jpeg.data) > _WORTH_CROPPING else None
    reduced = size[0] // factor, size[1] // factor
    pixels, top, left = jpeg.decode(factor, box and stored_box(box, reduced, turn))
    part = upright_box((top, left, top + pixels.shape[0], left + pixels.shape[1]), reduced, turn)
    return Picture(upright(pixels, turn), size, factor, size, part[:2])


def image_size(data: bytes) -> Size:
    """The upright size, from the header alone."""
    if jpeg := Jpeg.parse(data):
        return upright_size(jpeg.height, jpeg.width, jpeg.orientation)
    image = open_image(data)
    return upright_size(image.height, image.width, orientation_of(image))


def open_image(data: bytes) -> Image.Image:
    formats = [name for name in Image.ID if name != "EPS"]  # decoding EPS would run the file in Ghostscript
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp":
            raise DataError("HEIC needs pillow-heif, with register_heif_opener() called first") from None
        raise DataError("not an image in a format that Pillow reads" if data else "the file is empty") from None


def orientation_of(image: Image.Image) -> int:
    """Call this after loading where possible: a PNG may keep its EXIF last. Pillow turns a TIFF by itself."""
    return exif_orientation(image.info.get("exif") or b"")


def to_rgb(image: Image.Image) -> Pixels:
    if image.mode[0] in "IF":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise DataError(
            f"its values, {values.min()} to {values.max()}, are measurements with no fixed black and white; "
            "read such files with loader="
        )
    levels = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels)
