"""One column of images under a program: finds each picture in the cache, or else decodes it."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from datamodules.cache.pixels import PixelCache, offsets_in
from datamodules.decode.images import decode
from datamodules.decode.masks import MaskFormat
from datamodules.kernel import resample
from datamodules.kernel.bits import Bytes
from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import Indices, Move, Windows
from datamodules.kernel.passes import Form, Output, Pass, Step, cacheable_steps, split_into_passes
from datamodules.kernel.picture import LAYOUT_WIDTH, Box, Picture, Size
from datamodules.table import Arrays, ImageColumn
from datamodules.table.fields import Kind
from datamodules.transforms.program import Program
from datamodules.transforms.stages import Fused

Opened = tuple[Picture, tuple[Pass, ...]]  # a picture, and the passes that it still needs

_MOST_GROWTH = 4  # an image that its program enlarges by more is cheaper to decode again than to keep


class OtherSizeError(Exception):
    """A partner has another size than its image."""

    def __init__(self, size: Size) -> None:
        self.size = size


class Frame:
    """One sample's parameters, which are drawn when the size of its image is first known, for all of its fields."""

    size: Size
    windows: Windows

    def __init__(self, program: Program, seed: int) -> None:
        self._draw, self._seed, self._is_drawn = program.head.draw_one, seed, False

    def windows_for(self, size: Size) -> Windows:
        if not self._is_drawn:
            self.size, self.windows, self._is_drawn = size, self._draw(size, self._seed), True
        elif size != self.size:
            raise OtherSizeError(size)
        return self.windows


class Located(NamedTuple):
    """Pictures that lie in one block of memory, ready for a single call of the kernel."""

    memory: Bytes
    layouts: Indices
    found: npt.NDArray[np.bool_]


class ImageReader:
    """With a `cache` and a `lasting` column, it keeps a memo of each row's record, which may be `shared_as` a name."""

    def __init__(
        self,
        column: ImageColumn,
        kind: Kind,
        program: Program,
        mask: MaskFormat,
        cache: PixelCache | None = None,
        lasting: bool = False,
        shared_as: str | None = None,
    ) -> None:
        self.column, self.kind, self.output = column, kind, program.output(kind)
        self.passes = program.head.passes[kind]
        # Torchvision pads with a colour, so a mask that it will get needs three bytes to an id.
        self._mask = replace(mask, wide=mask.wide or not program.head.is_last_move) if kind is Kind.MASK else None
        self._cache = None if isinstance(column, Arrays) else cache

        steps = program.head.steps_for(kind)
        cached = cacheable_steps(steps) if self._cache else 0
        self._before_cache = split_into_passes(steps[:cached], Output()) if cached else ()
        self.after_cache = split_into_passes(steps, self.output, first=cached)
        self._recipe_key = repr((bool(cached), steps[:cached] or self.passes[0].steps, self._mask)).encode()
        self._memo = None
        if self._cache and lasting:
            self._memo = self._cache.memo(len(column), shared_as and f"{shared_as} {self._recipe_key!r}")

    @property
    def channels(self) -> int:
        return self.output.depth(self.column.pixels.shape[3] if isinstance(self.column, Arrays) else 3)

    def locate(self, rows: Indices) -> Located | None:
        if len(self.after_cache) > 1:
            return None
        if isinstance(self.column, Arrays):
            pixels = self.column.pixels
            layouts = np.empty((len(rows), LAYOUT_WIDTH), np.int64)
            layouts[:] = Picture.of(pixels[0]).layout()
            layouts[:, resample.OFFSET] = rows * pixels[0].size
            return Located(pixels.reshape(-1), layouts, np.ones(len(rows), bool))
        if self._cache and self._memo and (offsets := offsets_in(self._memo)[rows]).any():
            return Located(*self._cache.store.locate(offsets))
        return None

    def open(self, row: int, frame: Frame, data: bytes | None = None) -> Opened:
        """`data` is the encoded image, if it was read ahead."""
        cache, offset, key = self._cache, 0, b""
        if cache:
            offset, key = self._find(cache, row)
            if offset and (picture := cache.store.picture(offset)):
                frame.windows_for(picture.original)
                return picture, self.after_cache
        keeps = cache is not None and cache.has_room and not offset
        passes = self._before_cache if keeps else self.passes
        if isinstance(self.column, Arrays):
            picture = Picture.of(self.column.pixels[row])
        else:
            picture = self._decode(self.column.read(row) if data is None else data, passes, frame)
        windows = frame.windows_for(picture.original)
        if not (cache and keeps):
            return picture, self.passes
        if passes and math.prod(passes[-1].size_after(picture.size, windows)) > _MOST_GROWTH * math.prod(picture.size):
            return picture, self.passes
        for each in passes:
            picture = each(picture, windows)
        self._remember(row, cache.put(key, picture))
        return picture, self.after_cache

    def is_cached(self, row: int) -> bool:
        offset = self._cache and self._find(self._cache, row)[0]
        return bool(offset and self._cache and self._cache.store.picture(offset))

    def open_at(self, row: int, size: Size) -> Opened:
        """The picture brought to the size of its partner."""
        data = self.column.read(row)
        picture = self._mask.decode(data) if self._mask else decode(data)
        step = Step(Move.RESIZE, size, filter=Filter.NEAREST if self._mask else Filter.BILINEAR)
        return Pass((step,))(picture, Fused(Form.PIL, (step,), Output()).draw_one(picture.size, 0)), self.passes

    def _find(self, cache: PixelCache, row: int) -> tuple[int, bytes]:
        """The offset of the row's record, or else 0 and the key to store it under."""
        if self._memo and (offset := int(offsets_in(self._memo)[row])):
            return offset, b""
        key = cache.key(self._recipe_key, self.column.stamp(row))
        return self._remember(row, cache.find(key)), key

    def _remember(self, row: int, offset: int) -> int:
        if self._memo and offset:
            offsets_in(self._memo)[row] = offset
        return offset

    def _decode(self, data: bytes, passes: tuple[Pass, ...], frame: Frame) -> Picture:
        """Only as much as the passes need; with none, all of the image."""
        if self._mask:
            return self._mask.decode(data)
        return decode(data, self.passes[0].reduction, partial(_needed, passes[0], frame) if passes else None)


def _needed(first: Pass, frame: Frame, size: Size, reduction: int) -> Box:
    return first.needed(size, reduction, frame.windows_for(size))
