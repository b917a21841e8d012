"""Data that is in Python already: datasets, lists and tensors."""

import copy
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from datamodules.errors import OptionError
from datamodules.labels import numbers_below
from datamodules.table import Arrays, Column, Items, Numbers, Stream, Table, Values, numbered
from datamodules.table.fields import ID, IMAGE, ITEM, LABEL
from datamodules.table.samples import member_names
from datamodules.transforms.registry import Effect, flatten, is_albumentations, op_of

_MOST_SPARSE_CLASSES = 100_000  # larger numbers than this, and than the count of samples, are not classes


def read_object(
    data: Any, split: str, transform: Any, shuffle_buffer: int, given_classes: Sequence[str] | None
) -> Table | Stream:
    """Tensors become columns, which are batched with no Python for each sample. All else is asked item by item."""
    kind = type(data).__name__
    if isinstance(data, DataLoader):
        raise OptionError(f"{split} is a DataLoader, which makes batches itself. Give its .dataset.")
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        if not isinstance(data, Iterable) or isinstance(data, Generator) or kind.endswith("iterator"):
            raise OptionError(f"{split} must be a dataset that can be read more than once, not a {kind}.")
        rows = partial(_stream_table, kind, split)
        return Stream(partial(_stream_items, data), rows, shuffle_buffer, rows([], []), sized_len(data))
    if isinstance(data, str) or not hasattr(data, "__len__"):
        raise OptionError(f"{split} must be a dataset with a length, tensors or a list, not a {kind}.")

    if isinstance(data, list | tuple) and data and isinstance(data[0], Dataset | DataLoader):
        raise OptionError(f"{split} is a list of datasets. Join them with ConcatDataset, or name each in a dict.")

    arrays = _arrays(data)
    if arrays and len({len(array) for array in arrays.values()}) > 1:
        raise OptionError(f"The {split} tensors differ in length: {[len(array) for array in arrays.values()]}.")
    count = len(next(iter(arrays.values())) if arrays else data)
    labels = arrays.get(LABEL) if arrays else _targets(data)
    classes = _classes(data, labels, count)
    columns: dict[str, Column] = {ID: numbered(f"{split}/", count)}
    if labels is not None and classes:
        labels = labels.astype(np.int64, copy=False) if labels.dtype.kind in "iu" and labels.ndim == 1 else labels
        columns[LABEL] = Numbers(labels)
    # The user's classes may be names for the items' bare numbers.
    own = given_classes if given_classes and not set(classes or ()) & set(given_classes) else classes
    if arrays is None:
        return Table(columns | {ITEM: Items(data, kind, classes=own, whole=True)}, classes)
    numbers: dict[str, Column] = {name: Numbers(array) for name, array in arrays.items()}
    numbers |= {LABEL: columns[LABEL]} if LABEL in columns else {}
    if transform is None:
        return Table({ID: columns[ID], **numbers}, classes)
    if (pixels := _as_pixels(arrays, transform)) is not None:
        return Table({ID: columns[ID], **numbers, IMAGE: Arrays(pixels, split, as_tensors=True)}, classes)
    return Table(columns | {ITEM: Items(_Zipped(data), "the tensors", classes=own, whole=True)}, classes)


def _classes(data: Any, labels: Any, count: int) -> list[str] | None:
    names = [str(name) for name in getattr(_innermost(data), "classes", None) or ()]
    if labels is None or labels.shape != (count,) or labels.dtype.kind not in "iu" or not count:
        return names or None
    if labels.min() < 0 or labels.max() >= max(count, _MOST_SPARSE_CLASSES, len(names)):
        return None
    return names if len(names) > labels.max() else numbers_below(int(labels.max()) + 1)


def tuple_fields(data: Any) -> tuple[str, ...] | str | None:
    """The fields of a sample of these tensors: a tuple's, a lone tensor's, or None for a dict."""
    if isinstance(data, Mapping):
        return None
    if isinstance(data, torch.Tensor | np.ndarray):
        return IMAGE
    return member_names(len(getattr(data, "tensors", data)))


def is_array_like(data: Any) -> bool:
    """Whether it could be one of the tensors in a dict of them, as opposed to a dataset."""
    if isinstance(data, list):
        return bool(data) and isinstance(data[0], Number | list | str)
    return isinstance(data, torch.Tensor | np.ndarray)


def _members(data: Any) -> dict[str, Any]:
    """The tensors by their fields' names; nothing if the data is not made of tensors."""
    if isinstance(data, Mapping):
        return dict(data) if all(isinstance(key, str) for key in data) else {}
    if isinstance(data, torch.Tensor | np.ndarray):
        return {IMAGE: data}
    members = data.tensors if type(data) is TensorDataset else data
    if isinstance(members, tuple) and members and isinstance(members[0], torch.Tensor | np.ndarray):
        return dict(zip(tuple_fields(data) or (), members, strict=True))
    return {}


def _arrays(data: Any) -> dict[str, Any] | None:
    members = _members(data)
    try:
        arrays = {name: np.asarray(each) for name, each in members.items()}
    except (TypeError, ValueError, RuntimeError):  # bfloat16, ragged lists, or tensors that are not on the CPU
        arrays = {}
    if arrays and all(each.ndim and each.dtype.kind in "biufc" for each in arrays.values()):
        return arrays
    if members and isinstance(data, Mapping | tuple):
        raise OptionError("A tuple or dict of data must hold CPU tensors of numbers. For samples, give a list.")
    return None


def _as_pixels(arrays: Mapping[str, Any], transform: Any) -> Any:
    """Bytes that the kernel can read, unless they have a partner, or the user's code would get another layout."""
    array = arrays.get(IMAGE)
    if array is None or array.dtype != np.uint8 or array.ndim not in (3, 4):
        return None
    if any(each.ndim > 2 for name, each in arrays.items() if name != IMAGE):
        return None
    if array.ndim == 4 and array.shape[1] in (1, 3):
        return np.moveaxis(array, 1, -1)
    is_known = is_albumentations(transform) or all(
        op_of(first).effect is not Effect.UNKNOWN for first in islice(flatten(transform), 1)
    )
    return array if is_known and (array.ndim == 3 or array.shape[3] in (1, 3)) else None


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
    """Samples of tensors or arrays, in the types that they were given in."""

    def __init__(self, data: Any) -> None:
        self._members, self._structure = _members(data), tuple_fields(data)

    def __len__(self) -> int:
        return len(next(iter(self._members.values())))

    def __getitem__(self, row: int) -> Any:
        # Copies, because a transform may work in place.
        values = {name: each[row] for name, each in self._members.items()}
        sample = {
            name: each.clone() if isinstance(each, torch.Tensor) else copy.copy(each) for name, each in values.items()
        }
        if isinstance(self._structure, str):
            return sample[self._structure]
        return sample if self._structure is None else tuple(sample.values())


def _stream_items(data: Any, seed: int, epoch: int) -> Any:
    if hasattr(data, "set_epoch"):
        data.set_epoch(epoch)
    return data


def _stream_table(title: str, split: str, items: list[Any], places: list[int]) -> Table:
    ids = [f"{split}/{place}" for place in places]
    return Table({ID: Values(pa.array(ids, pa.string())), ITEM: Items(items, title, ids.__getitem__, whole=True)})
