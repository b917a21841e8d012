"""Finding the fields that hold places on the image, which no crop or flip may leave behind."""

import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from torchvision import tv_tensors

from datamodules.errors import OptionError, suggest
from datamodules.labels.raw_labels import NUMBER
from datamodules.sources.naming import coordinates_named, other_axis, snake_case
from datamodules.table import ImageColumn, Table
from datamodules.table.columns import Tensors
from datamodules.table.fields import ID, IMAGE, ITEM, LABEL, Kind

T = TypeVar("T")

_ROWS_TO_LOOK_AT, _MEMBERS_TO_LOOK_AT = 200, 4
_MOST_COORDINATES = 6  # of one point or box, with a class and a score


def with_kinds(tables: Mapping[T, Table], given: Mapping[str, str]) -> dict[T, Table]:
    """The tables with the kinds that the user gives, and with the coordinates that their first rows show."""
    names = {name for table in tables.values() for leaf in table.leaves.values() for name in leaf.columns}
    unknown = sorted(given.keys() - names)
    if unknown and ITEM not in names:  # what an item holds is not known yet
        raise OptionError(f"kinds has {unknown[0]!r}, which is not a field. {suggest(unknown[0], names)}")
    kinds = {name: Kind(kind) for name, kind in given.items()}
    return {split: _with_kinds(table, kinds) for split, table in tables.items()}


def _with_kinds(table: Table, given: Mapping[str, Kind]) -> Table:
    if table.parts:
        return replace(table, parts={prefix: _with_kinds(part, given) for prefix, part in table.parts.items()})
    for name, field in table.fields.items():
        if name in given and given[name].is_stored and not isinstance(field.column, ImageColumn | Tensors):
            raise OptionError(f"kinds cannot make a {given[name].value} of {name!r}, which is not a column of files.")
        if name in given and name in table.images and not given[name].is_stored:
            raise OptionError(f"kinds cannot make a {given[name].value} of {name!r}, which is a column of images.")
    framed = [name for name in table.stored if given.get(name) is not Kind.ARRAY]
    framed += [name for name, kind in given.items() if kind.follows and name in table.columns]
    if framed and IMAGE not in table.columns:
        raise OptionError(f"The {framed[0]} must lie on one image, but the samples have none, or several.")
    values = {
        name: field.column
        for name, field in table.fields.items()
        if field.kind is Kind.VALUE and name not in (ID, ITEM, *table.kinds, *given)
    }
    count = min(_ROWS_TO_LOOK_AT, len(table.columns[ID]))
    rows = np.linspace(0, len(table.columns[ID]) - 1, count).astype(np.int64)
    # Of binary members, only the name can tell.
    taken = {name: [b""] * count if isinstance(each, ImageColumn) else each.take(rows) for name, each in values.items()}
    found: dict[str, Kind] = {}
    for at in range(count if taken else 0):
        found |= coordinates_in({name: each[at] for name, each in taken.items()})
    return replace(table, kinds={**found, **table.kinds, **given})


def coordinates_in(fields: Mapping[Any, Any]) -> dict[Any, Kind]:
    """The fields of one sample that hold coordinates, by their names or their shapes. Torchvision's types move."""
    found = {name: kind for name, value in fields.items() if (kind := _kind_of(str(name), value))}
    numbers = {snake_case(str(name)): name for name, value in fields.items() if _is_number(value)}
    for spelt, name in numbers.items():
        if (partner := other_axis(spelt)) in numbers:
            found |= {name: Kind.POINTS, numbers[str(partner)]: Kind.POINTS}
    return found


def _kind_of(name: str, value: Any) -> Kind | None:
    if isinstance(value, tv_tensors.TVTensor) or value is None:
        return None
    if (named := coordinates_named(name)) and _has_several_numbers(value):
        return named
    if isinstance(value, Mapping):
        return next(iter(coordinates_in(value).values()), None)
    if isinstance(value, np.ndarray | torch.Tensor):
        return _kind_of_rows(value.shape[1]) if value.ndim == 2 else None
    if not isinstance(value, list | tuple):
        return None
    for member in value[:_MEMBERS_TO_LOOK_AT]:
        is_row = isinstance(member, list | tuple) and all(isinstance(each, Real) for each in member)
        if kind := _kind_of_rows(len(member)) if is_row else _kind_of("", member):
            return kind
    return None


def _kind_of_rows(width: int) -> Kind | None:
    if not 2 <= width <= _MOST_COORDINATES:
        return None
    return Kind.POINTS if width < 4 else Kind.BOXES


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(NUMBER.fullmatch(value.strip()))
    return isinstance(value, Real) or (isinstance(value, np.ndarray | torch.Tensor) and not value.ndim)


def _has_several_numbers(value: Any) -> bool:
    if isinstance(value, str):  # as a CSV cell has them
        return len(re.findall(r"(?<![\w.])-?\d+\.?\d*(?![\w.])", value)) > 1
    if isinstance(value, Mapping | list | tuple):
        members = list(value.values()) if isinstance(value, Mapping) else value
        return sum(map(_is_number, members)) > 1 or any(map(_has_several_numbers, members[:_MEMBERS_TO_LOOK_AT]))
    if isinstance(value, tv_tensors.TVTensor):
        return False
    return isinstance(value, bytes) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0)


def may_be_place(label: Any) -> bool:
    """Whether a label has several numbers that are neither flags nor probabilities. They could be a point or a box."""
    if isinstance(label, list | tuple) and all(isinstance(each, Real) for each in label):
        label = np.array(label)
    if not isinstance(label, np.ndarray | torch.Tensor) or isinstance(label, tv_tensors.TVTensor):
        return False
    if label.ndim != 1 or len(label) < 2 or bool(((label == 0) | (label == 1)).all()):
        return False
    return len(label) == 2 or abs(float(label.sum()) - 1) > 1e-4


def labels_may_be_places(table: Table) -> bool:
    if LABEL not in table.columns or LABEL in table.kinds or table.classes is not None:
        return False
    column = table.columns[LABEL]
    return any(map(may_be_place, column.take(np.arange(min(_ROWS_TO_LOOK_AT, len(column))))))
