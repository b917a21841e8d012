"""One column of images and its recipe: finds each picture in the cache, or else decodes it."""

import math
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from datamodules.cache.pixels import PixelCache, offsets_in
from datamodules.decode.images import decode
from datamodules.decode.masks import MaskFormat
from datamodules.kernel import resample
from datamodules.kernel.bits import Bytes
from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import Indices, Op
from datamodules.kernel.passes import Output, Pass, Step
from datamodules.kernel.picture import LAYOUT_WIDTH, Picture, Size
from datamodules.table import Arrays, ImageColumn
from datamodules.transforms.recipe import Recipe, size_after

Opened = tuple[Picture, tuple[Pass, ...]]  # a picture, and the passes that it still needs

_MOST_GROWTH = 4  # an image that its recipe enlarges by more is cheaper to decode again than to keep


class Located(NamedTuple):
    """Pictures that lie in one block of memory, ready for a single call of the kernel."""

    memory: Bytes
    layouts: Indices
    found: npt.NDArray[np.bool_]


class ImageReader:
    """`memo` names the column among the ranks of a job; a column that lives for one batch has none."""

    def __init__(
        self, column: ImageColumn, recipe: Recipe, mask: MaskFormat | None, cache: PixelCache | None, memo: str | None
    ) -> None:
        self.column, self.recipe = column, recipe
        self.passes = recipe.head.passes
        self._mask = mask and replace(mask, wide=mask.wide or bool(recipe.rest))
        self._cache = None if isinstance(column, Arrays) else cache

        # The cache keeps a picture after the steps that are the same in every epoch, if they resize it.
        fixed = tuple(takewhile(lambda step: not step.random, recipe.head.steps))
        fixed = fixed if self._cache and any(step.resizes for step in fixed) else ()
        self._before_cache = Pass.split(fixed, Output()) if fixed else ()
        self.after_cache = Pass.split(recipe.head.steps[len(fixed) :], recipe.head.output)
        self._recipe_key = repr((fixed or self.passes[0].steps, self._mask)).encode()
        self._memo = self._cache.memo(f"{memo} {self._recipe_key!r}", len(column)) if self._cache and memo else None

    @property
    def channels(self) -> int:
        return self.recipe.head.output.depth(self.column.pixels.shape[3] if isinstance(self.column, Arrays) else 3)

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

    def open(self, row: int, seed: int, data: bytes | None = None) -> Opened:
        """`data` is the encoded image, if it was read ahead."""
        if isinstance(self.column, Arrays):
            return Picture.of(self.column.pixels[row]), self.passes
        if not self._cache:
            return self._decode(row, data, self.passes, seed), self.passes
        cache = self._cache
        offset, key = self._find(cache, row)
        picture = cache.store.picture(offset) if offset else None
        if picture is None:
            if offset or not cache.has_room:
                return self._decode(row, data, self.passes, seed), self.passes
            picture = self._decode(row, data, self._before_cache, seed)
            if math.prod(size_after(self._before_cache, picture.size) or ()) > _MOST_GROWTH * math.prod(picture.size):
                return picture, self.passes
            for each in self._before_cache:
                picture = each(picture, seed)
            self._remember(row, cache.put(key, picture))
        return picture, self.after_cache

    def is_cached(self, row: int) -> bool:
        offset = self._cache and self._find(self._cache, row)[0]
        return bool(offset and self._cache and self._cache.store.picture(offset))

    def open_at(self, row: int, size: Size) -> Opened:
        """The picture brought to the size of its partner."""
        data = self.column.read(row)
        resize = Step(Op.RESIZE, size, filter=Filter.NEAREST if self._mask else Filter.BILINEAR)
        return Pass((resize,))(self._mask.decode(data) if self._mask else decode(data), 0), self.passes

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

    def _decode(self, row: int, data: bytes | None, passes: tuple[Pass, ...], seed: int) -> Picture:
        """Only as much as the passes need; with none, all of the image."""
        data = self.column.read(row) if data is None else data
        if self._mask:
            return self._mask.decode(data)
        return decode(data, self.passes[0].reduction, partial(passes[0].needed, seed=seed) if passes else None)
