"""Plain 8-bit PNGs through libdeflate, which inflates many times faster than the zlib in PNG libraries."""

import struct
from typing import Any

import deflate
import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.core import cgutils
from PIL import Image

from datamodules.kernel.bits import Bytes
from datamodules.kernel.picture import Pixels, Size
from datamodules.kernel.simd import address, intrinsic, load_vector
from datamodules.system.jit import jit

GREY, RGB, PALETTE, RGBA = 0, 2, 3, 6

_SIGNATURE = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER, _CHUNK = struct.Struct(">IIBBBBB"), struct.Struct(">I4s")
_HEADER_CHUNK, _FIRST_CHUNK = 8, 33
_CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, RGBA: 4}
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_WORD = 4  # bytes, as many as the widest pixel has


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
    pixels = np.empty(height * pitch + _WORD, np.uint8)
    whole = len(lines) == height * (1 + pitch) and _unfilter(lines.reshape(height, -1), pixels, _CHANNELS[kind])
    return pixels[:-_WORD].reshape(height, width, -1) if whole else None


@jit(nogil=True)
def _unfilter(lines: npt.NDArray[np.uint8], pixels: Bytes, step: int) -> bool:
    """Add each byte's prediction back. Unsigned indices keep Numba's test for negative ones out of the loops."""
    pitch, back = lines.shape[1] - 1, np.uint64(step)
    above, with_room = np.zeros(pitch + _WORD, np.uint8), np.zeros(pitch + _WORD, np.uint8)
    for y in range(len(lines)):
        kind, line, row = lines[y, 0], lines[y, 1:], pixels[y * pitch :]
        if kind > _PAETH:
            return False
        for x in range(pitch if kind in (_NONE, _UP) else step):
            row[x] = line[x] + (0 if kind in (_NONE, _SUB) else above[x] // 2 if kind == _AVERAGE else above[x])
        if kind == _SUB:
            for at in range(back, np.uint64(pitch)):
                row[at] = line[at] + row[at - back]
        elif kind == _AVERAGE:
            for at in range(back, np.uint64(pitch)):
                row[at] = line[at] + (np.int32(row[at - back]) + np.int32(above[at])) // 2
        elif kind == _PAETH:
            for x in range(pitch):
                with_room[x] = line[x]
            _undo_paeth(with_room, above, row, step, pitch)
        above = row
    return True


@intrinsic
def _undo_paeth(_: Any, line: Any, above: Any, row: Any, step: Any, length: Any) -> Any:
    """From a row's second pixel on. Each waits for the one before, which stays in a register.

    A pixel is read and written as _WORD bytes, whatever its `step`, so all three arrays need room past `length`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shorts = ir.VectorType(ir.IntType(16), _WORD)

        def pixel(array: int, at: Any) -> Any:
            return builder.zext(load_vector(context, builder, signature.args[array], args[array], at, _WORD), shorts)

        left, corner = (cgutils.alloca_once_value(builder, pixel(array, args[3].type(0))) for array in (2, 1))
        with cgutils.for_range_slice(builder, args[3], args[4], args[3]) as (at, _):
            up = pixel(1, at)
            predicted = _paeth(builder, builder.load(left), up, builder.load(corner))
            levels = builder.and_(builder.add(pixel(0, at), predicted), shorts([255] * _WORD))
            pointer, kind = address(context, builder, row, args[2], at, _WORD)
            builder.store(builder.trunc(levels, kind), pointer, align=1)
            builder.store(levels, left)
            builder.store(up, corner)

    return types.void(line, above, row, types.intp, types.intp), emit


def _paeth(builder: Any, left: Any, up: Any, corner: Any) -> Any:
    """Whichever is nearest to `left + up - corner`, in a form that needs no branches."""
    threshold = builder.sub(builder.sub(builder.add(builder.add(corner, corner), corner), up), left)
    is_less = builder.icmp_signed("<", left, up)
    low, high = builder.select(is_less, left, up), builder.select(is_less, up, left)
    other = builder.select(builder.icmp_signed(">=", threshold, high), low, corner)
    return builder.select(builder.icmp_signed("<=", threshold, low), high, other)
