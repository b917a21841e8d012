"""Manifests that are Python objects already: DataFrames, Arrow tables, dicts and lists."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.sources.arrow import to_arrow
from datamodules.sources.naming import conventional, is_image_name
from datamodules.table.fields import IMAGE


def is_frame(given: Any) -> bool:
    """pandas, Polars and Arrow all have this method."""
    return hasattr(given, "__arrow_c_stream__")


def is_in_memory(given: Any, image_column: object = None) -> bool:
    """As opposed to the locations of files, or a dict of named sets."""
    if isinstance(given, Mapping):
        return any(key == image_column or conventional(str(key)) == IMAGE or is_image_name(str(key)) for key in given)
    if isinstance(given, list | tuple) and given:
        return not isinstance(given[0], str | os.PathLike) or is_image_name(os.fspath(given[0]))
    return is_frame(given)


def as_table(frame: Any) -> pa.Table:
    if not hasattr(frame, "reset_index"):
        return pa.table(frame)
    frame = frame.reset_index(drop=not any(frame.index.names))
    return pa.table({str(name): _column(values) for name, values in frame.items()})


def _column(values: Any) -> pa.Array:
    if values.dtype != object:
        return pa.array(values, from_pandas=True)
    return to_arrow(as_document(values.tolist()))


def as_document(value: Any) -> Any:
    """In the types that JSON has."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): as_document(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        return as_document(value.tolist())
    if isinstance(value, list | tuple | range):
        return [as_document(each) for each in value]
    if isinstance(value, float) and np.isnan(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
