"""Data that is in Python already: datasets, lists and tensors."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from datamodules.errors import OptionError
from datamodules.fields import ID, IMAGE, ITEM, LABEL
from datamodules.table import Arrays, Column, Items, Numbers, Stream, Table, Values, numbered

_MOST_SPARSE_CLASSES = 100_000  # larger numbers than this, and than the count of samples, are not classes


def read_object(data: Any, split: str, transformed: bool, shuffle_buffer: int) -> Table | Stream:
    """Tensors become columns, which are batched with no Python for each sample. All else is asked item by item."""
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        if not isinstance(data, Iterable) or iter(data) is data:
            raise OptionError(
                f"{split} must be a dataset that can be read more than once, not a {type(data).__name__}."
            )
        rows = partial(_stream_table, type(data).__name__, split)
        return Stream(partial(_stream_items, data), rows, shuffle_buffer, rows([], []))
    if isinstance(data, str) or not hasattr(data, "__len__"):
        raise OptionError(f"{split} must be a dataset with a length, tensors or a list, not a {type(data).__name__}.")

    columns: dict[str, Column]
    if (arrays := _arrays(data)) is None:
        columns, labels = {ITEM: Items(data, type(data).__name__)}, _targets(data)
    else:
        if len({len(array) for array in arrays.values()}) > 1:
            raise OptionError(f"The {split} tensors differ in length: {[len(array) for array in arrays.values()]}.")
        columns, labels = {name: Numbers(array) for name, array in arrays.items()}, arrays.get(LABEL)
        if transformed and IMAGE in arrays and (pixels := _as_pixels(arrays[IMAGE])) is not None:
            columns[IMAGE] = Arrays(pixels, split)
        elif transformed:
            columns = {ITEM: Items(_Zipped(arrays, tuple_fields(data)), "the tensors")}
    count = len(next(iter(columns.values())))
    table = Table({ID: numbered(f"{split}/", count), **columns})
    if labels is None or labels.shape != (count,) or labels.dtype.kind not in "iu" or not count:
        return table
    if labels.min() < 0 or labels.max() >= max(count, _MOST_SPARSE_CLASSES):
        return table
    names = [str(name) for name in getattr(_innermost(data), "classes", ())]
    classes = names if len(names) > labels.max() else [str(number) for number in range(int(labels.max()) + 1)]
    return Table({LABEL: Numbers(labels), **table.columns}, classes)


def tuple_fields(data: Any) -> tuple[str, ...] | str | None:
    """The fields of a sample of these tensors: a tuple's, a lone tensor's, or None for a dict."""
    if isinstance(data, Mapping):
        return None
    if isinstance(data, torch.Tensor | np.ndarray):
        return IMAGE
    count = len(getattr(data, "tensors", data))
    return (IMAGE, LABEL, *map(str, range(2, count)))[:count]


def _arrays(data: Any) -> dict[str, Any] | None:
    if isinstance(data, Mapping) and all(isinstance(key, str) for key in data):
        named = dict(data)
    elif isinstance(data, torch.Tensor | np.ndarray):
        named = {IMAGE: data}
    elif isinstance(data, tuple) or type(data) is TensorDataset:
        named = dict(zip(tuple_fields(data) or (), data if isinstance(data, tuple) else data.tensors, strict=True))
    else:
        return None
    try:
        arrays = {name: np.asarray(each) for name, each in named.items() if isinstance(each, torch.Tensor | np.ndarray)}
    except (TypeError, RuntimeError):  # bfloat16, or tensors that are not on the CPU
        arrays = {}
    if (
        named
        and len(arrays) == len(named)
        and all(each.ndim and each.dtype.kind in "biufc" for each in arrays.values())
    ):
        return arrays
    if isinstance(data, Mapping):
        raise OptionError("A dict of data needs the keys 0 to n - 1, or else a CPU tensor of numbers under each name.")
    return None


def _as_pixels(array: Any) -> Any:
    if array.dtype != np.uint8 or array.ndim not in (3, 4):
        return None
    if array.ndim == 4 and array.shape[1] in (1, 3):
        return np.moveaxis(array, 1, -1)
    return array if array.ndim == 3 or array.shape[3] in (1, 3) else None


def _innermost(data: Any) -> Any:
    return _innermost(data.dataset) if isinstance(data, Subset) else data


def _targets(data: Any) -> Any:
    """The labels that torchvision's datasets list, unless a transform changes them."""
    if isinstance(data, Subset):
        labels = _targets(data.dataset)
        return None if labels is None else labels[np.asarray(data.indices)]
    targets = getattr(data, "targets", None)
    if targets is None or getattr(data, "target_transform", None) or len(targets) != len(data) or np.ndim(targets[0]):
        return None
    return np.asarray(targets)


class _Zipped:
    def __init__(self, arrays: Mapping[str, Any], structure: tuple[str, ...] | str | None) -> None:
        self._arrays, self._structure = arrays, structure

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def __getitem__(self, row: int) -> Any:
        sample = {name: torch.tensor(array[row]) for name, array in self._arrays.items()}
        if isinstance(self._structure, str):
            return sample[self._structure]
        return sample if self._structure is None else tuple(sample.values())


def _stream_items(data: Any, seed: int, epoch: int) -> Any:
    if hasattr(data, "set_epoch"):
        data.set_epoch(epoch)
    return data


def _stream_table(title: str, split: str, items: list[Any], places: list[int]) -> Table:
    ids = [f"{split}/{place}" for place in places]
    return Table({ID: Values(pa.array(ids, pa.string())), ITEM: Items(items, title, ids.__getitem__)})
