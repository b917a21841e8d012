"""JPEG at a reduced scale, and with little more than the crop needs. What `jpeg_crop` leaves is libjpeg-turbo's."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import simplejpeg

from datamodules.decode import jpeg_crop
from datamodules.decode.huffman import FIRST_AC, ZIGZAG, Shorts
from datamodules.decode.jpeg_crop import NO_MARKS, Marks
from datamodules.decode.jpeg_markers import (
    HUFFMAN_TABLES,
    QUANTIZATION_TABLES,
    RESTART_INTERVAL,
    START_OF_SCAN,
    ends_cleanly,
)
from datamodules.decode.orientation import exif_orientation
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import Box, Pixels

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_EXIF = 0xE1
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_UNWRITTEN = b"\x07\xf3\x1d\xe9\x02\xfb\xc4\x0b\x71"

_LEAST_SCAN = 6 << 10  # bytes; for less, making our tables takes longer than they save
_NARROWEST = 8  # pixels of the reduced image; libjpeg treats the colour of narrower ones otherwise
_STEPS_BYTES = 65  # a table's number, and 64 steps of 8 bits


class Jpeg(NamedTuple):
    """An 8-bit grey or colour JPEG. Height and width are as stored, before `orientation`."""

    data: bytes
    height: int
    width: int
    orientation: int
    progressive: bool
    height_at: int
    scan_at: int
    huffman_tables: bytes
    quantization_tables: bytes
    restart_interval: int

    @classmethod
    def parse(cls, data: bytes) -> "Jpeg | None":
        """Read the header. None leaves the file to Pillow: another format, CMYK, 12 bits, or damage."""
        if not data.startswith(b"\xff\xd8"):
            return None
        at, frame_at, orientation, codes, steps, interval = 2, 0, 0, [], [], 0
        while at + 10 <= len(data):
            lead, marker, length = _SEGMENT.unpack_from(data, at)
            if lead != 0xFF or marker == 0xFF:
                break
            if marker == HUFFMAN_TABLES:
                codes.append(data[at + 4 : at + 2 + length])
            elif marker == QUANTIZATION_TABLES:
                steps.append(data[at + 4 : at + 2 + length])
            elif marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame_at = at
            elif marker == RESTART_INTERVAL:
                interval = int.from_bytes(data[at + 4 : at + 6])
            elif marker == _EXIF and not orientation and data.startswith(b"Exif\0\0", at + 4):
                orientation = exif_orientation(data[at + 4 : at + 2 + length])
            elif marker == START_OF_SCAN and frame_at:
                bits, height, width, components = _FRAME.unpack_from(data, frame_at + 4)
                if bits != 8 or components not in (1, 3) or not height or not width:
                    break
                progressive = data[frame_at + 1] == _PROGRESSIVE
                tables = b"".join(codes), b"".join(steps)
                return cls(data, height, width, orientation or 1, progressive, frame_at + 5, at, *tables, interval)
            at += 2 + length
        return None

    @property
    def whole(self) -> bool:
        """Whether nothing in it is doubtful, wherever the crop lies. Pillow is the judge of any other file."""
        one_scan = not self.progressive and self.data[self.scan_at + 4] == self.data[self.height_at + 4]
        return ends_cleanly(np.frombuffer(self.data, np.uint8), self.scan_at, one_scan)

    def decode(self, reduction: int, box: Box | None = None, marks: Marks = NO_MARKS) -> tuple[Pixels, int, int]:
        """RGB at 1/`reduction` scale, and its top and left in the whole. Only the box, if any, is sure to be right."""
        height, width = -(-self.height // reduction), -(-self.width // reduction)
        box = (box[0], box[1] & ~1, min(box[2], height), min(box[3], width)) if box else (0, 0, height, width)
        if width >= _NARROWEST and (pixels := self._box(box, reduction, marks)) is not None:
            return pixels, box[0], box[1]
        return self._down_to(box[2], reduction), 0, 0

    def _box(self, box: Box, reduction: int, marks: Marks = NO_MARKS) -> Pixels | None:
        """None for a file of a rarer kind, or a doubtful one."""
        data = self.data
        if (
            self.progressive
            or len(data) - self.scan_at < _LEAST_SCAN
            or not 0 <= box[0] < box[2]
            or not 0 <= box[1] < box[3]
        ):
            return None
        start = self.scan_at + 2 + int.from_bytes(data[self.scan_at + 2 : self.scan_at + 4])
        frame = data[self.height_at + 5 : self.height_at + 5 + 3 * data[self.height_at + 4]]
        blocks, steps = (
            _blocks(frame, data[self.scan_at + 5 : start - 3]),
            _steps(self.quantization_tables, frame[2::3]),
        )
        if blocks is None or steps is None or not _has_plain_header(data):
            return None
        scan, codes = np.frombuffer(data, np.uint8, offset=start), np.frombuffer(self.huffman_tables, np.uint8)
        pixels = jpeg_crop.decode_box(
            scan, codes, steps, blocks, self.restart_interval, self.height, self.width, reduction, box, marks
        )
        return pixels if len(pixels) else None

    def _down_to(self, row: int, reduction: int) -> Pixels:
        """libjpeg stops where the header says that the image ends."""
        # Colour is interpolated from the rows below, and progressive blocks are smoothed with two more below.
        rows, file = min(self.height, (row + 2) * reduction + (48 if self.progressive else 0)), self.data
        if rows < self.height:
            view = memoryview(file)
            file = b"".join((view[: self.height_at], rows.to_bytes(2), view[self.height_at + 2 :]))
        height, width = -(-rows // reduction), -(-self.width // reduction)
        # TurboJPEG reports an error that follows a warning as a mere warning, and leaves the pixels unwritten.
        buffer = np.empty(height * width * 3, np.uint8)
        end = buffer.data[-len(_UNWRITTEN) :]
        end[:] = _UNWRITTEN[: len(end)]
        least = (height, width) if reduction > 1 else (0, 0)
        pixels: Pixels = simplejpeg.decode_jpeg(
            file, min_height=least[0], min_width=least[1], buffer=buffer, strict=False
        )
        if _UNWRITTEN.startswith(end):
            raise ValueError("the decoder gave up")
        return pixels


def _has_plain_header(data: bytes) -> bool:
    """libjpeg is the judge of that, and knows the several ways in which a file says that it is RGB."""
    try:
        return simplejpeg.decode_jpeg_header(data)[2] in ("YCbCr", "Gray")
    except ValueError:
        return False


@lru_cache(64)
def _blocks(frame: bytes, scan: bytes) -> Indices | None:
    """Those of a unit, from the components as the two headers list them.

    None unless one scan has them all, with baseline tables, and colour is whole, halved across, or halved both ways.
    """
    ids = frame[::3]
    if ids != scan[::2] or len(scan) % 2 or len(set(ids)) < len(ids) or any(tables & ~0x11 for tables in scan[1::2]):
        return None
    if len(frame) > 3 and frame[1::3] not in (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"):
        return None
    factors = [divmod(each, 16) for each in frame[1::3]] if len(frame) > 3 else [(1, 1)]
    return np.array(
        [
            (component, tables >> 4, FIRST_AC + (tables & 1), row, column)
            for component, ((across, down), tables) in enumerate(zip(factors, scan[1::2], strict=True))
            for row in range(down)
            for column in range(across)
        ]
    )


@lru_cache(256)
def _steps(segments: bytes, numbers: bytes) -> Shorts | None:
    """The steps of quantisation in the tables of these numbers. None if one is missing, or any has 16 bits."""
    tables = {segments[at]: segments[at + 1 : at + _STEPS_BYTES] for at in range(0, len(segments), _STEPS_BYTES)}
    if len(segments) % _STEPS_BYTES or any(number > 3 for number in tables) or not tables.keys() >= set(numbers):
        return None
    steps = np.empty((len(numbers), 64), np.int16)
    steps[:, ZIGZAG] = np.frombuffer(b"".join(tables[each] for each in numbers), np.uint8).reshape(-1, 64)
    return steps.ravel()
