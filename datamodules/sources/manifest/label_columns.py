"""Several columns as one label: a flag for each class, or else numbers."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, suggest
from datamodules.options import LabelType
from datamodules.sources.naming import normalize_name
from datamodules.table import Column, MultiHot, Numbers, Values
from datamodules.table.fields import LABEL

Labelled = tuple[dict[str, Column], list[str] | None]  # the columns, and the classes


def with_label_of(
    columns: Mapping[str, Column], names: Sequence[str], label_type: LabelType | None, where: str
) -> Labelled:
    """The label takes the place of those columns."""
    present = {normalize_name(name): name for name in columns}
    if absent := [name for name in names if normalize_name(name) not in present]:
        raise DataError(f"{where} has no column {absent[0]!r} for the label. {suggest(absent[0], columns)}")
    sources = [present[normalize_name(name)] for name in names]
    values = np.stack([_numbers(columns[name], f"{where}: the column {name!r}") for name in sources], axis=1)
    rest = {name: column for name, column in columns.items() if name not in sources}
    are_flags = np.isin(values, (0, 1)).all() or np.isin(values, (-1, 1)).all()
    if label_type == "regression" or not (are_flags or label_type):
        return rest | {LABEL: Numbers(values)}, None
    if not are_flags:
        raise DataError(
            f'{where}: label_type="{label_type}" needs columns of 0 and 1. Leave it out to keep their numbers.'
        )
    flags = values == 1
    if label_type != "class":
        return rest | {LABEL: MultiHot.of_flags(flags)}, list(names)
    if len(others := np.flatnonzero(flags.sum(axis=1) != 1)):
        raise DataError(f'{where}: record {others[0] + 1} has not exactly one class. Set label_type="multilabel".')
    return rest | {LABEL: Numbers(flags.argmax(axis=1))}, list(names)


def _numbers(column: Column, what: str) -> np.ndarray[tuple[int], np.dtype[np.float32]]:
    try:
        values = np.asarray(column.array.cast(pa.float64()), np.float32) if isinstance(column, Values) else None
    except pa.ArrowException:
        values = None
    if values is None or not np.isfinite(values).all():
        raise DataError(f"{what} must have a number in every row, to be part of the label.")
    return values
