"""A manifest's column that says which split each row is in."""

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import DataError, summarize
from datamodules.sources.naming import normalize_name, split_named
from datamodules.table import Table, Values
from datamodules.table.columns import is_text, without_dictionary


def own_splits(table: Table) -> dict[str, Table]:
    """The rows of each split, if a column named "split" parts them."""
    name = next((name for name in table.columns if normalize_name(name) == "split"), None)
    if name is None or not isinstance(column := table.columns[name], Values):
        return {"train": table}
    array = without_dictionary(column.array)
    if not is_text(array):
        return {"train": table}
    written = pc.unique(array)
    splits = np.array([split_named(each or "") or "" for each in written.to_pylist()])
    if len(splits) == 1 and not splits[0]:
        return {"train": table}
    if not all(splits):
        raise DataError(
            f"The column {name!r} has {summarize(written.to_pylist())}, which are not all names of splits. "
            'Correct them, or set columns={"split": None} to use all the rows for training.'
        )
    codes = table.selected(np.asarray(pc.index_in(array, written)))
    return {split: table.select(np.flatnonzero((splits == split)[codes])) for split in dict.fromkeys(splits.tolist())}
