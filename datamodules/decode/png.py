"""Plain 8-bit PNGs through libdeflate, which inflates many times faster than the zlib in PNG libraries."""

import struct

import deflate
import numpy as np
import numpy.typing as npt
from numba import njit
from PIL import Image

from datamodules.kernel.picture import Pixels, Size
from datamodules.system.jit import jit

GREY, RGB, PALETTE, RGBA = 0, 2, 3, 6

_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER, _CHUNK = struct.Struct(">IIBBBBB"), struct.Struct(">I4s")
_HEADER_CHUNK, _FIRST_CHUNK = 8, 33
_CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, RGBA: 4}
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


def size_without_exif(data: bytes) -> Size | None:
    """The height and width, if this is a PNG's start up to its pixels, with no EXIF."""
    if (
        not data.startswith(_SIGNATURE)
        or (pixels_at := data.find(b"IDAT")) < _FIRST_CHUNK
        or b"eXIf" in data[:pixels_at]
    ):
        return None
    width, height, *_ = _HEADER.unpack_from(data, len(_SIGNATURE))
    return height, width


def decode_png(data: bytes, kinds: tuple[int, ...]) -> Pixels | None:
    """The stored values of a PNG of one of these colour types. None leaves the file, and its errors, to Pillow."""
    if not data.startswith(_SIGNATURE) or len(data) < _FIRST_CHUNK:
        return None
    width, height, bits, kind, *methods = _HEADER.unpack_from(data, len(_SIGNATURE))
    if bits != 8 or kind not in kinds or any(methods) or not 0 < width * height <= (Image.MAX_IMAGE_PIXELS or 1 << 31):
        return None
    view, parts, at, name = memoryview(data), [], _HEADER_CHUNK, b""
    while name != b"IEND":
        if at + _CHUNK.size > len(data):
            return None
        length, name = _CHUNK.unpack_from(data, at)
        if name in (b"tRNS", b"eXIf"):
            return None
        if name == b"IDAT":
            parts.append(view[at + 8 : at + 8 + length])
        elif deflate.crc32(view[at + 4 : at + 8 + length]).to_bytes(4) != view[at + 8 + length : at + 12 + length]:
            return None  # the pixels have a checksum of their own
        at += 12 + length
    pitch = width * _CHANNELS[kind]
    try:
        lines = np.frombuffer(deflate.zlib_decompress(b"".join(parts), height * (1 + pitch)), np.uint8)
    except deflate.DeflateError:
        return None
    pixels = np.empty((height, pitch), np.uint8)
    whole = len(lines) == height * (1 + pitch) and _unfilter(lines.reshape(height, -1), pixels, _CHANNELS[kind])
    return pixels.reshape(height, width, -1) if whole else None


@jit(nogil=True)
def _unfilter(lines: npt.NDArray[np.uint8], pixels: npt.NDArray[np.uint8], step: int) -> bool:
    """Add each byte's prediction back. Unsigned indices keep Numba's test for negative ones out of the loops."""
    above = np.zeros(pixels.shape[1], np.uint8)
    back = np.uint64(step)
    for y in range(len(lines)):
        kind, line, row = lines[y, 0], lines[y, 1:], pixels[y]
        if kind > _PAETH:
            return False
        for x in range(len(row) if kind in (_NONE, _UP) else step):
            row[x] = line[x] + (0 if kind in (_NONE, _SUB) else above[x] // 2 if kind == _AVERAGE else above[x])
        if kind == _SUB:
            for at in range(back, np.uint64(len(row))):
                row[at] = line[at] + row[at - back]
        elif kind == _AVERAGE:
            for at in range(back, np.uint64(len(row))):
                row[at] = line[at] + (np.int32(row[at - back]) + np.int32(above[at])) // 2
        elif kind == _PAETH:
            for at in range(back, np.uint64(len(row))):
                row[at] = line[at] + _paeth(np.int32(row[at - back]), np.int32(above[at]), np.int32(above[at - back]))
        above = row
    return True


@njit(inline="always")
def _paeth(left: np.int32, up: np.int32, corner: np.int32) -> np.int32:
    """Whichever is nearest to `left + up - corner`, in a form that compiles without branches."""
    threshold = 3 * corner - left - up
    low, high = min(left, up), max(left, up)
    return high if threshold <= low else low if threshold >= high else corner
