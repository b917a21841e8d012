"""Segmentation masks. Class ids travel as the bytes of a picture, lowest first, so the kernel and cache serve them."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageColor

from datamodules.decode import png
from datamodules.decode.images import ImageFormat, open_image, orientation_of
from datamodules.decode.orientation import upright
from datamodules.errors import DataError, OptionError
from datamodules.kernel.picture import PLACE_VALUES, Picture, Pixels
from datamodules.options import Options

Ids = npt.NDArray[np.int64]

_NOISE = 32  # grey levels that JPEG may add to black
ID_LIMIT = 1 << 23  # three bytes, with a sign


@dataclass(frozen=True)
class MaskFormat:
    """How a mask file's values, or its colours, become class ids. With no `ids` the values are the ids."""

    ids: tuple[tuple[int, int], ...] = ()  # a value or a packed colour, and its id
    colours: bool = False
    ignore_index: int = 255
    wide: bool = False  # three bytes to an id, even where one would do
    turns: bool = True  # by its own EXIF

    @classmethod
    def of(cls, options: Options) -> "MaskFormat":
        mask_values, ignore_index = options.mask_values, options.ignore_index
        given = {} if mask_values is None else mask_values
        pairs = given.items() if isinstance(given, Mapping) else [(value, id) for id, value in enumerate(given)]
        if not all(isinstance(id, Integral) and abs(id) < ID_LIMIT for id in (ignore_index, *(id for _, id in pairs))):
            raise OptionError(f"Class ids and ignore_index must be whole numbers below {ID_LIMIT}.")
        colours = not all(str(value).lstrip("-").isdigit() for value, _ in pairs)
        ids = [(_packed_colour(value) if colours else int(value), int(id)) for value, id in pairs]
        return cls(
            tuple(sorted(ids)), colours, ignore_index, not 0 <= ignore_index <= 255, ImageFormat.of(options).turns
        )

    @property
    def black_and_white(self) -> bool:
        """Such a mask may have smoothed edges, whose greys go to the nearer of the two."""
        return not self.colours and [value for value, _ in self.ids] == [0, 255]

    def decode(self, data: bytes) -> Picture:
        kinds = (png.GREY,) if self.black_and_white else (png.GREY, png.PALETTE)
        if not self.colours and (plain := png.decode_png(data, kinds)) is not None:
            return Picture.of(pack(self._look_up(plain[..., 0], lossy=False) if self.ids else plain[..., 0], self.wide))
        image = open_image(data)
        lossy = image.format == "JPEG" or data[12:16] == b"VP8 "
        if not self.colours and _is_drawn_in_alpha(image):
            values = np.asarray(image.getchannel("A"))
        elif self.colours or len(image.getbands()) > 1:
            rgb = np.asarray(image.convert("RGB"))
            if not self.colours and (rgb != rgb[..., :1]).any():
                raise DataError("the mask is in colour; give each colour's class id in mask_values")
            values = unpack(rgb) if self.colours else rgb[..., 0]
        elif image.mode == "1":
            values = np.asarray(image.convert("L")) // (1 if 255 in dict(self.ids) else 255)
        elif self.black_and_white and _is_drawn_in_greys(image):
            values = np.asarray(image.convert("L"))
        else:
            values = np.asarray(image)
        if self.ids:
            values = self._look_up(values, lossy=lossy and not self.colours)
        elif lossy:
            raise DataError("its format blurs class ids; list the intended values in mask_values, or save masks as PNG")
        return Picture.of(upright(pack(values, self.wide), orientation_of(image) if self.turns else 1))

    def _look_up(self, values: npt.NDArray[Any], lossy: bool) -> Ids:
        known, ids = np.array(self.ids).T
        nearest = np.searchsorted((known[:-1] + known[1:]) / 2, values)
        strays = values[known[nearest] != values]
        # With nothing near white, the greys are no edges: the whole drawing would vanish.
        blurred = (nearest.any() or (lossy and values.max() < _NOISE)) if self.black_and_white else lossy
        if len(strays) and not blurred:
            stray = int(strays[0])
            raise DataError(f"{as_colour(stray) if self.colours else stray} is in the mask but not in mask_values")
        found: Ids = ids[nearest]
        return found


def _is_drawn_in_alpha(image: Image.Image) -> bool:
    if "A" not in image.getbands():
        return False
    *colours, alpha = (set(band.getextrema()) for band in image.split())
    return (len(alpha) > 1 or alpha == {0}) and max(map(len, colours)) == 1


def _is_drawn_in_greys(image: Image.Image) -> bool:
    """Whether a palette is only how the file stores its greys, as in a GIF, where white may be number 1."""
    if image.mode != "P":
        return False
    highest = image.getextrema()[1]
    if highest == 255 or (highest == 0 and len(image.getpalette() or ()) == 3 * 256):
        return False
    rgb = np.asarray(image.convert("RGB"))
    return bool((rgb == rgb[..., :1]).all())


def pack(ids: npt.NDArray[Any], wide: bool) -> Pixels:
    least, most = ids.min(), ids.max()
    if not -ID_LIMIT < least <= most < ID_LIMIT or (ids.dtype.kind == "f" and (ids % 1).any()):
        raise DataError(f"class ids must be whole numbers below {ID_LIMIT}; map others with mask_values")
    if least >= 0 and most < 256 and not wide:
        return ids.astype(np.uint8)[..., None]
    return np.ascontiguousarray(ids.astype("<i4")[..., None].view(np.uint8)[..., :3])


def unpack(pixels: Pixels) -> Ids:
    ids: Ids = pixels @ np.array(PLACE_VALUES[: pixels.shape[2]])
    return ids


def as_colour(id: int) -> tuple[int, int, int]:
    return id & 255, id >> 8 & 255, id >> 16 & 255


def _packed_colour(value: Any) -> int:
    """From (128, 0, 0), "128,0,0", "#800000" or "maroon"."""
    try:
        if isinstance(value, str):
            value = ImageColor.getrgb(f"rgb({value.strip('()[] ')})" if "," in value else value)
        return sum(int(level) * place for level, place in zip(value, PLACE_VALUES, strict=True))
    except (TypeError, ValueError):
        raise OptionError(f"mask_values has {value!r}; use only numbers, or only colours such as '128,0,0'.") from None
