"""Looking at a table's images before any is loaded: their sizes, their depth, and whether masks hold class ids."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL import Image

from datamodules.decode.arrays import decode_array
from datamodules.decode.images import ImageFormat, image_size, open_image
from datamodules.decode.levels import declared_white, is_deep
from datamodules.decode.masks import MaskFormat
from datamodules.decode.orientation import upright_size
from datamodules.errors import DataError, OptionError
from datamodules.kernel.picture import Size
from datamodules.loading.items import ItemReader
from datamodules.system.progress import track
from datamodules.system.seeding import random_states_kept, reseed
from datamodules.table import Arrays, ImageColumn, Table
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE, Kind
from datamodules.table.remote import RemoteColumn
from datamodules.table.skipped import raise_unless_bad_sample

_HEADER_BYTES = 16 << 10
_SIZES_TO_LOOK_AT = 16
_MASKS_TO_JUDGE, _MASKS_TO_LOOK_AT = 32, 1000  # most may be empty, as in medical sets
_FEW_OF_SIXTEEN_BITS = 14
_SHALLOW = (".jpg", ".jpeg", ".webp")
_UNKNOWN = (1, 1)  # a bad file counts as square, and loading reports it


def image_sizes(table: Table, format: ImageFormat) -> Rows:
    """The height and width of each sample's image."""
    chunks = np.array_split(table.rows_at(np.arange(len(table))), -(-len(table) // 256))
    if table.items is not None:  # the user's code need not suit threads, and may draw
        with random_states_kept():
            reseed(0)
            read = partial(_sizes_of, ItemReader(table).image_size, table.items.name)
            return np.concatenate(list(track(map(read, chunks), "Reading image sizes", len(chunks))))
    if (column := table.images.get(IMAGE)) is None:
        raise OptionError("buckets needs one image to a sample, or else an array, which this data has not.")
    return sizes_in(column, table.rows_at(np.arange(len(table))), format)


def sizes_in(column: ImageColumn, rows: Rows, format: ImageFormat) -> Rows:
    if isinstance(column, RemoteColumn) and len(rows) > _SIZES_TO_LOOK_AT:
        shapes = column.shapes()[rows].astype(np.int64)
        turned = [
            each for each in np.unique(shapes[:, 2]).tolist() if format.turns and upright_size(1, 2, each) != (1, 2)
        ]
        return np.maximum(np.where(np.isin(shapes[:, 2:], turned), shapes[:, [1, 0]], shapes[:, :2]), _UNKNOWN)
    chunks = np.array_split(rows, max(1, -(-len(rows) // 256)))
    with ThreadPoolExecutor(8) as pool:  # storage may be slow to answer
        sizes = pool.map(partial(_sizes_of, partial(_stored_size, column, format), column.name), chunks)
        return np.concatenate(list(track(sizes, "Reading image sizes", len(chunks))))


def array_shapes(table: Table) -> list[tuple[int, ...]]:
    """Of each sample's first array."""
    name = next(name for name, kind in table.kinds.items() if kind is Kind.ARRAY)
    column = table.columns[name]

    def shape(row: int) -> tuple[int, ...]:
        if not isinstance(column, ImageColumn):
            return tuple(column.take(np.array([row]))[0].shape)
        try:
            return tuple(decode_array(column.read(row), name).shape)
        except Exception as error:
            raise_unless_bad_sample(error, column.name(row))  # loading will report it
            return ()

    with ThreadPoolExecutor(8) as pool:
        return list(track(pool.map(shape, table.rows_at(np.arange(len(table))).tolist()), "Reading shapes", len(table)))


def common_size(table: Table, format: ImageFormat) -> Size | None:
    """The size of the images, if a sample of them agree on one."""
    some = table.select(np.linspace(0, len(table) - 1, _SIZES_TO_LOOK_AT).astype(np.int64))
    sizes = {(height, width) for height, width in image_sizes(some, format).tolist()} - {_UNKNOWN}
    return sizes.pop() if len(sizes) == 1 else None


def _sizes_of(size_of: Callable[[int], Size], name: Callable[[int], str], rows: Rows) -> Rows:
    sizes = np.full((len(rows), 2), _UNKNOWN, np.int64)
    for size, row in zip(sizes, rows.tolist(), strict=True):
        try:
            size[:] = size_of(row)
        except Exception as error:
            raise_unless_bad_sample(error, name(row))
    return sizes


def _stored_size(column: ImageColumn, format: ImageFormat, row: int) -> Size:
    if isinstance(column, Arrays):
        return column.pixels.shape[1], column.pixels.shape[2]
    try:
        return image_size(column.read(row, _HEADER_BYTES), format)
    except (OSError, ValueError, SyntaxError):  # the header may be longer
        return image_size(column.read(row), format)


def _opened_while(
    table: Table, column: ImageColumn, is_wanted: Callable[[Image.Image], bool]
) -> Iterator[tuple[int, Image.Image]]:
    """A sample of the column's images, with their rows, up to the first that is not wanted."""
    chosen = np.unique(np.linspace(0, len(table) - 1, _MASKS_TO_JUDGE).astype(np.int64)) if len(table) else np.arange(0)
    if not isinstance(column, Arrays):
        for row in table.rows_at(chosen).tolist():
            if any(suffix in column.name(row).partition(" (")[0].lower() for suffix in _SHALLOW):
                return
            try:
                if not is_wanted(image := open_image(column.read(row))):
                    return
                image.load()
            except Exception as error:
                raise_unless_bad_sample(error, column.name(row))  # loading will report it
            else:
                yield row, image


def check_depth(table: Table, format: ImageFormat) -> None:
    """A camera's 12 bits, in a file of 16, would come out almost black."""
    for name, column in table.images.items():
        if format.pixel_range or table.fields[name].kind is Kind.MASK or isinstance(column, RemoteColumn):
            continue
        deep = _opened_while(table, column, lambda image: is_deep(image) and declared_white(image) == 65535)
        brightest, row = max(((int(np.asarray(image).max()), row) for row, image in deep), default=(0, 0))
        if 0 < brightest < 1 << _FEW_OF_SIXTEEN_BITS:
            white = (1 << max(8, brightest.bit_length())) - 1
            raise DataError(
                f"Images such as {column.name(row)} have 16 bits but reach only {brightest}, so they would be dark. "
                f"Give their black and white, as in pixel_range=(0, {white}), or (0, 65535) if they are meant to be."
            )


def _check_palettes(table: Table, masks: ImageColumn) -> None:
    """A palette that was made for each mask alone numbers the same colour differently."""
    first_use: dict[tuple[int, ...], tuple[int, int]] = {}  # of each colour: its number, and the row
    for row, mask in _opened_while(table, masks, lambda image: image.mode == "P"):
        palette, used = mask.getpalette() or [], np.unique(np.asarray(mask)).tolist()
        colours = [tuple(palette[3 * number : 3 * number + 3]) for number in used]
        for number, colour in zip(used, colours, strict=True):
            before, other = first_use.setdefault(colour, (number, row))
            # A palette may well have one colour for several numbers, if it has it for both of these.
            if before != number and tuple(palette[3 * before : 3 * before + 3]) != colour:
                example = [",".join(map(str, each)) for each in sorted(first_use.keys() | set(colours))]
                raise DataError(
                    f"The masks' palettes disagree: {colour} is number {before} in {masks.name(other)}, and "
                    f"{number} in {masks.name(row)}. List the classes' colours in order, as in "
                    f"mask_values={example[:20]}."
                )


def check_masks(table: Table, mask_format: MaskFormat) -> None:
    """Black-and-white masks would train on nothing but background, with their objects ignored."""
    for name, column in table.images.items():
        if table.fields[name].kind is not Kind.MASK or mask_format.ids:
            continue
        _check_palettes(table, column)
        if _are_black_and_white(table, column, mask_format):
            raise DataError(
                f"Masks such as {column.name(0)} are black and white, and 255 is not a class id. "
                "Set mask_values={0: 0, 255: 1}, or {0: 0, 255: 255} if 255 does mean ignore."
            )


def _are_black_and_white(table: Table, masks: ImageColumn, mask_format: MaskFormat) -> bool:
    counts, judged = np.zeros(256, np.int64), 0
    chosen = np.random.default_rng(0).choice(len(table), min(len(table), _MASKS_TO_LOOK_AT), replace=False)
    for row in table.rows_at(chosen).tolist():
        try:
            ids = mask_format.decode(masks.read(row)).pixels[..., 0]
        except Exception as error:
            raise_unless_bad_sample(error, masks.name(row))  # loading will report it
            continue
        if ids.any():
            counts, judged = counts + np.bincount(ids.ravel(), minlength=256), judged + 1
        if judged == _MASKS_TO_JUDGE:
            break
    between = counts[1:255]
    # Smoothed edges leave many other values, each on few pixels.
    is_smoothed = np.count_nonzero(between) > 16 and between.max() < counts[255] / 20
    return bool(counts[255] and (not between.any() or is_smoothed))
