"""JPEG through libjpeg-turbo, at a reduced scale and with little more than the crop needs."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import simplejpeg

from datamodules.decode import jpeg_crop
from datamodules.decode.huffman import FIRST_AC
from datamodules.decode.jpeg_markers import HUFFMAN_TABLES, RESTART_INTERVAL, START_OF_SCAN, ends_cleanly
from datamodules.decode.orientation import exif_orientation
from datamodules.kernel.bits import Bytes
from datamodules.kernel.geometry import Indices
from datamodules.kernel.picture import Box, Pixels

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_EXIF = 0xE1
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_SIZE = struct.Struct(">HH")
_UNWRITTEN = b"\x07\xf3\x1d\xe9\x02\xfb\xc4\x0b\x71"

# Cutting a crop out pays for a scan of so many bytes, if it keeps at most this share of the units down to its end.
_LEAST_TO_CUT, _MOST_TO_KEEP = 8 << 10, 2 / 3
_NARROWEST_CUT = 3  # units; libjpeg treats the colour of narrower images otherwise


class _Unit(NamedTuple):
    """The blocks that cover one spot: their size in pixels, and each one's component, DC table and AC table."""

    height: int
    width: int
    blocks: Indices


class _Part(NamedTuple):
    """A file of part of an image, and where that lies, at full scale."""

    file: bytes | Bytes
    top: int
    left: int
    height: int
    width: int

    def decode(self, reduction: int) -> Pixels:
        height, width = -(-self.height // reduction), -(-self.width // reduction)
        # TurboJPEG reports an error that follows a warning as a mere warning, and leaves the pixels unwritten.
        buffer = np.empty(height * width * 3, np.uint8)
        end = buffer.data[-len(_UNWRITTEN) :]
        end[:] = _UNWRITTEN[: len(end)]
        least = (height, width) if reduction > 1 else (0, 0)
        pixels: Pixels = simplejpeg.decode_jpeg(
            self.file, min_height=least[0], min_width=least[1], buffer=buffer, strict=False
        )
        if _UNWRITTEN.startswith(end):
            raise ValueError("the decoder gave up")
        return pixels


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
    restart_interval: int

    @classmethod
    def parse(cls, data: bytes) -> "Jpeg | None":
        """Read the header. None leaves the file to Pillow: another format, CMYK, 12 bits, or damage."""
        if not data.startswith(b"\xff\xd8"):
            return None
        at, frame_at, orientation, tables, interval = 2, 0, 0, [], 0
        while at + 10 <= len(data):
            lead, marker, length = _SEGMENT.unpack_from(data, at)
            if lead != 0xFF or marker == 0xFF:
                break
            if marker == HUFFMAN_TABLES:
                tables.append(data[at + 4 : at + 2 + length])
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
                return cls(
                    data, height, width, orientation or 1, progressive, frame_at + 5, at, b"".join(tables), interval
                )
            at += 2 + length
        return None

    @property
    def whole(self) -> bool:
        """Whether nothing in it is doubtful, wherever the crop lies. Pillow is the judge of any other file."""
        one_scan = not self.progressive and self.data[self.scan_at + 4] == self.data[self.height_at + 4]
        return ends_cleanly(np.frombuffer(self.data, np.uint8), self.scan_at, one_scan)

    def decode(self, reduction: int, box: Box | None = None) -> tuple[Pixels, int, int]:
        """RGB at 1/`reduction` scale, and its top and left in the whole. Only the box, if any, is sure to be right."""
        if box is None:
            part = _Part(self.data, 0, 0, self.height, self.width)
        else:
            part = self._cut(box, reduction) or self._down_to(box[2], reduction)
        return part.decode(reduction), part.top // reduction, part.left // reduction

    def _down_to(self, row: int, reduction: int) -> _Part:
        """The decoder stops where the header says that the image ends."""
        # Colour is interpolated from the rows below, and progressive blocks are smoothed with two more below.
        height = min(self.height, (row + 2) * reduction + (48 if self.progressive else 0))
        file = self.data if height == self.height else b"".join(self._resized(height, self.width, len(self.data)))
        return _Part(file, 0, 0, height, self.width)

    def _cut(self, box: Box, reduction: int) -> _Part | None:
        """The units around the box, if they can be cut out and that saves time."""
        data = self.data
        if self.progressive or len(data) - self.scan_at < _LEAST_TO_CUT:
            return None
        start = self.scan_at + 2 + int.from_bytes(data[self.scan_at + 2 : self.scan_at + 4])
        components = self.height_at + 5
        unit = _unit(data[components : components + 3 * data[components - 1]], data[self.scan_at + 5 : start - 3])
        if unit is None:
            return None
        top, bottom = _units(box[0], box[2], reduction, unit.height, self.height)
        left, right = _units(box[1], box[3], reduction, unit.width, self.width)
        across = -(-self.width // unit.width)
        if right - left < _NARROWEST_CUT or (bottom - top) * (right - left) > _MOST_TO_KEEP * bottom * across:
            return None
        height = min(self.height, bottom * unit.height) - top * unit.height
        width = min(self.width, right * unit.width) - left * unit.width
        header = b"".join((*self._resized(height, width, self.scan_at), jpeg_crop.SEGMENTS, data[self.scan_at : start]))
        file = jpeg_crop.cut(
            np.frombuffer(header, np.uint8),
            np.frombuffer(data, np.uint8)[start:],
            np.frombuffer(self.huffman_tables, np.uint8),
            unit.blocks,
            self.restart_interval or across * bottom,
            across,
            (top, left, bottom, right),
        )
        return _Part(file, top * unit.height, left * unit.width, height, width) if len(file) else None

    def _resized(self, height: int, width: int, end: int) -> tuple[bytes | memoryview, ...]:
        """The file up to `end`, with another size in its header."""
        view = memoryview(self.data)
        return view[: self.height_at], _SIZE.pack(height, width), view[self.height_at + _SIZE.size : end]


@lru_cache(64)
def _unit(frame: bytes, scan: bytes) -> _Unit | None:
    """From the components as the two headers list them. None unless one scan has them all, with baseline tables."""
    if frame[::3] != scan[::2] or len(scan) % 2 or any(tables & ~0x11 for tables in scan[1::2]):
        return None
    factors = [divmod(each, 16) for each in frame[1::3]] if len(frame) > 3 else [(1, 1)]
    if not all(1 <= factor <= 4 for pair in factors for factor in pair):
        return None
    blocks = [
        (component, tables >> 4, FIRST_AC + (tables & 1))
        for component, ((across, down), tables) in enumerate(zip(factors, scan[1::2], strict=True))
        for _ in range(across * down)
    ]
    across, down = map(max, zip(*factors, strict=True))
    return _Unit(8 * down, 8 * across, np.array(blocks))


def _units(start: int, stop: int, reduction: int, unit: int, size: int) -> tuple[int, int]:
    """The units that these pixels of the reduced image lie in. Colour that is subsampled needs their neighbours too."""
    margin = 2 if unit > 8 else 0
    return max(0, start - margin) * reduction // unit, -(-min(size, (stop + margin) * reduction) // unit)
