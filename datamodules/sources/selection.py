"""The arguments that say which columns and rows of a source to use, and `filters` at work."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from datamodules.errors import DataError, OptionError, suggest
from datamodules.labels.raw_labels import NUMBER
from datamodules.sources import arrow
from datamodules.sources.naming import conventional, normalize_name
from datamodules.table import Column, Files, Values
from datamodules.table.columns import Arrow, Rows, is_text, without_dictionary
from datamodules.table.fields import IMAGE_FIELDS

Condition = tuple[str, str, Any]
_ROW = "number of the row"
_EXAMPLE = 'such as [("score", ">", 0.3)]'


@dataclass(frozen=True)
class Selection:
    """`columns`, `pattern` and `filters` are the user's. The `stored` fields are files or members, read when needed."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    pattern: str | None = None
    filters: Sequence[Any] | None = None
    stored: Collection[str] = IMAGE_FIELDS

    def kept_rows(self, columns: Mapping[str, Column], split: str, where: str) -> Rows | None:
        """None without filters. Data to test or predict on may lack all the columns that they name."""
        if not self.filters:
            return None
        alternatives = _alternatives(self.filters)
        operands = {name: value for each in alternatives for name, _, value in each}
        found = {name: self._array(name, columns) for name in operands}
        absent = [name for name, array in found.items() if array is None]
        if len(absent) == len(found) and split in ("test", "predict"):
            return None
        if absent:
            raise OptionError(f"{where} has no column {absent[0]!r} to filter by. {suggest(absent[0], columns)}")
        arrays = {name: _comparable(array, operands[name], f"{where}: {name!r}") for name, array in found.items()}
        table = pa.table(arrays | {_ROW: np.arange(len(next(iter(arrays.values()))))})
        try:
            return np.asarray(table.filter(pq.filters_to_expression(alternatives))[_ROW])
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise OptionError(f"filters={self.filters} does not suit {where}: {error}") from None

    def filtered(
        self, columns: dict[str, Column], names: Arrow, split: str, where: str
    ) -> tuple[dict[str, Column], Arrow]:
        """`names` are what the rows are called."""
        if (rows := self.kept_rows(columns, split, where)) is None:
            return columns, names
        if not len(rows):
            raise DataError(f"No row of {where} passes filters={self.filters}.")
        return {name: column.gather(rows) for name, column in columns.items()}, names.take(rows)

    def _array(self, name: str, columns: Mapping[str, Column]) -> Arrow | None:
        """A column goes by the source's name for it, or its field's, or a dotted path into it."""
        present = {normalize_name(each): column for each, column in columns.items()}
        mapped = (each for each, source in self.columns.items() if normalize_name(str(source)) == normalize_name(name))
        spellings = (*mapped, f"source_{name}", name, conventional(name) or name)
        column = next((present[key] for each in spellings if (key := normalize_name(each)) in present), None)
        if isinstance(column, Files):
            return column.paths
        if isinstance(column, Values):
            return column.array if type(column) is Values else arrow.to_arrow(column.take(np.arange(len(column))))
        head = name.partition(".")[0]
        if not isinstance(records := columns.get(head), Values):
            return None
        dug = arrow.to_arrow(arrow.dug(records.take(np.arange(len(records))), name, head))
        return dug if dug.null_count < len(dug) else None


def _alternatives(filters: Any) -> list[list[Condition]]:
    """All the conditions of one of these lists must hold."""

    def are_conditions(given: Any) -> bool:
        return isinstance(given, list | tuple) and all(
            isinstance(each, list | tuple) and len(each) == 3 and isinstance(each[1], str) for each in given
        )

    lists = [filters] if are_conditions(filters) else filters
    if not isinstance(lists, list | tuple) or not all(each and are_conditions(each) for each in lists):
        raise OptionError(f"filters must be a list of conditions, {_EXAMPLE}, not {filters!r}.")
    alternatives: list[list[Condition]] = [[] for _ in lists]
    for conditions, given in zip(alternatives, lists, strict=True):
        for name, operator, value in given:
            if operator in ("in", "not in") and not isinstance(value, list | tuple | set):
                raise OptionError(f"filters needs a list after {operator!r}, such as [{value!r}].")
            if operator == "not in":  # a blank is in no list, but it equals nothing either
                conditions.append((str(name), "!=", next(iter(value), "")))
            conditions.append((str(name), operator, value))
    return alternatives


def _comparable(array: Arrow, operand: Any, what: str) -> Arrow:
    """A CSV file's cells are text, so they take the type of what they are compared with. A blank passes no test."""
    array = without_dictionary(array)
    example = next(iter(operand), None) if isinstance(operand, list | tuple | set) else operand
    if pa.types.is_floating(array.type):
        return pc.if_else(pc.is_nan(array), None, array)
    if not is_text(array):
        return array
    cells = pc.utf8_trim_whitespace(array)
    if isinstance(example, bool):
        return pc.if_else(pc.equal(cells, ""), None, pc.is_in(pc.utf8_lower(cells), pa.array(["true", "1"])))
    if not isinstance(example, Real):
        return pc.if_else(pc.equal(cells, ""), None, cells)
    are_numbers = pc.match_substring_regex(cells, f"^({NUMBER.pattern})$")
    if not pc.any(are_numbers).as_py():
        raise OptionError(f"{what} holds text, such as {cells[0].as_py()!r}, but filters compares it with {example}.")
    return pc.if_else(are_numbers, cells, None).cast(pa.float64())
