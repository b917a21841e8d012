"""The map from class names to indices."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from datamodules.errors import DataError, OptionError, summarize
from datamodules.labels.raw_labels import WHOLE
from datamodules.table import MultiHot, Numbers, Table
from datamodules.table.fields import LABEL, OBJECTS

MAX_CLASS_INDEX = 10_000_000


def class_map(names: Mapping[str, set[str]], classes: Sequence[str] | None) -> tuple[dict[str, int], Sequence[str]]:
    """The index of each name that the splits use, and all the classes in order."""
    everywhere = set().union(*names.values())
    given = {name: index for index, name in enumerate(classes or ())}
    if classes is not None and everywhere <= given.keys():
        return given, classes
    if everywhere and all(map(WHOLE.fullmatch, everywhere)):
        index = {name: int(name.partition(".")[0]) for name in everywhere}
        spellings = {name.partition(".")[0].lstrip("+") for name in everywhere}
        if classes is None and len(spellings) > len(set(index.values())):
            padded = min(each for each in spellings if each != str(int(each)))
            raise DataError(
                f"The labels have {padded} and {int(padded)}, which would be one class. If they are codes, list them "
                f"all as text, as in classes={sorted(everywhere)[:20]}. If not, write them alike."
            )
        if classes is not None and all(str(value) in given for value in index.values()):
            return {name: given[str(value)] for name, value in index.items()}, classes
        limit = MAX_CLASS_INDEX if classes is None else len(classes)
        if strays := sorted(value for value in index.values() if not 0 <= value < limit):
            raise DataError(
                f"The label {strays[0]} cannot be a class index, which runs from 0 to {limit - 1}. "
                'List the values in classes=, or set label_type="regression".'
            )
        ordered = classes or numbers_below(max(index.values()) + 1)
    elif classes is not None:
        raise DataError(
            f"The data has {summarize(sorted(everywhere - given.keys()))}, which is not among {summarize(classes)}."
        )
    else:
        ordered = sorted_names(everywhere)
        index = {name: number for number, name in enumerate(ordered)}
        _check_spelling(ordered)
    if classes is None:
        check_all_trained({split: {ordered[index[name]] for name in each} for split, each in names.items()})
    return index, ordered


def renumber(table: Table, classes: Sequence[str]) -> Table:
    """The table under another order of class names, which must have all that its rows use."""
    table = replace(table, parts={prefix: renumber(part, classes) for prefix, part in table.parts.items()})
    if table.objects is not None and table.classes is not None:
        places = {name: number for number, name in enumerate(classes)}
        used = np.unique(table.objects.labels[table.objects.labels >= 0]).tolist()
        if unknown := [table.classes[each] for each in used if table.classes[each] not in places]:
            raise OptionError(
                f"The data has {summarize(unknown)}, which is not among the classes {summarize(classes)}."
            )
        objects = table.objects.renumbered(np.array([places.get(name, -1) for name in table.classes], np.int64))
        return replace(table.with_column(OBJECTS, objects), classes=classes)
    column = table.columns.get(LABEL)
    if not isinstance(column, Numbers | MultiHot) or table.classes is None or list(table.classes) == list(classes):
        return replace(table, classes=classes)
    index = {name: number for number, name in enumerate(classes)}
    numbers = np.array([index.get(name, -1) for name in table.classes])
    used = column.indices if isinstance(column, MultiHot) else table.selected(column.array)
    if unknown := [table.classes[each] for each in np.unique(used[numbers[used] < 0]).tolist()]:
        raise OptionError(f"The data has {summarize(unknown)}, which is not among the classes {summarize(classes)}.")
    if isinstance(column, MultiHot):
        return replace(table.with_column(LABEL, MultiHot(column.bounds, numbers[used], len(classes))), classes=classes)
    return replace(table.with_column(LABEL, Numbers(numbers[column.array])), classes=classes)


def sorted_names(names: Iterable[str]) -> list[str]:
    """By value if all are digits, else as text."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def numbers_below(count: int) -> list[str]:
    """The names of classes that have only numbers."""
    return [str(number) for number in range(count)]


def _check_spelling(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if twin != name and len(name) > 1:
            raise DataError(
                f"The labels {twin!r} and {name!r} differ only in letter case or the like. "
                "Spell them alike, or list both in classes= if they are different classes."
            )


def check_all_trained(names: Mapping[str, set[str]], remedy: str = "list all the classes in classes=") -> None:
    for split, present in names.items():
        if untrained := sorted(present - names.get("train", present)):
            raise DataError(
                f"The {split} split has the class {summarize(untrained)}, which train has not. "
                f"Correct the name, add training samples, or {remedy}."
            )
