"""The sample table, which every source makes and everything else reads: columns, and no object per row."""

from datamodules.table.columns import Column, Items, JsonValues, MultiHot, Numbers, Values
from datamodules.table.images import Arrays, Embedded, Files, ImageColumn
from datamodules.table.spans import Spans
from datamodules.table.stream import Stream
from datamodules.table.table import Table, concatenate, numbered, unique_ids

__all__ = [
    "Arrays",
    "Column",
    "Embedded",
    "Files",
    "ImageColumn",
    "Items",
    "JsonValues",
    "MultiHot",
    "Numbers",
    "Spans",
    "Stream",
    "Table",
    "Values",
    "concatenate",
    "numbered",
    "unique_ids",
]
