"""Manifests that are Python objects already: DataFrames, Arrow tables, dicts and lists."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, OptionError
from datamodules.sources.arrow import columns_in, to_arrow
from datamodules.sources.naming import conventional, is_image_name, names_of
from datamodules.table.fields import IMAGE, IMAGES, MESSAGES


def is_frame(given: Any) -> bool:
    """pandas, Polars and Arrow all have this method. A frame whose columns are only numbered is a list of rows."""
    columns = getattr(given, "column_names", getattr(given, "columns", ()))
    return hasattr(given, "__arrow_c_stream__") and any(isinstance(name, str) for name in columns)


def is_in_memory(given: Any, columns: Mapping[str, Any] | None = None) -> bool:
    """As opposed to the locations of files, or a dict of named sets."""
    if isinstance(given, Mapping):
        mapped = {name for each in (columns or {}).values() for name in columns_in(str(each))}
        mapped |= {IMAGES, *names_of(MESSAGES)[:2]}
        return any(key in mapped or conventional(str(key)) == IMAGE or is_image_name(str(key)) for key in given)
    if isinstance(given, list | tuple) and given:
        return not isinstance(given[0], str | os.PathLike) or is_image_name(os.fspath(given[0]))
    if isinstance(given, Iterator) or type(given).__module__.startswith("datasets."):
        remedy = "Make a list of it" if isinstance(given, Iterator) else "Give it to HuggingFaceDataModule"
        raise OptionError(f"A {type(given).__name__} cannot be a manifest. {remedy}.")
    return hasattr(given, "__arrow_c_stream__") or isinstance(given, np.ndarray)


def as_records(given: Any, columns: Mapping[str, Any]) -> Any:
    """A dict of columns under the user's own names has no other sign that it is one."""
    document = as_document(given)
    if not isinstance(document, dict) or not any(
        name in document for each in columns.values() for name in columns_in(str(each))
    ):
        return document
    is_columns = (
        all(isinstance(each, list) for each in document.values()) and len(set(map(len, document.values()))) == 1
    )
    return (
        [dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)]
        if is_columns
        else document
    )


def as_table(frame: Any) -> pa.Table:
    if not hasattr(frame, "reset_index"):
        return pa.table(frame)
    if not frame.columns.is_unique:
        raise DataError(
            f"The DataFrame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}. Keep one."
        )
    frame = frame.reset_index(drop=not any(frame.index.names))
    return pa.table({str(name): _column(values) for name, values in frame.items()})


def _column(values: Any) -> pa.Array:
    if str(values.dtype) == "category" and values.cat.categories.dtype.name.startswith("interval"):  # from `cut`
        values = values.cat.rename_categories(str)
    if values.dtype != object:
        return pa.array(values, from_pandas=True)
    return to_arrow(as_document(values.tolist()))


def as_document(value: Any) -> Any:
    """In the types that JSON has."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_document(each) for key, each in value.items()}
    if hasattr(value, "to_numpy") or hasattr(value, "tolist"):
        return as_document(np.asarray(value).tolist())
    if isinstance(value, list | tuple | range):
        return [as_document(each) for each in value]
    if isinstance(value, float) and np.isnan(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
