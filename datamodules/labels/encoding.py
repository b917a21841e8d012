"""Encoding the label columns of all splits alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, OptionError
from datamodules.labels import raw_labels
from datamodules.labels.classes import class_map, numbers_below, renumber
from datamodules.labels.raw_labels import RawLabels, names_in
from datamodules.options import LabelType
from datamodules.table import Column, MultiHot, Numbers, Table, Values
from datamodules.table.columns import ClassIndices
from datamodules.table.fields import LABEL
from datamodules.table.skipped import Skipped


def encode(
    tables: Mapping[str, Table], classes: Sequence[str] | None, label_type: LabelType | None, skipped: Skipped
) -> dict[str, Table]:
    """The tables with one class map for all, in each table's `classes`."""
    if label_type in ("regression", "multilabel"):
        tables = {split: _retyped(table, label_type) for split, table in tables.items()}
        classes = None if label_type == "regression" else classes  # it may have picked class folders
    own = max((table.classes for table in tables.values() if table.classes is not None), key=len, default=None)
    if own and classes and list(own) == numbers_below(len(own)) and not set(own) & set(classes):
        # The source has only numbers, and the user names them.
        if len(classes) < len(own):
            raise OptionError(f"classes has {len(classes)} names, but the labels go up to {own[-1]}.")
        tables, own = {split: replace(table, classes=classes) for split, table in tables.items()}, classes
    encoded = {split: renumber(table, own) if own else table for split, table in tables.items()}

    raw = {
        split: RawLabels.of(column, label_type, own or classes or ())
        for split, table in tables.items()
        if isinstance(column := table.columns.get(LABEL), Values)
    }
    blanks = raw_labels.blanks_among(set().union(*(column.names for column in raw.values())))
    raw = {split: column.without(blanks) for split, column in raw.items()}
    encoded |= {split: _labelled_rows(tables[split], split, column, skipped) for split, column in raw.items()}
    if raw := {split: column for split, column in raw.items() if LABEL in encoded[split].columns}:
        made, own = _encode(raw, own or classes, label_type)
        encoded |= {split: encoded[split].with_column(LABEL, column) for split, column in made.items()}
    encoded = {split: replace(table, classes=own or classes) for split, table in encoded.items()}
    return {split: renumber(table, classes) if classes else table for split, table in encoded.items()}


def _retyped(table: Table, label_type: LabelType) -> Table:
    """Where the source has classes, their names are what the labels say, as those of folders named by age do."""
    column, names = table.columns.get(LABEL), table.classes
    if names is None:
        return table
    if table.items is not None and table.items.whole:
        raise OptionError(f"label_type={label_type!r} cannot change a dataset's own labels. Use target_transform.")
    reads_names = label_type == "regression" or any(re.search("[,;|]", name) for name in names)
    if not isinstance(column, Numbers) or table.class_indices is None:
        return replace(table, classes=None) if column is None and reads_names else table
    if reads_names:
        return replace(table.with_column(LABEL, Values(pa.array(names).take(column.array))), classes=None)
    return table.with_column(LABEL, MultiHot(np.arange(len(column) + 1), column.array, len(names)))


def _labelled_rows(table: Table, split: str, column: RawLabels, skipped: Skipped) -> Table:
    """Test sets whose labels are secret have none, or -1."""
    if None not in column.labels and "-1" not in column.labels:
        return table

    def rows_with(*labels: str | None) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        return table.selected(np.array([label in labels for label in column.labels])[column.codes])

    missing = rows_with(None)
    if (split != "train" and rows_with(None, "-1").all()) or (split == "predict" and missing.any()):
        return table.with_column(LABEL, None)
    for index in np.flatnonzero(missing).tolist():
        skipped.reject(table.id(index), f"{table.where(index)}: the label is missing")
    if missing.all():
        raise DataError(f"None of the {split} samples has a label.")
    return table.select(np.flatnonzero(~missing)) if missing.any() else table


def _encode(
    columns: dict[str, RawLabels], classes: Sequence[str] | None, label_type: LabelType | None
) -> tuple[dict[str, Column], Sequence[str] | None]:
    labels = [label for column in columns.values() for label in column.labels if label is not None]
    names = {split: column.names for split, column in columns.items()}
    listed = any(isinstance(label, tuple) for label in labels)
    if listed and label_type == "class":
        raise OptionError('label_type="class" needs one label to a sample, but the labels are lists.')
    flags = raw_labels.flag_count(labels) if listed and label_type != "regression" else 0
    if flags and flags == len(classes or range(flags)):
        made = {split: MultiHot.of_flags(_floats(column).array) for split, column in columns.items()}
        return dict(made), classes or numbers_below(flags)
    guessing = not label_type and not classes
    if label_type == "regression" or (guessing and raw_labels.are_measurements(set().union(*names.values()), listed)):
        return {split: _floats(column) for split, column in columns.items()}, None
    if guessing and listed:
        raw_labels.check_not_coordinates(labels)
    if guessing and not listed:
        raw_labels.check_single_names(set().union(*names.values()))
    index, classes = class_map(names, classes)
    return {
        split: _indices(column, index, len(classes) if listed else None) for split, column in columns.items()
    }, classes


def _indices(column: RawLabels, index: Mapping[str, int], multi_hot_width: int | None) -> Column:
    numbers = [[index[name] for name in names_in(label)] for label in column.labels]
    if multi_hot_width is None:
        return ClassIndices(np.array([each[0] if each else 0 for each in numbers], np.int32)[column.codes])
    rows = pa.array(numbers, pa.large_list(pa.int64())).take(column.codes)
    return MultiHot(rows.offsets.to_numpy(), rows.values.to_numpy(), multi_hot_width)


def _floats(column: RawLabels) -> Numbers:
    shape = next(np.shape(label) for label in column.labels if label is not None)
    values = np.zeros((len(column.labels), *shape), np.float32)
    for at, label in enumerate(column.labels):
        try:
            values[at] = (
                0 if label is None else np.reshape([raw_labels.number(name) for name in names_in(label)], shape)
            )
        except DataError:
            raise
        except ValueError:
            raise DataError(f"The label {label!r} is not a number, or not as many numbers as the others.") from None
    return Numbers(values[column.codes])
