"""A user's training dataset made fit for evaluation, for a split that is taken from it."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets.vision import StandardTransform

from datamodules.errors import OptionError, summarize
from datamodules.system.seeding import draws_at_random
from datamodules.transforms.albumentations import is_albumentations
from datamodules.transforms.default_recipes import DefaultRecipe
from datamodules.transforms.derive import Given
from datamodules.transforms.recognise import known_name

log = logging.getLogger(__name__)

_REMEDY = "Pass the augmentation as train_transform, give each split a dataset, or set val_split=0."


def without_augmentation(data: Any) -> Any:
    """A copy whose transforms are rid of their random steps."""
    unknown: set[str] = set()
    twin = _steadied(data, unknown, {})
    if len(twin) and draws_at_random(lambda: twin[0]):
        draws = f"{type(data).__name__} draws random numbers"
        if unknown:
            raise OptionError(
                f"Evaluation would be augmented: {draws}, and its transform has {summarize(sorted(unknown))}. {_REMEDY}"
            )
        # It may be making its samples up, as toy datasets do.
        log.warning("%s in __getitem__. If that augments, evaluation is augmented too. %s", draws, _REMEDY)
    return twin


def _steadied(data: Any, unknown: set[str], twins: dict[int, Any]) -> Any:
    """Adds the names of the steps that it cannot judge to `unknown`."""
    if id(data) in twins:
        return twins[id(data)]
    if isinstance(data, np.ndarray | torch.Tensor):
        return data
    twin = twins[id(data)] = _copied(data)
    if isinstance(data, ConcatDataset):
        twin.datasets = [_steadied(each, unknown, twins) for each in data.datasets]
    for name, value in getattr(data, "__dict__", {}).items():
        if isinstance(value, Dataset) or (isinstance(data, Subset) and name == "dataset"):
            vars(twin)[name] = _steadied(value, unknown, twins)
        elif _is_transform(name, value):
            wrapped = isinstance(value, StandardTransform)  # as torchvision's sets keep theirs a second time
            given = Given.of(value.transform if wrapped else value)
            steady = given.without_chance(DefaultRecipe.centre, keep_unknown=True)
            vars(twin)[name] = StandardTransform(steady, value.target_transform) if wrapped else steady
            unknown.update(given.unknown)
    return twin


def _copied(data: Any) -> Any:
    if not hasattr(type(data), "__getattr__"):
        return copy.copy(data)
    twin = object.__new__(type(data))  # copy would ask the empty twin, which forwards to what it has not yet
    vars(twin).update(vars(data))
    return twin


def _is_transform(name: str, value: Any) -> bool:
    """Under another name, a lone step may be there for its settings, so only a whole pipeline counts."""
    is_pipeline = type(value).__name__ == "Compose" and bool(known_name(value) or is_albumentations(value))
    return is_pipeline or (name in ("transform", "transforms") and callable(value))
