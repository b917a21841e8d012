"""Looking at a table's images before any is loaded: their sizes, and whether masks hold class ids."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from datamodules.decode.images import image_size
from datamodules.decode.masks import MaskFormat
from datamodules.errors import DataError, OptionError
from datamodules.kernel.picture import Size
from datamodules.loading.items import ItemReader
from datamodules.system.progress import track
from datamodules.system.seeding import random_states_kept, reseed
from datamodules.table import Arrays, ImageColumn, Table
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE, Kind
from datamodules.table.skipped import raise_unless_bad_sample

_HEADER_BYTES = 16 << 10
_SIZES_TO_LOOK_AT = 16
_MASKS_TO_JUDGE, _MASKS_TO_LOOK_AT = 32, 1000  # most may be empty, as in medical sets
_UNKNOWN = (1, 1)  # a bad file counts as square, and loading reports it


def image_sizes(table: Table) -> Rows:
    """The height and width of each sample's image."""
    chunks = np.array_split(table.rows_at(np.arange(len(table))), -(-len(table) // 256))
    if table.items is not None:  # the user's code need not suit threads, and may draw
        with random_states_kept():
            reseed(0)
            read = partial(_sizes_of, ItemReader(table).image_size, table.items.name)
            return np.concatenate(list(track(map(read, chunks), "Reading image sizes", len(chunks))))
    if (column := table.images.get(IMAGE)) is None:
        raise OptionError("buckets needs images, which this data has not.")
    with ThreadPoolExecutor(8) as pool:  # storage may be slow to answer
        sizes = pool.map(partial(_sizes_of, partial(_stored_size, column), column.name), chunks)
        return np.concatenate(list(track(sizes, "Reading image sizes", len(chunks))))


def common_size(table: Table) -> Size | None:
    """The size of the images, if a sample of them agree on one."""
    some = table.select(np.linspace(0, len(table) - 1, _SIZES_TO_LOOK_AT).astype(np.int64))
    sizes = {(height, width) for height, width in image_sizes(some).tolist()} - {_UNKNOWN}
    return sizes.pop() if len(sizes) == 1 else None


def _sizes_of(size_of: Callable[[int], Size], name: Callable[[int], str], rows: Rows) -> Rows:
    sizes = np.full((len(rows), 2), _UNKNOWN, np.int64)
    for size, row in zip(sizes, rows.tolist(), strict=True):
        try:
            size[:] = size_of(row)
        except Exception as error:
            raise_unless_bad_sample(error, name(row))
    return sizes


def _stored_size(column: ImageColumn, row: int) -> Size:
    if isinstance(column, Arrays):
        return column.pixels.shape[1], column.pixels.shape[2]
    try:
        return image_size(column.read(row, _HEADER_BYTES))
    except (OSError, ValueError, SyntaxError):  # the header may be longer
        return image_size(column.read(row))


def check_masks(table: Table, mask_format: MaskFormat) -> None:
    """Black-and-white masks would train on nothing but background, with their objects ignored."""
    for name, column in table.images.items():
        if (
            table.fields[name].kind is Kind.MASK
            and not mask_format.ids
            and _are_black_and_white(table, column, mask_format)
        ):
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
