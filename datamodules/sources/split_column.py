"""The column that says which split each row is in."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, OptionError, summarize
from datamodules.sources.naming import is_split_column, normalize_name, split_named, splits_meant
from datamodules.table import JsonValues, Table, Values
from datamodules.table.columns import Arrow, without_dictionary
from datamodules.table.fields import ID, LABEL, TEXT
from datamodules.table.split import Role

_REMEDY = 'set columns={"split": None} to use all the rows'
_CELLS_TO_LOOK_AT, _MOST_SPLITS = 100, 6


def with_own_splits(
    tables: Mapping[str, Table],
    columns: Mapping[str, Any],
    split_values: Mapping[Any, str] | None,
    others: Collection[str],
) -> dict[str, Table]:
    """With the rows of train that a column holds out. `others` are the splits that were given other data."""
    if columns.get("split", "") is None:
        return dict(tables)
    tables = {split: _own_rows(table, split, split_values) for split, table in tables.items()}
    if "train" not in tables:
        return tables
    own = _own_splits(tables["train"], split_values)
    if twice := [Role.of(split) for split in others if Role.of(split) in own]:
        raise DataError(
            f"The split column of train has {twice[0]} rows, but {twice[0]} has data of its own. "
            f'Leave {twice[0]}= out, or set columns={{"split": None}} to use all the rows for training.'
        )
    return {split: table for split, table in tables.items() if split != "train"} | own


def _own_rows(table: Table, split: str, split_values: Mapping[Any, str] | None) -> Table:
    """Of data that was given for val or test, but has the rows of several splits."""
    if Role.of(split) not in (Role.VAL, Role.TEST) or all(normalize_name(name) != "split" for name in table.columns):
        return table
    own = _own_splits(table, split_values)
    if len(own) > 1 and Role.of(split) not in own:
        raise DataError(f"The {split} data has rows of {summarize(own)}. Pick one with filters=, or {_REMEDY}.")
    return table if len(own) == 1 else own[Role.of(split)]


def _own_splits(table: Table, split_values: Mapping[Any, str] | None) -> dict[str, Table]:
    """The rows of each split, if a column named "split" parts them."""
    name = next((name for name in table.columns if normalize_name(name) == "split"), None)
    if name is None or not isinstance(column := table.columns[name], Values) or pa.types.is_nested(column.array.type):
        if split_values:
            raise OptionError('split_values needs a split column. Name it, as in columns={"split": "part"}.')
        _check_no_other(table)
        return {"train": table}
    array = without_dictionary(column.array)
    written = pc.unique(array)
    values = type(column)(written).take(np.arange(len(written)))
    if len(values) == 1 and not split_named(str(values[0])) and not split_values:
        return {"train": table}
    split_of = splits_meant(values, split_values, "The split column", _REMEDY)
    splits = np.array([split_of[value] for value in values])
    codes = table.selected(np.asarray(pc.index_in(array, written)))
    return {split: table.select(np.flatnonzero((splits == split)[codes])) for split in dict.fromkeys(splits.tolist())}


def _check_no_other(table: Table) -> None:
    """Rows that a column of another name holds out would be trained on."""
    for name, column in table.columns.items():
        if name in (ID, LABEL, TEXT) or not isinstance(column, Values):
            continue
        if isinstance(column, JsonValues) or pa.types.is_struct(column.array.type):
            _check_no_key(name, column)
            continue
        if pa.types.is_nested(column.array.type) or len(_distinct(column.array[:_CELLS_TO_LOOK_AT])) > _MOST_SPLITS:
            continue
        values = _distinct(column.array)
        splits = [split_named(each) if isinstance(each, str) else None for each in values[:_MOST_SPLITS]]
        if 1 < len(values) <= _MOST_SPLITS and (is_split_column(name) or all(splits) or "train" in splits):
            more = "" if all(splits) else " and split_values="
            raise DataError(
                f"The column {name!r} has {summarize(values)}, so it seems to name the splits. "
                f'Use it with columns={{"split": "{name}"}}{more}, or {_REMEDY}.'
            )


def _check_no_key(name: str, records: Values) -> None:
    some = records.take(np.unique(np.linspace(0, len(records) - 1, _CELLS_TO_LOOK_AT).astype(np.int64)))
    written = {
        (key, split)
        for record in some
        for key, value in (record.items() if isinstance(record, dict) else ())
        if normalize_name(key) == "split" and (split := split_named(str(value)))
    }
    if len(written) > 1:
        raise DataError(
            f'The records of {name!r} name splits. Use those with columns={{"split": "{name}.{min(written)[0]}"}}, '
            f"or {_REMEDY}."
        )


def _distinct(array: Arrow) -> list[Any]:
    """One more than the splits that there can be is enough."""
    values: list[Any] = pc.unique(without_dictionary(array))[: _MOST_SPLITS + 1].to_pylist()
    return values
