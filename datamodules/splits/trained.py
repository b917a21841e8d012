"""Telling whether a split holds samples that a checkpoint was trained on.

A checkpoint keeps the training samples whose ids have the least hashes, each with a checksum of its image. That is all
of a small set, and an even sample of a large one, in 64 KB. The checksum tells apart data sets that name files alike.
"""

import base64
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import Subset

from datamodules.system.hashing import Hashes, digest, keyed
from datamodules.system.seeding import checksum
from datamodules.table import Numbers, Table
from datamodules.table.columns import Rows
from datamodules.table.fields import ID, IMAGE, LABEL
from datamodules.table.skipped import raise_unless_bad_sample

SKETCH_SIZE = 4096

_ENTRY = np.dtype([("id", "<u8"), ("image", "<u4")])
_KEY = digest("trained")  # a split ranks samples by a hash too, and this one must not follow it


def sketch(train: Table) -> str:
    entries: list[tuple[int, int]] = []
    for leaf in train.leaves.values():
        hashes = _identities(leaf)
        count = min(len(leaf), -(-SKETCH_SIZE * len(leaf) // max(1, len(train))))
        indices = np.argpartition(hashes, count - 1)[:count] if count else np.arange(0)
        entries += zip(hashes[indices].tolist(), _checksums(leaf, indices), strict=True)
    return base64.b64encode(np.array(sorted(entries), _ENTRY).tobytes()).decode()


def trained_among(table: Table, sketched: str) -> list[str]:
    """The ids of the samples that the sketch has too."""
    entries = np.frombuffer(base64.b64decode(sketched), _ENTRY)
    known, found = set(entries.tolist()), []
    for leaf in table.leaves.values():
        hashes = _identities(leaf)
        indices = np.flatnonzero(np.isin(hashes, entries["id"]))
        candidates = zip(indices.tolist(), hashes[indices].tolist(), _checksums(leaf, indices), strict=True)
        found += [leaf.id(index) for index, *entry in candidates if tuple(entry) in known]
    return found


def is_subset(table: Table) -> bool:
    """Its ids are then only places in a list that may be drawn anew, as `random_split` does in each run."""
    return table.items is not None and isinstance(table.items.source, Subset)


def _identities(table: Table) -> Hashes:
    return keyed(table.selected(_whole(table)[1]) if is_subset(table) else table.hashes(ID), _KEY)


def _whole(table: Table) -> tuple[Any, Rows]:
    """The dataset behind a Subset, and each row's index in it."""
    assert table.items is not None
    source, indices = table.items.source, np.arange(len(table.items))
    while isinstance(source, Subset):
        indices = np.asarray(source.indices, np.int64)[indices]
        source = source.dataset
    return source, indices


def _checksums(table: Table, indices: Rows) -> list[int]:
    rows = table.rows_at(indices).tolist()
    if table.stored_images is not None:
        with ThreadPoolExecutor(8) as pool:  # storage may be slow to answer
            parts = pool.map(partial(_of_stored, table), [rows[at : at + 64] for at in range(0, len(rows), 64)])
            return [each for part in parts for each in part]
    if isinstance(tensors := table.columns.get(IMAGE), Numbers):
        return [xxhash.xxh32_intdigest(tensors.array[row].tobytes()) for row in rows]
    # Only the user's code can make these samples, so what is known of the whole dataset stands for each.
    if is_subset(table):
        whole = _whole(table)[0]
        return [digest(type(whole).__name__, len(whole), checksum(getattr(whole, "targets", None))) >> 32] * len(rows)
    labels = table.columns.get(LABEL)
    in_order = 0 if labels is None else xxhash.xxh32_intdigest(labels.hashes.tobytes())
    title = table.items.title if table.items is not None else ""
    return [digest(title, len(table.columns[ID]), in_order) >> 32] * len(rows)


def _of_stored(table: Table, rows: list[int]) -> list[int]:
    column = table.stored_images
    assert column is not None
    checksums = []
    for row in rows:
        try:
            checksums.append(xxhash.xxh32_intdigest(column.excerpt(row)))
        except Exception as error:
            raise_unless_bad_sample(error, column.name(row))
            checksums.append(0)
    return checksums
