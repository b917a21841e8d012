"""A weight for each training sample, from the ways that users give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from datamodules.errors import OptionError, suggest
from datamodules.table import Table
from datamodules.table.columns import Rows

Weights = npt.NDArray[np.float64]


def balanced(table: Table) -> Weights:
    labels = _labels(table, 'sampler="balanced"')
    weights: Weights = 1 / np.bincount(labels)[labels]
    return weights


def sample_weights(given: Any, table: Table) -> Weights:
    try:
        weights = _per_sample(given, table)
    except (TypeError, ValueError) as error:
        raise (
            error if isinstance(error, OptionError) else OptionError(f"sample_weights must be numbers: {error}")
        ) from None
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise OptionError("sample_weights must be finite, none negative, and not all zero.")
    return weights


def _per_sample(given: Any, table: Table) -> Weights:
    classes = list(table.classes or ())
    if isinstance(given, str):
        if given not in table.columns:
            raise OptionError(f"sample_weights={given!r} is not a column. {suggest(given, table.columns)}")
        return np.array(table.take(given), np.float64)
    if isinstance(given, Mapping):
        labels, by_class = _labels(table, "A mapping of sample_weights"), np.ones(len(classes) + 1)
        for name, weight in given.items():
            if str(name) not in classes and name not in range(len(classes)):
                raise OptionError(f"sample_weights has {name!r}, which is not a class. {suggest(str(name), classes)}")
            by_class[classes.index(str(name)) if str(name) in classes else name] = weight
        return by_class[labels]
    weights = np.asarray(given, np.float64)
    before_split = len(next(iter(table.columns.values())))
    if weights.shape == (len(table),):
        return weights
    if weights.shape == (before_split,):
        return table.selected(weights)
    if weights.shape == (len(classes),):
        return weights[_labels(table, "A weight for each class")]
    raise OptionError(
        f"sample_weights has {weights.size} values. Give one for each of the {len(table)} training samples "
        f"({before_split} before the split), or for each of the {len(classes)} classes."
    )


def _labels(table: Table, needed_by: str) -> Rows:
    if (labels := table.strata) is None:
        raise OptionError(f"{needed_by} needs one class label for each sample, which this data has not.")
    return labels
