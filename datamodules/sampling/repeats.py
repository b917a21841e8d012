"""How often each training sample comes in an epoch."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from datamodules.errors import OptionError, suggest
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.fields import ID

MOST_SAMPLES = 1 << 30  # in an epoch


def repeat_counts(given: Any, table: Table) -> Rows:
    """From one count for all, the name of a column, or a count for each class or folder that is not to have 1."""
    if isinstance(given, Integral):
        counts = np.full(len(table), given, np.float64)
    elif isinstance(given, Mapping):
        counts = _by_name(given, table)
    elif given in table.columns:
        try:
            counts = np.array(table.take(given), np.float64)
        except (TypeError, ValueError) as error:
            raise OptionError(f"The column {given!r} must hold numbers of repeats: {error}") from None
    else:
        raise OptionError(f"repeats={given!r} is not a column. {suggest(str(given), table.columns)}")
    if len(wrong := np.flatnonzero(~(counts >= 0) | (counts != counts.round()))):
        raise OptionError(f"repeats must be whole numbers from 0 up, but {table.id(wrong[0])} has {counts[wrong[0]]}.")
    if not 0 < counts.sum() <= MOST_SAMPLES:
        raise OptionError(f"repeats must give an epoch from 1 to {MOST_SAMPLES:,} samples, not {counts.sum():,.0f}.")
    return counts.astype(np.int64)


def _by_name(given: Mapping[Any, Any], table: Table) -> Any:
    counts, labels, classes = np.ones(len(table)), table.class_indices, list(table.classes or ())
    folders, folder_of = np.unique([f"/{id.rpartition('/')[0]}/" for id in table.take(ID)], return_inverse=True)
    for name, count in sorted(given.items(), key=lambda item: len(str(item[0]))):  # so "a/b" overrides "a"
        if labels is not None and str(name) in classes:
            members = labels == classes.index(str(name))
        else:
            members = (np.char.find(folders, f"/{str(name).strip('/')}/") >= 0)[folder_of]
        if not members.any():
            known = [*classes, *(each.strip("/") for each in folders.tolist())]
            raise OptionError(f"repeats has {name!r}, which is no class or folder. {suggest(str(name), known)}")
        counts[members] = count
    return counts
