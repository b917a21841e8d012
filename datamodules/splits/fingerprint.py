"""What a checkpoint remembers of the data: ids, labels and split, but neither the root nor file times."""

from collections.abc import Mapping

import numpy as np

from datamodules.system.hashing import Hashes, keyed
from datamodules.table import Table
from datamodules.table.columns import in_parts
from datamodules.table.fields import ID, LABEL, OBJECTS

Fingerprint = dict[str, dict[str, int | str]]


def fingerprint(tables: Mapping[str, Table]) -> Fingerprint:
    return {str(split): _of_table(table) for split, table in tables.items()}


def changes(then: Fingerprint, now: Fingerprint) -> str:
    found = []
    for split in dict.fromkeys([*then, *now]):
        before, after = then.get(split, {"samples": 0}), now.get(split, {"samples": 0})
        if before["samples"] != after["samples"]:
            found.append(f"{split} had {before['samples']} samples and now has {after['samples']}")
        elif before["samples"] and before["ids"] != after["ids"]:
            found.append(f"{split} has other samples, or another order of them")
        elif before["samples"] and before["labels"] != after["labels"]:
            found.append(f"{split} has other labels")
    return "; ".join(found)


def is_resplit(then: Fingerprint, now: Fingerprint) -> bool:
    """Whether this looks like the same data under another split."""
    totals = {sum(int(each["samples"]) for each in side.values()) for side in (then, now)}
    return len(totals) == 1 and "train" in then.keys() & now.keys() and then["train"]["ids"] != now["train"]["ids"]


def _of_table(table: Table) -> dict[str, int | str]:
    labels = table.class_indices
    if labels is None and LABEL in table.columns:
        labels = table.hashes(LABEL).view(np.int64)
    if table.objects is not None:
        labels = table.hashes(OBJECTS).view(np.int64)
    return {
        "samples": len(table),
        "ids": _in_order(table.hashes(ID)),
        "labels": "" if labels is None else _in_order(labels.astype(np.int64, copy=False).view(np.uint64)),
    }


def _in_order(values: Hashes) -> str:
    total = 0
    for part in in_parts(len(values)):
        total += int(keyed(values[part] ^ keyed(np.arange(part.start, part.stop), 0), 1).sum())
    return f"{total % 2**64:016x}"
