"""The user's code for training samples, made fit for evaluation."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets.vision import StandardTransform

from datamodules.errors import OptionError
from datamodules.system.seeding import MustNotDraw, random_states_kept
from datamodules.table import Items
from datamodules.transforms.derive import as_callable, derive_eval_transform
from datamodules.transforms.evaluation import Framing
from datamodules.transforms.registry import Effect, op_of

_REMEDY = "Pass the augmentation as train_transform, give each split a dataset of its own, or set val_split=0."


def without_augmentation(items: Items) -> Items:
    """The transforms that a dataset holds lose their random steps, and any other random draw is an error."""
    source = _steadied(items.source, {}) if items.whole else items.source
    guarded = _Guarded(source, items.title)
    with random_states_kept():
        try:
            guarded[0]  # so that most mistakes show before training starts
        except OptionError:
            raise
        except Exception:
            pass  # loading will report it
    return replace(items, source=guarded)


def share_code(first: Items, second: Items) -> bool:
    """Whether one object makes the items of both, as it does for the subsets that `random_split` gives."""
    ones, others = ([each.function] if each.function else _makers(each.source) for each in (first, second))
    return any(one is other for one in ones for other in others)


def _makers(source: Any) -> list[Any]:
    if isinstance(source, ConcatDataset):
        return [maker for each in source.datasets for maker in _makers(each)]
    return _makers(source.dataset) if isinstance(source, Subset) else [source]


class _Guarded:
    def __init__(self, source: Any, title: str) -> None:
        self._source, self._get = source, MustNotDraw(source.__getitem__, title, _REMEDY)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, row: int) -> Any:
        return self._get(row)


def _steadied(data: Any, twins: dict[int, Any]) -> Any:
    if id(data) in twins:
        return twins[id(data)]
    if isinstance(data, np.ndarray | torch.Tensor):
        return data
    twin = twins[id(data)] = _copied(data)
    if isinstance(data, ConcatDataset):
        twin.datasets = [_steadied(each, twins) for each in data.datasets]
    for name, value in getattr(data, "__dict__", {}).items():
        if isinstance(value, Dataset) or (isinstance(data, Subset) and name == "dataset"):
            vars(twin)[name] = _steadied(value, twins)
        elif isinstance(value, StandardTransform):  # as torchvision's sets keep theirs a second time
            vars(twin)[name] = StandardTransform(_fixed(value.transform), value.target_transform)
        elif _is_transform(name, value):
            vars(twin)[name] = _fixed(value)
    return twin


def _fixed(transform: Any) -> Any:
    return None if transform is None else as_callable(derive_eval_transform(transform, Framing(), _REMEDY, guard=False))


def _copied(data: Any) -> Any:
    if not hasattr(type(data), "__getattr__"):
        return copy.copy(data)
    twin = object.__new__(type(data))  # copy would ask the empty twin, which forwards to what it has not yet
    vars(twin).update(vars(data))
    return twin


def _is_transform(name: str, value: Any) -> bool:
    """Under another name, a lone step may be there for its settings, so only a whole pipeline counts."""
    return op_of(value).effect is Effect.SEQUENCE or (name in ("transform", "transforms") and callable(value))
