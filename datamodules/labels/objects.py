"""One class map for the objects of all splits."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from datamodules.errors import DataError, summarize
from datamodules.labels.classes import check_all_trained, numbers_below, sorted_names
from datamodules.table import Table
from datamodules.table.fields import OBJECTS
from datamodules.table.objects import BACKGROUND

log = logging.getLogger(__name__)


def encode_objects(tables: Mapping[str, Table], given: Sequence[str] | None, with_background: bool) -> dict[str, Table]:
    """Each table's `classes` are its source's. The user's `given` ones pick among those, or name bare numbers."""
    wanted = None if given is None else [name for name in given if name != BACKGROUND]
    tables = _with_names(tables, wanted)
    lists = [list(table.classes or ()) for table in tables.values()]
    longest, everywhere = max(lists, key=len), {name for each in lists for name in each}
    found = longest if everywhere <= set(longest) else sorted_names(everywhere)
    if wanted is None:
        wanted = found
        check_all_trained({split: set(table.classes or ()) for split, table in tables.items()})
    elif unlisted := sorted(everywhere - set(wanted)):
        if absent := sorted(set(wanted) - everywhere):
            raise DataError(
                f"classes= has {summarize(absent)}, which the data has not, and lacks {summarize(unlisted)}."
            )
        log.info("Leaving out the objects that classes= does not list: %s.", summarize(unlisted))
    classes = [BACKGROUND, *wanted] if with_background else wanted
    index = {name: number for number, name in enumerate(classes)}
    ids = {
        name: id
        for table in reversed(list(tables.values()))
        if table.objects
        for name, id in table.objects.category_ids.items()
    }
    if not ids and given is not None and everywhere - set(wanted) and not any(map(str.isdecimal, everywhere)):
        ids = {name: id for id, name in enumerate(found, start=1)}
    encoded = {}
    for split, table in tables.items():
        if (objects := table.objects) is None:
            raise DataError(f"The {split} data has no boxes, though other splits have.")
        objects = objects.renumbered(np.array([index.get(name, -1) for name in table.classes or ()], np.int64))
        objects.category_ids = {**ids, **objects.category_ids}
        encoded[split] = replace(table.with_column(OBJECTS, objects), classes=classes)
    return encoded


def _with_names(tables: Mapping[str, Table], given: Sequence[str] | None) -> dict[str, Table]:
    """A table that has only numbers for its classes takes the names of the others, or else the user's."""

    def is_numbered(classes: Sequence[str] | None) -> bool:
        return list(classes or ()) == numbers_below(len(classes or ()))

    names = max(
        (each.classes or () for each in tables.values() if not is_numbered(each.classes)), key=len, default=given
    )
    if not names or any(map(str.isdecimal, names)):
        return dict(tables)
    for split, table in tables.items():
        if is_numbered(table.classes) and len(table.classes or ()) > len(names):
            raise DataError(
                f"The {split} data numbers {len(table.classes or ())} classes, but only {summarize(names)} have names."
            )
    return {
        split: replace(table, classes=names) if is_numbered(table.classes) else table for split, table in tables.items()
    }
