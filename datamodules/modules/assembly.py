"""From a split's table and the options to its dataset, and the order to go through it in."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from datamodules.decode.images import image_size
from datamodules.decode.masks import MaskFormat
from datamodules.errors import DataError, OptionError
from datamodules.kernel.passes import Form
from datamodules.kernel.picture import Size
from datamodules.loading.items import ItemSamples
from datamodules.loading.read_ahead import blocks_of
from datamodules.loading.samples import Samples, TableSamples
from datamodules.loading.shaping import Shaping
from datamodules.options import Options, height_and_width
from datamodules.sampling.buckets import default_buckets, nearest_buckets
from datamodules.sampling.order import Order
from datamodules.sampling.torch_sampler import TorchSampler
from datamodules.sampling.weights import balanced, sample_weights
from datamodules.system.optional import require
from datamodules.system.progress import track
from datamodules.table import Arrays, ImageColumn, Items, Table
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE, LABEL, MASK, TEXT
from datamodules.transforms.pipeline import Pipeline, cover

log = logging.getLogger(__name__)

_HEADER_BYTES = 16 << 10
_SIZES_TO_LOOK_AT = 16
_MASKS_TO_JUDGE, _MASKS_TO_LOOK_AT = 32, 1000  # most may be empty, as in medical sets


def shaping(options: Options, table: Table, split: str, custom: tuple[str, ...] | str | None) -> Shaping:
    """`custom` is the module's own `as_tuple`."""
    as_tuple: Any = options.as_tuple
    if as_tuple == "auto":
        as_tuple = None if options.rename else custom  # a tuple has no keys to rename
    elif isinstance(as_tuple, str):
        as_tuple = (as_tuple,)
    if split == "predict" and isinstance(as_tuple, list | tuple) and LABEL not in table.columns:
        as_tuple = tuple(name for name in as_tuple if name != LABEL)
    if (options.prompt_dropout or options.tokenizer is not None) and TEXT not in table.columns and split == "train":
        raise OptionError("prompt_dropout and tokenizer need a text field, which this data has not.")
    tokenizer = options.tokenizer
    if isinstance(tokenizer, str):
        tokenizer = require("transformers", "tokenizer").AutoTokenizer.from_pretrained(tokenizer)
    dropout = options.prompt_dropout if split == "train" else 0.0
    rename = dict(options.rename or {})
    if len(keys := [rename.get(name, name) for name in table.columns]) != len(set(keys)):
        raise OptionError(f"rename={rename} gives two fields one key.")
    return Shaping(as_tuple, rename, options.target_transform, options.sample_transform, dropout, tokenizer)


def samples(options: Options, table: Table, shaped: Shaping, transform: Any, usual_size: Size, takes: Form) -> Samples:
    if any(isinstance(column, Items) for column in table.columns.values()):
        if options.buckets:
            raise OptionError("buckets needs image files, whose sizes it reads from their headers.")
        return ItemSamples(table, shaped, transform)
    mask_format = MaskFormat.of(options.mask_values, options.ignore_index)
    if MASK in table.images and not mask_format.ids:
        _check_masks(table, mask_format)
    pipeline = partial(Pipeline.of, transform, table.images, options.ignore_index, takes)
    if not options.buckets:
        return TableSamples(table, shaped, (pipeline(),), mask_format)
    if pipeline().recipes[IMAGE].fixed_size:
        raise OptionError("With buckets, the bucket decides each image's size: take the resize out of the transform.")
    if blocks_of(table) or not len(table):
        raise OptionError("buckets needs local data of a known length, because it reads every image's header.")
    shapes = (
        default_buckets(usual_size) if options.buckets is True else [height_and_width(each) for each in options.buckets]
    )
    buckets = [shape for shape in shapes if shape]
    bucket_of = nearest_buckets(_image_sizes(table), buckets)
    return TableSamples(table, shaped, tuple(pipeline(cover(size)) for size in buckets), mask_format, bucket_of)


def order(options: Options, dataset: Samples, training: bool) -> Order:
    table = dataset.table
    plain = Order(len(table), bucket_of=getattr(dataset, "bucket_of", None), blocks=blocks_of(table))
    if not training:
        return plain
    if options.drop_last and plain.bucket_of is not None:
        counts = np.bincount(plain.bucket_of)
        if never := counts[counts < options.batch_size].sum():
            log.warning("drop_last=True leaves out %d samples in every epoch: their buckets fill no batch.", never)
    if options.sample_weights is not None:
        return replace(plain, shuffle=True, weights=sample_weights(options.sample_weights, table))
    if isinstance(options.sampler, str):
        return replace(plain, shuffle=True, weights=balanced(table))
    if options.sampler is None:
        return replace(plain, shuffle=options.shuffle)
    if plain.blocks:
        raise OptionError(
            "A sampler of your own would read remote data at random. Use sample_weights, or copy it here."
        )
    return replace(plain, draw=TorchSampler(options.sampler, dataset))


def common_size(table: Table) -> Size | None:
    """The size of the images, if a sample of them agree on one."""
    rows = table.rows_at(np.linspace(0, len(table) - 1, _SIZES_TO_LOOK_AT).astype(np.int64))
    column = table.images[IMAGE]
    found = np.array([column.pixels.shape[1:3]]) if isinstance(column, Arrays) else _sizes_of(column, rows)
    sizes = {(height, width) for height, width in found.tolist()} - {(1, 1)}
    return sizes.pop() if len(sizes) == 1 else None


def _check_masks(table: Table, mask_format: MaskFormat) -> None:
    """Black-and-white masks would train on nothing but background, with their objects ignored."""
    counts, judged = np.zeros(256, np.int64), 0
    chosen = np.random.default_rng(0).choice(len(table), min(len(table), _MASKS_TO_LOOK_AT), replace=False)
    for row in table.rows_at(chosen).tolist():
        with suppress(OSError, ValueError, SyntaxError):  # loading will report it
            if (ids := mask_format.decode(table.images[MASK].read(row)).pixels[..., 0]).any():
                counts, judged = counts + np.bincount(ids.ravel(), minlength=256), judged + 1
        if judged == _MASKS_TO_JUDGE:
            break
    between = counts[1:255]
    # Smoothed edges leave many other values, each on few pixels.
    if counts[255] and (not between.any() or (np.count_nonzero(between) > 16 and between.max() < counts[255] / 20)):
        raise DataError(
            f"Masks such as {table.images[MASK].name(0)} are black and white, and 255 is not a class id. "
            "Set mask_values={0: 0, 255: 1}, or {0: 0, 255: 255} if 255 does mean ignore."
        )


def _image_sizes(table: Table) -> Rows:
    rows = np.array_split(table.rows_at(np.arange(len(table))), -(-len(table) // 256))
    read = partial(_sizes_of, table.images[IMAGE])
    with ThreadPoolExecutor(8) as pool:  # storage may be slow to answer
        return np.concatenate(list(track(pool.map(read, rows), "Reading image sizes", len(rows))))


def _sizes_of(column: ImageColumn, rows: Rows) -> Rows:
    sizes = np.ones((len(rows), 2), np.int64)  # a bad file counts as square, and loading reports it
    for size, row in zip(sizes, rows.tolist(), strict=True):
        for limit in (_HEADER_BYTES, None):
            with suppress(Exception):
                size[:] = image_size(column.read(row, limit))
                break
    return sizes
