"""Labels as a source wrote them, turned into class indices, multi-hot rows or regression targets."""

import ast
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, OptionError, some
from datamodules.fields import LABEL, composed
from datamodules.options import LabelType
from datamodules.skipped import Skipped
from datamodules.table import Column, JsonValues, MultiHot, Numbers, Table, Values
from datamodules.table.columns import Rows

MAX_CLASS_INDEX = 10_000_000
_PART = 1 << 20

_WHOLE = re.compile(r"[+-]?[0-9]+(\.0*)?")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WITH_COMMA = re.compile(r"[+-]?[0-9.]+,[0-9.,]+")
_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "-", "?")

Label = str | tuple[str, ...] | None


class _Distinct(NamedTuple):
    """A column as its distinct labels, and which of them each row has."""

    labels: list[Label]
    codes: Rows


def encode(
    tables: Mapping[str, Table], classes: Sequence[str] | None, label_type: LabelType | None, skipped: Skipped
) -> dict[str, Table]:
    """The tables with one class map for all, in each table's `classes`."""
    raw = {split: column for split, table in tables.items() if isinstance(column := table.columns.get(LABEL), Values)}
    own = max((table.classes for table in tables.values() if table.classes is not None), key=len, default=None)
    if (
        own is not None
        and classes is not None
        and list(own) == _numbers_below(len(own))
        and not set(own) <= set(classes)
    ):
        tables, own = {split: replace(table, classes=classes[: len(own)]) for split, table in tables.items()}, classes
    encoded = {split: renumber(table, own) if own and split not in raw else table for split, table in tables.items()}
    if raw:
        columns = _without_no_numbers({split: _distinct(column, label_type) for split, column in raw.items()})
        for split in list(columns):
            encoded[split] = _labelled_rows(tables[split], split, columns[split], skipped)
            if LABEL not in encoded[split].columns:
                del columns[split]
        if columns:
            made, own = _encode(columns, own or classes, label_type)
            encoded |= {split: encoded[split].with_column(LABEL, column) for split, column in made.items()}
    if classes is None or own is None:
        return {split: replace(table, classes=own or classes) for split, table in encoded.items()}
    return {split: renumber(replace(table, classes=own), classes) for split, table in encoded.items()}


def renumber(table: Table, classes: Sequence[str]) -> Table:
    """The table under another order of class names, which must have all of its own."""
    column = table.columns.get(LABEL)
    if column is None or table.classes is None or list(table.classes) == list(classes):
        return replace(table, classes=classes)
    index = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in table.classes if name not in index]:
        raise OptionError(f"The data has {some(unknown)}, which is not among the classes {some(classes)}.")
    numbers = np.array([index[name] for name in table.classes])
    if isinstance(column, MultiHot):
        column = MultiHot(column.bounds, numbers[column.indices], len(classes))
    elif isinstance(column, Numbers):
        column = Numbers(numbers[column.array])
    return replace(table.with_column(LABEL, column), classes=classes)


def sorted_names(names: Iterable[str]) -> list[str]:
    """By value if all are digits, else as text."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def _distinct(column: Values, label_type: LabelType | None) -> _Distinct:
    array = column.array
    if isinstance(column, JsonValues) or pa.types.is_nested(array.type):
        values, codes = column.take(np.arange(len(column))), np.arange(len(column))
    else:
        array = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
        distinct = pc.unique(array)
        values, codes = distinct.to_pylist(), np.empty(len(array), np.int32)
        for start in range(0, len(array), _PART):  # Arrow would keep the memory of one large result
            codes[start : start + _PART] = pc.index_in(array.slice(start, _PART), distinct)
    labels = [_label(value) for value in values]
    if label_type == "multilabel":
        separator = r"[,;|]" if any(re.search(r"[,;|]", each) for each in labels if isinstance(each, str)) else r"\s"
        labels = [each if isinstance(each, tuple) else _label(re.split(separator, each or "")) for each in labels]
    return _Distinct(labels, codes)


def _label(value: Any) -> Label:
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value):
        try:
            value = ast.literal_eval(value.strip())  # a list, as pandas writes one into a CSV file
        except (SyntaxError, ValueError):
            return str(value).strip()
    if isinstance(value, list):
        return tuple(name for each in value if (name := composed(str(each).strip())))
    if isinstance(value, dict):
        raise DataError(f"A label is a name, a number or a list, not {value!r}. Map another column to 'label'.")
    return None if value is None else composed(str(value).strip()) or None


def _without_no_numbers(columns: dict[str, _Distinct]) -> dict[str, _Distinct]:
    """Among numbers, "NA" and its like mean that the label is missing; among names they are names."""
    texts = {label for column in columns.values() for label in column.labels if isinstance(label, str)}
    blanks = {text for text in texts if text.lower() in _NO_NUMBER}
    if blanks == texts or not all(_NUMBER.fullmatch(text) for text in texts - blanks):
        return columns
    return {
        split: _Distinct([None if label in blanks else label for label in labels], codes)
        for split, (labels, codes) in columns.items()
    }


def _labelled_rows(table: Table, split: str, column: _Distinct, skipped: Skipped) -> Table:
    if None not in column.labels and column.labels != ["-1"]:
        return table
    missing = table.selected(np.array([label in (None, "-1") for label in column.labels])[column.codes])
    if (missing.all() and split != "train") or split == "predict":
        return table.with_column(LABEL, None)
    missing = table.selected(np.array([label is None for label in column.labels])[column.codes])
    for index in np.flatnonzero(missing).tolist():
        skipped.reject(table.id(index), f"{table.where(index)}: the label is missing")
    return table.select(np.flatnonzero(~missing))


def _encode(
    columns: dict[str, _Distinct], classes: Sequence[str] | None, label_type: LabelType | None
) -> tuple[dict[str, Column], Sequence[str] | None]:
    labels = [label for column in columns.values() for label in column.labels if label is not None]
    names = {split: {name for label in column.labels for name in _names(label)} for split, column in columns.items()}
    listed = any(isinstance(label, tuple) for label in labels)
    if listed and label_type == "class":
        raise OptionError('label_type="class" needs one label to a sample, but the labels are lists.')
    if label_type == "regression" or (
        not label_type and not classes and _are_measurements(set().union(*names.values()))
    ):
        return {split: _floats(column) for split, column in columns.items()}, None
    if flags := listed and _are_flags(labels):
        return {split: _floats(column) for split, column in columns.items()}, classes or _numbers_below(flags)
    index, classes = _class_map(names, classes)
    made: dict[str, Column] = {}
    for split, (distinct, codes) in columns.items():
        numbers = [[index[name] for name in _names(label)] for label in distinct]
        if listed:
            rows = pa.array(numbers, pa.large_list(pa.int64())).take(codes)
            made[split] = MultiHot(rows.offsets.to_numpy(), rows.values.to_numpy(), len(classes))
        else:
            made[split] = Numbers(np.array([each[0] if each else 0 for each in numbers], np.int64)[codes])
    return made, classes


def _names(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label or ()


def _numbers_below(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _are_measurements(names: set[str]) -> bool:
    fractions = sorted(name for name in names if _NUMBER.fullmatch(name) and not _WHOLE.fullmatch(name))
    commas = sorted(name for name in names if _WITH_COMMA.fullmatch(name))
    words = sorted(name for name in names if not _NUMBER.fullmatch(name))
    if commas and commas == words:
        raise DataError(
            f"The label {commas[0]!r} could be a decimal number or a list. "
            'Set label_type="regression" or "multilabel", or write it with a point.'
        )
    if fractions and words:
        raise DataError(
            f"The labels mix numbers, such as {fractions[0]}, with text, such as {words[0]!r}. "
            'Correct them, or set label_type="class" if all are names.'
        )
    return bool(fractions)


def _are_flags(labels: Sequence[Label]) -> int:
    """The number of classes if the lists are multi-hot already, else 0. Lists of indices would ascend."""
    lists = [_names(label) for label in labels]
    only_flags = all(name in ("0", "1") for each in lists for name in each)
    as_flags = only_flags and len(set(map(len, lists))) == 1 and any(list(each) != sorted(set(each)) for each in lists)
    return len(lists[0]) if as_flags else 0


def _floats(column: _Distinct) -> Numbers:
    shape = next(np.shape(label) for label in column.labels if label is not None)
    values = np.zeros((len(column.labels), *shape), np.float32)
    for index, label in enumerate(column.labels):
        try:
            if label is not None:
                values[index] = np.reshape([float(name.replace(",", ".")) for name in _names(label)], shape)
        except ValueError:
            raise DataError(f"The label {label!r} is not a number, or not as many numbers as the others.") from None
    return Numbers(values[column.codes])


def _class_map(names: dict[str, set[str]], classes: Sequence[str] | None) -> tuple[dict[str, int], Sequence[str]]:
    everywhere = set().union(*names.values())
    if classes is not None and everywhere <= set(classes):
        return {name: number for number, name in enumerate(classes)}, classes
    if everywhere and all(_WHOLE.fullmatch(name) for name in everywhere):
        index = {name: int(name.partition(".")[0]) for name in everywhere}
        limit = MAX_CLASS_INDEX if classes is None else len(classes)
        if strays := sorted(value for value in index.values() if not 0 <= value < limit):
            raise DataError(
                f"The label {strays[0]} cannot be a class index, which runs from 0 to {limit - 1}. "
                'List the values in classes=, or set label_type="regression".'
            )
        ordered = classes or _numbers_below(max(index.values()) + 1)
    elif classes is not None:
        raise DataError(f"The data has {some(sorted(everywhere - set(classes)))}, which is not among {some(classes)}.")
    else:
        ordered = sorted_names(everywhere)
        index = {name: number for number, name in enumerate(ordered)}
        _check_spelling(ordered)
    if classes is None:
        check_all_trained({split: {ordered[index[name]] for name in each} for split, each in names.items()})
    return index, ordered


def _check_spelling(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if twin != name and len(name) > 1:
            raise DataError(
                f"The labels {twin!r} and {name!r} differ only in letter case or the like. "
                "Spell them alike, or list both in classes= if they are different classes."
            )


def check_all_trained(names: Mapping[str, set[str]]) -> None:
    for split, present in names.items():
        if untrained := sorted(present - names.get("train", present)):
            raise DataError(
                f"The {split} split has the class {some(untrained)}, which train has not. "
                "Correct the name, add training samples, or list all the classes in classes=."
            )
