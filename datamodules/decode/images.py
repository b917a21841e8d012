"""Bytes to the RGB pixels that an image viewer shows. The format is told by content."""

import io
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

from datamodules.decode import png
from datamodules.decode.jpeg import Jpeg
from datamodules.decode.jpeg_crop import NO_MARKS, Marks
from datamodules.decode.levels import BY_LOADER, PixelRange, to_rgb
from datamodules.decode.orientation import exif_orientation, stored_box, upright, upright_box, upright_size
from datamodules.errors import DataError
from datamodules.kernel.picture import Box, Picture, Size, as_image
from datamodules.options import Options

MAX_JPEG_PIXELS = 300_000_000  # other formats have Pillow's limit, 179 million unless the user raised it

_WORTH_CROPPING = 4 << 10  # bytes; a smaller file is decoded whole in less time than finding its crop takes
_WORTH_AN_INDEX = 16 << 10

# Given an image's size, how much smaller it may be decoded; given that too, which part of it is needed.
Reduction = Callable[[Size], int]
Needed = Callable[[Size, int], Box]

Image.preinit()  # the common formats, which are then tried first
Image.init()  # now, so that no loader thread is importing a plugin at a fork


class ImageFormat(NamedTuple):
    """The options of these names."""

    pixel_range: PixelRange | None = None
    exif_orientation: bool | None = None

    @classmethod
    def of(cls, options: Options) -> "ImageFormat":
        bounds = options.pixel_range
        return cls(None if bounds is None else (float(bounds[0]), float(bounds[1])), options.exif_orientation)

    @property
    def turns(self) -> bool:
        return self.exif_orientation is not False


_PLAIN = ImageFormat()


def decode(
    data: bytes,
    reduction: Reduction | None = None,
    needed: Needed | None = None,
    format: ImageFormat = _PLAIN,
    marks: Marks = NO_MARKS,
) -> Picture:
    """`marks` are the file's seek index, which this uses and adds to."""
    jpeg = Jpeg.parse(data)
    if jpeg and jpeg.height * jpeg.width > MAX_JPEG_PIXELS:
        raise DataError(f"{jpeg.width}×{jpeg.height} is past the limit of {MAX_JPEG_PIXELS:,} pixels")
    if jpeg and jpeg.whole:
        try:
            return _decode_jpeg(jpeg, jpeg.orientation if format.turns else 1, reduction, needed, marks)
        except ValueError:
            pass  # Pillow reads rare kinds of subsampling, and words the error for the rest.
    if (pixels := png.decode_png(data, (png.RGB, png.RGBA, png.GREY))) is not None:
        return Picture.of(pixels if pixels.shape[2] == 3 else to_rgb(as_image(pixels)))
    image = open_image(data)
    return Picture.of(upright(to_rgb(image, format.pixel_range), orientation_of(image) if format.turns else 1))


def _decode_jpeg(jpeg: Jpeg, turn: int, reduction: Reduction | None, needed: Needed | None, marks: Marks) -> Picture:
    size = upright_size(jpeg.height, jpeg.width, turn)
    factor = reduction(size) if reduction else 1
    # A partial last block would end up first in a turned image, and shift it.
    while turn != 1 and (jpeg.height % factor or jpeg.width % factor):
        factor //= 2
    box = needed(size, factor) if needed and len(jpeg.data) > _WORTH_CROPPING else None
    reduced = size[0] // factor, size[1] // factor
    pixels, top, left = jpeg.decode(factor, box and stored_box(box, reduced, turn), marks)
    part = upright_box((top, left, top + pixels.shape[0], left + pixels.shape[1]), reduced, turn)
    return Picture(upright(pixels, turn), size, factor, size, part[:2])


def seekable_size(data: bytes) -> Size | None:
    """The stored size of a JPEG that a seek index is of use to."""
    jpeg = Jpeg.parse(data) if len(data) >= _WORTH_AN_INDEX else None
    return (jpeg.height, jpeg.width) if jpeg and not jpeg.progressive else None


def image_size(data: bytes, format: ImageFormat = _PLAIN) -> Size:
    """As `decode` would give it, from the header alone."""
    size, turn = stored_size_and_orientation(data)
    return upright_size(*size, turn if format.turns else 1)


def stored_size_and_orientation(data: bytes) -> tuple[Size, int]:
    if jpeg := Jpeg.parse(data):
        return (jpeg.height, jpeg.width), jpeg.orientation
    if size := png.size_without_exif(data):
        return size, 1
    image = open_image(data)
    return (image.height, image.width), orientation_of(image)


def shape_or_zeros(data: bytes) -> tuple[int, int, int]:
    """The stored height and width, and the orientation, for an index. Loading reports what is wrong with a file."""
    try:
        size, orientation = stored_size_and_orientation(data)
    except MemoryError:
        raise
    except Exception:
        return 0, 0, 0
    return *size, orientation


def open_image(data: bytes) -> Image.Image:
    formats = [name for name in Image.ID if name != "EPS"]  # decoding EPS would run the file in Ghostscript
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp":
            raise DataError("HEIC needs pillow-heif, with register_heif_opener() called first") from None
        if data.startswith((b"II*\0", b"MM\0*")):
            raise DataError(f"a TIFF that Pillow cannot read, as one of many bands is; {BY_LOADER}") from None
        raise DataError("not an image in a format that Pillow reads" if data else "the file is empty") from None


def orientation_of(image: Image.Image) -> int:
    """Call this after loading where possible: a PNG may keep its EXIF last. Pillow turns a TIFF by itself."""
    return exif_orientation(image.info.get("exif") or b"")
