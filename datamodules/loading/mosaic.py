"""The reader for a program that starts with a Mosaic: it lays out the canvas from several rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torchvision.transforms import v2

from datamodules.decode.images import ImageFormat
from datamodules.decode.masks import MaskFormat
from datamodules.kernel.copying import filled, paste
from datamodules.kernel.geometry import HEIGHT, WIDTH, Move, Padding
from datamodules.kernel.picture import Box, Picture, Pixels, Size
from datamodules.kernel.steps import Parameters
from datamodules.loading.kept import Progress
from datamodules.loading.reader import Frame, ImageReader, Opened
from datamodules.system.hashing import digest, keyed
from datamodules.table import Table
from datamodules.table.fields import OBJECTS, Kind
from datamodules.table.skipped import MOST_IN_A_ROW, raise_unless_bad_sample
from datamodules.transforms.letterbox import Letterbox, Mosaic
from datamodules.transforms.motions import How, Motion
from datamodules.transforms.program import Program
from datamodules.transforms.shapes import Shapes

_QUADRANTS = ((True, True), (True, False), (False, True), (False, False))  # whether above, and left of, the centre
_KEY = digest("mosaic")

Corner = tuple[int, int]  # top, left
Placer = Callable[[Size], Corner]  # where on the canvas a tile of some size lies


class _Tile(NamedTuple):
    """The `pixels` may be only the part that shows. The objects are on the canvas."""

    pixels: Pixels
    corner: Corner
    objects: Shapes | None


def tile_program(mosaic: Mosaic, program: Program) -> Program:
    """The resize is fixed, so the cache keeps tiles ready to lay. The crop stands for the part that shows."""
    return Program.compile([Letterbox(mosaic.size, fill=None), v2.RandomCrop(1)], program.kinds)


class _TileFrame(Frame):
    """Once the image's size is known, it places the tile, and crops it to the part of the canvas that is `shown`."""

    resized: Size
    corner: Corner
    shown_from: Corner

    def __init__(self, tiling: Program, progress: Progress, place: Placer, shown: Box) -> None:
        super().__init__(tiling, 0, progress)
        self._draw, self._place, self._shown = tiling.pipelines[0].head.draw, place, shown

    def parameters_for(self, size: Size) -> list[Parameters]:
        height, width = self._draw.one(size, 0).windows[0, 0, HEIGHT : WIDTH + 1].tolist()
        self.size, self.resized = size, (height, width)
        self.corner = y, x = self._place(self.resized)
        top, left, bottom, right = self._shown
        top, rows = _overlap(top - y, bottom - y, height)
        left, columns = _overlap(left - x, right - x, width)
        self.shown_from = y + top, x + left
        self.parameters = [self._draw.one(size, 0, {1: (top, left, rows, columns, Padding.CONSTANT)})]
        return self.parameters


def _overlap(start: int, end: int, length: int) -> tuple[int, int]:
    """Its start and length. It is at least one pixel, so that a tile which does not show is still checked."""
    start = min(max(start, 0), length - 1)
    return start, max(min(end, length) - start, 1)


class MosaicReader(ImageReader):
    """`tiles` reads each row of the `table` under the `tiling` program."""

    def __init__(self, table: Table, tiles: ImageReader, tiling: Program, program: Program) -> None:
        super().__init__(tiles.column, Kind.IMAGE, program, ImageFormat(), MaskFormat())
        assert program.mosaic
        self._table, self._tiles, self._tiling, self._mosaic = table, tiles, tiling, program.mosaic
        self._program, self._size = program, (2 * program.mosaic.size[0], 2 * program.mosaic.size[1])
        # Then what shows depends on objects, which come with the tiles.
        self._crops_by_boxes = any(
            step.move is Move.CROP_BY_BOXES for each in program.pipelines for step in each.head.steps
        )

    @property
    def needs_each_sample(self) -> bool:
        return True

    def is_cached(self, row: int) -> bool:
        return self._tiles.is_cached(row)

    def open(self, row: int, frame: Frame, data: bytes | None = None) -> Opened:
        key = digest(_KEY, frame.seed)
        placers = self._placers(key, frame.progress.epoch)
        # Most recipes go on to show a third of the canvas, so only that part is decoded and laid.
        shown = 0, 0, *self._size
        if not self._crops_by_boxes:
            shown = self.needed(Frame(self._program, frame.seed), self._size)
        # Each image is a tile of four samples in every pass.
        progress = frame.progress._replace(passes_left=len(_QUADRANTS) * frame.progress.passes_left)
        own, *frames = (_TileFrame(self._tiling, progress, place, shown) for place in placers)
        tiles = [self._tile(row, own, data), *self._other_tiles(key, frames)]
        objects = [tile.objects for tile in tiles if tile.objects]
        frame.read_followers = lambda size: {OBJECTS: Shapes.joined(objects)} if objects else {}
        top, left, bottom, right = self.needed(frame, self._size) if self._crops_by_boxes else shown
        canvas = filled((bottom - top, right - left, 3), self._mosaic.fill)
        for pixels, (y, x), _ in tiles:
            paste(canvas, pixels, y - top, x - left)
        frame.parameters_for(self._size)
        return Picture(canvas, self._size, 1, self._size, (top, left)), self.passes

    def _placers(self, key: int, epoch: int) -> list[Placer]:
        """One for each tile of this sample."""
        mosaic, (height, width) = self._mosaic, self._mosaic.size
        chance, down, across = (keyed(np.arange(3), key) / 2.0**64).tolist()
        if chance < mosaic.p and (mosaic.until_epoch is None or epoch < mosaic.until_epoch):
            centre = int(height * (0.5 + down)), int(width * (0.5 + across))
            return [partial(_in_quadrant, centre, *quadrant) for quadrant in _QUADRANTS]
        return [lambda size: (height - (size[0] + 1) // 2, width - (size[1] + 1) // 2)]

    def _tile(self, row: int, frame: _TileFrame, data: bytes | None = None) -> _Tile:
        picture, (passes,) = self._tiles.open(row, frame, data)
        corner = frame.corner
        if not all(each.only_copies for each in passes):  # or else it is a whole tile from the cache
            corner = frame.shown_from
            for each in passes:
                picture = each(picture, frame.parameters[0])
        shapes = self._tiles.read_followers(row, frame.size).get(OBJECTS)
        return _Tile(picture.pixels, corner, _laid(shapes, frame, self._size) if isinstance(shapes, Shapes) else None)

    def _other_tiles(self, key: int, frames: list[_TileFrame]) -> list[_Tile]:
        """A bad one gives way to the next. It is reported when its own turn comes."""
        tiles: list[_Tile] = []
        indices = (keyed(np.arange(3, 3 + MOST_IN_A_ROW), key) % np.uint64(len(self._table))).astype(np.int64)
        for row in self._table.rows_at(indices).tolist():
            if len(tiles) == len(frames):
                break
            try:
                tiles.append(self._tile(row, frames[len(tiles)]))
            except Exception as error:
                raise_unless_bad_sample(error, self.column.name(row))
        return tiles


def _in_quadrant(centre: Corner, is_above: bool, is_left: bool, size: Size) -> Corner:
    return centre[0] - size[0] if is_above else centre[0], centre[1] - size[1] if is_left else centre[1]


def _laid(shapes: Shapes, tile: _TileFrame, canvas: Size) -> Shapes:
    (height, width), (top, left) = tile.resized, tile.corner
    matrix = [[width / shapes.size[1], 0, left], [0, height / shapes.size[0], top], [0, 0, 1]]
    return shapes.moved(Motion(How.WARP, np.array(matrix), canvas))
