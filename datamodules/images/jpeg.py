"""JPEG through libjpeg-turbo, at a reduced scale and no further down than the crop reaches."""

import struct
from typing import NamedTuple

import simplejpeg

from datamodules.images.orientation import exif_orientation
from datamodules.images.picture import Pixels

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_START_OF_SCAN, _EXIF = 0xDA, 0xE1
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")


class Jpeg(NamedTuple):
    """An 8-bit grey or colour JPEG. Height and width are as stored, before `orientation`."""

    data: bytes
    height: int
    width: int
    orientation: int
    progressive: bool
    height_at: int
    scan_at: int

    @classmethod
    def parse(cls, data: bytes) -> "Jpeg | None":
        """Read the header. None leaves the file to Pillow: another format, CMYK, 12 bits, or damage."""
        if not data.startswith(b"\xff\xd8"):
            return None
        at, frame_at, orientation = 2, 0, 0
        while at + 10 <= len(data):
            lead, marker, length = _SEGMENT.unpack_from(data, at)
            if lead != 0xFF or marker == 0xFF:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame_at = at
            elif marker == _EXIF and not orientation and data.startswith(b"Exif\0\0", at + 4):
                orientation = exif_orientation(data[at + 4 : at + 2 + length])
            elif marker == _START_OF_SCAN and frame_at:
                bits, height, width, components = _FRAME.unpack_from(data, frame_at + 4)
                if bits != 8 or components not in (1, 3) or not height or not width:
                    break
                return cls(data, height, width, orientation or 1, data[frame_at + 1] == _PROGRESSIVE, frame_at + 5, at)
            at += 2 + length
        return None

    @property
    def whole(self) -> bool:
        """Whether the end marker is there. This finds a cut-off file without decoding down to the cut."""
        return self.data.rfind(b"\xff\xd9", self.scan_at) >= 0

    def decode(self, reduction: int, rows: int | None = None) -> Pixels:
        """RGB at 1/`reduction` scale. Only the first `rows` rows, if given, are sure to be there and right."""
        data, height = self.data, self.height
        if rows is not None:
            # Colour is interpolated from the rows below, and progressive blocks are smoothed with two more below.
            needed = (rows + 2) * reduction + (48 if self.progressive else 0)
            if needed < height:
                # The decoder stops where the header says that the image ends.
                view, height = memoryview(data), needed
                data = b"".join((view[: self.height_at], height.to_bytes(2), view[self.height_at + 2 :]))
        least_height, least_width = (-(-side // reduction) if reduction > 1 else 0 for side in (height, self.width))
        pixels: Pixels = simplejpeg.decode_jpeg(data, min_height=least_height, min_width=least_width, strict=False)
        return pixels
