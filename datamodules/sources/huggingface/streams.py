"""Streams of the `datasets` library."""

import io
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from datamodules import labels
from datamodules.errors import DataError, OptionError, summarize
from datamodules.options import LabelType
from datamodules.sources import arrow, naming
from datamodules.sources.huggingface.datasets import class_names
from datamodules.sources.selection import Selection
from datamodules.sources.text import ENCODING, prompt_text
from datamodules.system.hashing import digest
from datamodules.system.seeding import random_states_kept
from datamodules.table import Numbers, Stream, Table, Values
from datamodules.table.columns import is_text
from datamodules.table.fields import IMAGE, LABEL, TEXT
from datamodules.table.skipped import Skipped

log = logging.getLogger(__name__)

# The library's steps that give the same rows in whatever order the shards come.
_ORDER_FREE = frozenset(
    "ExamplesIterable ArrowExamplesIterable RebatchedArrowExamplesIterable SelectColumnsIterable "
    "FormattedExamplesIterable MappedExamplesIterable FilteredExamplesIterable BufferShuffledExamplesIterable "
    "InterleavedShardsExamplesIterable VerticallyConcatenatedMultiSourcesExamplesIterable".split()
)


def read_stream(
    dataset: Any,
    split: str,
    selection: Selection,
    classes: Sequence[str] | None,
    label_type: LabelType | None,
    buffer: int,
) -> Stream:
    features = dataset.features
    dataset = (dataset.decode(False) if features else dataset).with_format(None)
    where, columns = f"The {split} stream", selection.columns
    if selection.prompts is not None:
        raise OptionError("A stream has one text to a row, so it takes no list of prompts. Add one with its map.")
    if selection.may_drop_rows(features or ()):
        dataset = dataset.filter(partial(_pass, selection, split, where), batched=True)
    with random_states_kept():
        first = next(iter(dataset), None)
    if first is None:
        raise DataError(f"The {split} stream is empty.")
    arrays = arrow.with_derived({name: _array([value]) for name, value in first.items()}, columns.values())
    sources = selection.assign(arrays, naming.for_split(columns, arrays, split), where)
    if not selection.has_samples(sources):
        raise DataError(
            f"{where} has no column that is plainly the image, among {summarize(arrays, 20)}. Set columns=."
        )
    if IMAGE in sources and isinstance(first.get(sources[IMAGE]), torch.Tensor | np.ndarray | list):
        raise OptionError(f"{where} has arrays for images. Transform them in train_transform instead of in its map.")
    own = class_names(features, sources)
    if split != "train" and LABEL in sources and arrays[sources[LABEL]][0].as_py() in (None, -1):
        del sources[LABEL]
    log.info("%s has %s.", where, naming.describe(sources))
    table = _Tables(sources, split, own, classes, label_type, selection.stored)
    shuffles_shards = buffer > 0 and _is_order_free(getattr(dataset, "_ex_iterable", None))
    return Stream(partial(_items, dataset, shuffles_shards), table, buffer, table([first], [0]).select(np.arange(0)))


def _pass(selection: Selection, split: str, where: str, batch: Mapping[str, list[Any]]) -> list[bool]:
    columns = {name: arrow.column_of(name, _array(values), where, "", ()) for name, values in batch.items()}
    kept, rows = selection.kept_rows(columns, split, where), np.arange(len(next(iter(columns.values()))))
    passing: list[bool] = np.isin(rows, rows if kept is None else kept).tolist()
    return passing


def _is_order_free(step: Any) -> bool:
    """Under `skip` or a filter by index, another order of shards would pick other rows, such as validation's."""
    inner = [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    by_place = getattr(step, "with_indices", False)
    return type(step).__name__ in _ORDER_FREE and not by_place and all(map(_is_order_free, inner))


def _items(dataset: Any, shuffles_shards: bool, seed: int, epoch: int) -> Any:
    # Shards change places, and our own buffer mixes their rows.
    return dataset.shuffle(digest(seed, epoch) >> 32, buffer_size=1) if shuffles_shards else dataset


def _values(items: list[Any], name: str, field: str) -> list[Any]:
    """The library gives a shard's member as bytes unless it knows the suffix, as it does not know ".caption"."""
    head = name if name in items[0] else name.partition(".")[0]
    values = [item[head] for item in items]
    if head != name:
        return arrow.dug(values, name, head)
    if field in (TEXT, LABEL) and isinstance(values[0], bytes):
        return [each and prompt_text(each.decode(ENCODING), name) for each in values]
    return values


def _array(values: list[Any]) -> pa.Array:
    first = next((each for each in values if each is not None and not (isinstance(each, list) and not each)), None)
    if isinstance(first, Image.Image):
        return pa.array([value and _encoded(value) for value in values], pa.large_binary())
    if isinstance(first, dict) and first.keys() == {"bytes", "path"}:
        return pa.array(values, pa.struct({"bytes": pa.large_binary(), "path": pa.string()}))
    if isinstance(first, list) and isinstance(first[0], Image.Image | dict) and arrow.holds_images(_array(first)):
        bounds = np.cumsum([0, *(len(each or ()) for each in values)])
        return pa.LargeListArray.from_arrays(bounds, _array([image for each in values for image in each or ()]))
    return arrow.to_arrow([each.tolist() if isinstance(each, torch.Tensor | np.ndarray) else each for each in values])


def _encoded(image: Image.Image) -> bytes:
    out = io.BytesIO()
    image.save(out, "TIFF")  # holds every mode, and takes no time to compress
    return out.getvalue()


@dataclass(frozen=True)
class _Tables:
    """Makes a table of a few items. `own` are the dataset's class names, and `classes` the user's."""

    sources: Mapping[str, str]
    split: str
    own: Sequence[str] | None
    classes: Sequence[str] | None
    label_type: LabelType | None
    stored: Collection[str]

    def __call__(self, items: list[Any], places: list[int]) -> Table:
        where = f"The {self.split} stream from item {places[0]}"
        arrays = {field: _array(_values(items, name, field)) for field, name in self.sources.items()}
        made = arrow.columns_of(arrays, where, os.getcwd(), self.stored, always_lists=True)
        if isinstance(texts := made.get(TEXT), Values) and not is_text(texts.array):
            raise OptionError("A stream has one text to a row. Pick one from each list with the dataset's map.")
        table = arrow.sample_table(made, pa.array([f"{self.split}/{place}" for place in places]), self.own)
        if (
            self.own
            or self.classes
            or self.label_type == "regression"
            or not isinstance(column := made.get(LABEL), Values)
        ):
            return labels.encode({self.split: table}, self.classes, self.label_type, Skipped())[self.split]
        # A stream's classes cannot be counted beforehand, but numbers need no map.
        values = np.array(column.array.to_pylist())
        if column.array.null_count:
            raise DataError(f"{where} has a sample without a label. Take such rows out with the dataset's filter.")
        if values.dtype.kind not in "biuf" or self.label_type == "multilabel":
            raise OptionError(f"{where} needs all its classes listed in classes=.")
        return table.with_column(LABEL, Numbers(values.astype(np.float32 if values.dtype.kind == "f" else np.int64)))
