"""The reader for a program that starts with a Mosaic: it lays out the canvas from several rows."""

import numpy as np

from datamodules.decode.images import ImageFormat
from datamodules.decode.masks import MaskFormat
from datamodules.kernel.copying import filled, paste
from datamodules.kernel.picture import Picture, Pixels, Size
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

_Tile = tuple[Pixels, Shapes | None]  # resized, and its objects as they were before
_QUADRANTS = ((True, True), (True, False), (False, True), (False, False))  # whether above, and left of, the centre
_KEY = digest("mosaic")


def tile_program(mosaic: Mosaic, program: Program) -> Program:
    """Its one step is fixed, so the cache keeps the tiles ready to lay."""
    return Program.compile(Letterbox(mosaic.size, fill=None), program.kinds)


class MosaicReader(ImageReader):
    """`tiles` reads each row of the `table` under the `tiling` program."""

    def __init__(self, table: Table, tiles: ImageReader, tiling: Program, program: Program) -> None:
        super().__init__(tiles.column, Kind.IMAGE, program, ImageFormat(), MaskFormat())
        assert program.mosaic
        self._table, self._tiles, self._tiling, self._mosaic = table, tiles, tiling, program.mosaic

    @property
    def needs_each_sample(self) -> bool:
        return True

    def is_cached(self, row: int) -> bool:
        return self._tiles.is_cached(row)

    def open(self, row: int, frame: Frame, data: bytes | None = None) -> Opened:
        mosaic, (height, width) = self._mosaic, self._mosaic.size
        key = digest(_KEY, frame.seed)
        chance, down, across = (keyed(np.arange(3), key) / 2.0**64).tolist()
        # Each image is a tile of four samples in every pass.
        progress = frame.progress._replace(passes_left=len(_QUADRANTS) * frame.progress.passes_left)
        tiles = [self._tile(row, progress, data)]
        if chance < mosaic.p and (mosaic.until_epoch is None or frame.progress.epoch < mosaic.until_epoch):
            tiles += self._others(key, progress)
            y, x = int(height * (0.5 + down)), int(width * (0.5 + across))
            corners = [
                (y - pixels.shape[0] * is_above, x - pixels.shape[1] * is_left)
                for (pixels, _), (is_above, is_left) in zip(tiles, _QUADRANTS, strict=False)
            ]
        else:
            rows, columns = tiles[0][0].shape[:2]
            corners = [(height - (rows + 1) // 2, width - (columns + 1) // 2)]
        size = 2 * height, 2 * width
        placed = [(*tile, *corner) for tile, corner in zip(tiles, corners, strict=True)]
        objects = [_laid(shapes, pixels, top, left, size) for pixels, shapes, top, left in placed if shapes]
        frame.read_followers = lambda size: {OBJECTS: Shapes.joined(objects)} if objects else {}
        # Most recipes go on to show a third of the canvas, so only that part is laid.
        first, leftmost, last, rightmost = self.needed(frame, size)
        canvas = filled((last - first, rightmost - leftmost, 3), mosaic.fill)
        for pixels, _, top, left in placed:
            paste(canvas, pixels, top - first, left - leftmost)
        return Picture(canvas, size, 1, size, (first, leftmost)), self.passes

    def _tile(self, row: int, progress: Progress, data: bytes | None = None) -> _Tile:
        frame = Frame(self._tiling, 0, progress)
        picture, (passes,) = self._tiles.open(row, frame, data)
        for each in passes:
            picture = each(picture, frame.parameters[0]) if each.steps else picture
        shapes = self._tiles.read_followers(row, frame.size).get(OBJECTS)
        return picture.pixels, shapes if isinstance(shapes, Shapes) else None

    def _others(self, key: int, progress: Progress) -> list[_Tile]:
        """A bad one gives way to the next. It is reported when its own turn comes."""
        tiles: list[_Tile] = []
        indices = (keyed(np.arange(3, 3 + MOST_IN_A_ROW), key) % np.uint64(len(self._table))).astype(np.int64)
        for row in self._table.rows_at(indices).tolist():
            try:
                tiles.append(self._tile(row, progress))
            except Exception as error:
                raise_unless_bad_sample(error, self.column.name(row))
            if len(tiles) == len(_QUADRANTS) - 1:
                break
        return tiles


def _laid(shapes: Shapes, tile: Pixels, top: int, left: int, size: Size) -> Shapes:
    matrix = [[tile.shape[1] / shapes.size[1], 0, left], [0, tile.shape[0] / shapes.size[0], top], [0, 0, 1]]
    return shapes.moved(Motion(How.WARP, np.array(matrix), size))
