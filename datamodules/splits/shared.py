"""Making the splits of several modules agree, where the modules have images or groups in common."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.splits.assignment import Flags, groups_in, unit_keys
from datamodules.system.hashing import Hashes, hash_strings
from datamodules.table import Files, Table
from datamodules.table.fields import ID, IMAGE
from datamodules.table.split import SPLITS, Role

log = logging.getLogger(__name__)

GroupBy = str | Callable[[str], object] | None

_MOVES = ((Role.TRAIN, Role.TEST), (Role.VAL, Role.TEST), (Role.TRAIN, Role.VAL))


def without_leaks(modules: Sequence[tuple[Mapping[str, Table], GroupBy]], group_by: GroupBy) -> list[dict[str, Table]]:
    """Each module's tables, with what another module holds out moved to that split. Each has its own groups too."""
    result = [(dict(tables), own_groups) for tables, own_groups in modules]
    keys: list[Callable[[Table], Hashes]] = [_files]
    if group_by:
        keys.append(partial(groups_in, group_by=group_by))
    moved = 0
    names = dict.fromkeys([*SPLITS, *(name for tables, _ in modules for name in tables)])
    pairs = [pair for roles in _MOVES for pair in product(names, repeat=2) if tuple(map(Role.of, pair)) == roles]
    for source, target in pairs:
        # A moved group may bring along images that yet another module has.
        while count := sum(_follow_others(result, source, target, keys_of) for keys_of in keys):
            moved += count
    if moved:
        log.info("%d samples share an image or a group with another module's val or test, and go there too.", moved)
    return [tables for tables, _ in result]


def report_shared_files(tables: Mapping[str, Table]) -> None:
    """The data's own splits are kept as they are, even where they overlap."""
    held_out = {name: table for name, table in tables.items() if Role.of(name) in (Role.VAL, Role.TEST)}
    trained = _files(tables[Role.TRAIN]) if held_out and Role.TRAIN in tables else np.empty(0, np.uint64)
    for name, table in held_out.items():
        if len(trained) and len(shared := np.flatnonzero(np.isin(_files(table), trained))):
            log.warning("%d images of %s are in train too, such as %s.", len(shared), name, table.where(shared[0]))


def _follow_others(
    modules: list[tuple[dict[str, Table], GroupBy]], source: str, target: str, keys_of: Callable[[Table], Hashes]
) -> int:
    held = {number: keys_of(tables[target]) for number, (tables, _) in enumerate(modules) if target in tables}
    moved = 0
    for number, (tables, own_groups) in enumerate(modules):
        others = [keys for other, keys in held.items() if other != number]
        if others and source in tables and (shared := np.isin(keys_of(tables[source]), np.concatenate(others))).any():
            units = unit_keys(tables[source], own_groups)
            moved += _move(tables, source, target, np.isin(units, units[shared]))
    return moved


def _files(table: Table) -> Hashes:
    """Equal for one path, whichever root it is written from. Only images that are files have one."""
    if not isinstance(column := table.columns.get(IMAGE), Files):
        return np.empty(0, np.uint64)
    paths = (column.paths if table.rows is None else column.paths.take(table.rows)).cast(pa.large_binary())
    root, slash = (pa.scalar(os.fsencode(each), paths.type) for each in (os.path.realpath(column.root), "/"))
    whole = pc.if_else(pc.starts_with(paths, "/"), paths, pc.binary_join_element_wise(root, paths, slash))
    if pc.any(pc.match_substring(paths, "../")).as_py():
        whole = pa.array([os.path.normpath(each) for each in whole.to_pylist()], paths.type)
    return hash_strings(whole)


def _move(tables: dict[str, Table], source: str, target: str, shared: Flags) -> int:
    table, leaving = tables[source], np.flatnonzero(shared)
    held = tables.get(target, table.select(leaving[:0]))
    if held.columns[ID] is not table.columns[ID] or (shared.all() and source == "train"):
        raise DataError(
            f"{table.where(leaving[0])} is in one module's {source} split, but its image or group is in another's "
            f"{target} split. Give the modules splits that agree."
        )
    tables[target] = replace(held, rows=np.union1d(held.rows_at(np.arange(len(held))), table.rows_at(leaving)))
    tables[source] = table.select(np.flatnonzero(~shared))
    if shared.all():
        del tables[source]
    return len(leaving)
