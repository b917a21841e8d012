"""Taking validation and test samples from the training set.

Samples are ranked within their class by a hash of their name, so a split is the same everywhere, and hardly moves when
files are added. Validation takes from the front of the ranking, and test from the back.
"""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from datamodules.errors import DataError, OptionError, summarize
from datamodules.labels import check_all_trained
from datamodules.options import Options
from datamodules.splits import split_file
from datamodules.system.files import absolute
from datamodules.system.hashing import Hashes, digest, has_repeats, hash_strings, keyed
from datamodules.table import Table
from datamodules.table.columns import Rows, in_parts
from datamodules.table.fields import ID, LABEL
from datamodules.table.split import SPLITS, Role

log = logging.getLogger(__name__)

TRAIN, VAL, TEST = range(3)
DEFAULT_VAL_SHARE = 0.1

Flags = npt.NDArray[np.bool_]


def assign_splits(tables: Mapping[str, Table], options: Options) -> dict[str, Table]:
    """The data's own splits, with those that the options ask for."""
    wanted = {"val": options.folds or options.val_split, "test": options.test_split}
    roles = {Role.of(name) for name in tables}
    for name, amount in wanted.items():
        if amount and name in roles:
            option = "folds" if name == "val" and options.folds else f"{name}_split"
            raise OptionError(f"{option} asks for a {name} split, but the data has its own. Leave {option} out.")
    result = {name: table for name, table in tables.items() if wanted.get(Role.of(name)) != 0}
    origins = dict.fromkeys(result, "as given")
    if "train" in tables:
        whole = tables["train"]
        if not len(whole) and (any(wanted.values()) or options.split_file or options.subset is not None):
            raise OptionError("A stream cannot be split. Give each split a stream of its own.")
        val = _count(options.val_split or 0, len(whole))
        is_labelled = whole.classes and (LABEL in whole.columns or whole.has_objects)
        if is_labelled and wanted["val"] is None and Role.VAL not in roles:
            val = round(DEFAULT_VAL_SHARE * len(whole))
        if options.split_file or val or options.folds or options.test_split:
            assignment, origin = _assignment(whole, val, options)
            for code, name in enumerate(SPLITS):
                if (members := np.flatnonzero(assignment == code)).size:
                    if code != TRAIN and name in roles:
                        raise OptionError(f"{options.split_file} has a {name} split, but the data has its own.")
                    result[name], origins[name] = whole.select(members), origin if code != TRAIN else "the rest"
        if options.subset is not None:
            result["train"], origins["train"] = _subset(result["train"], options), "a subset"
    counts = {name: f"{len(result[name]):,}" if len(result[name]) else "a stream" for name in result}
    sizes = (f"{name} {counts[name]} ({origins[name]})" for role in Role for name in result if Role.of(name) is role)
    log.info("Samples: %s", ", ".join(sizes))
    return result


def _assignment(table: Table, val: int, options: Options) -> tuple[npt.NDArray[np.int8], str]:
    units = _Units(table, options)
    if options.split_file and (path := absolute(options.split_file)).exists():
        pinned = split_file.read(path, table, SPLITS)
        # A new sample joins the split of its group, and else train.
        of_unit = np.full(len(units.sizes), TRAIN, np.int8)
        of_unit[units.spread(np.arange(len(of_unit)))[pinned >= 0]] = pinned[pinned >= 0]
        assignment = np.where(pinned >= 0, pinned, units.spread(of_unit))
        _check_pinned(table, assignment, options)
        return assignment, f"pinned by {path}"

    test = units.take(_count(options.test_split or 0, len(table)), units.spare, from_back=True)
    if options.folds:
        chosen, origin = units.fold(options.fold or 0, options.folds, ~test), f"fold {options.fold} of {options.folds}"
    else:
        chosen, origin = units.take(val, units.spare & ~test), "taken from train"
    for name, asked, got in (("val", options.folds or options.val_split, chosen), ("test", options.test_split, test)):
        if asked and not got.any():
            raise OptionError(
                f"No {name} split can be taken from {len(table)} samples in {len(units.sizes)} groups: train keeps one "
                "group of every class. Add data, or set stratify=False."
            )
    assignment = units.spread((chosen * np.int8(VAL) + test * np.int8(TEST)).astype(np.int8))
    if options.split_file:
        split_file.write(absolute(options.split_file), table, [SPLITS[code] for code in assignment.tolist()])
    return assignment, origin + (", stratified" if units.stratified else "")


def _check_pinned(table: Table, assignment: npt.NDArray[np.int8], options: Options) -> None:
    """People edit split files."""
    if not (assignment == TRAIN).any():
        raise DataError(f"{options.split_file} leaves no sample for training.")
    images = table.image_hashes
    if has_repeats(images):
        _, first, image_of = np.unique(images, return_index=True, return_inverse=True)
        if strays := np.flatnonzero(assignment != assignment[first][image_of]).tolist():
            row = strays[0]
            raise DataError(
                f"{options.split_file} puts {table.id(first[image_of[row]])!r} and {table.id(row)!r} in two splits, "
                "but they are one image. Give them the same split."
            )
    if (labels := table.class_indices) is not None and table.classes and options.group_by is None and options.stratify:
        present = {name: np.unique(labels[assignment == code]).tolist() for code, name in enumerate(SPLITS)}
        names = {name: {table.classes[index] for index in each} for name, each in present.items()}
        check_all_trained(names, "set stratify=False")


def _count(amount: float, total: int) -> int:
    if isinstance(amount, float):
        return round(amount * total) or int(amount > 0)
    if amount and amount >= total:
        raise OptionError(f"Cannot take {amount} samples from a training set of {total}.")
    return amount


def _subset(table: Table, options: Options) -> Table:
    given = np.asarray(options.subset)
    if given.ndim:
        indices = np.flatnonzero(given) if given.dtype == bool and given.shape == (len(table),) else given
        if indices.dtype.kind not in "iu" or not indices.size or indices.min() < 0 or indices.max() >= len(table):
            raise OptionError(f"subset must list indices from 0 to {len(table) - 1}, or a flag for each sample.")
        return table.select(indices.astype(np.int64))
    count = max(1, round(float(given) * len(table))) if given.dtype.kind == "f" else int(given)
    if not 0 < count <= len(table):
        raise OptionError(f"Cannot take a subset of {count} from a training set of {len(table)}.")
    units = _Units(table, options)
    return table.select(np.flatnonzero(units.spread(units.take(count, np.ones(len(units.sizes), bool)))))


class _Units:
    """The groups of rows that must stay together, class by class and in the order of their hashes."""

    def __init__(self, table: Table, options: Options) -> None:
        keys = unit_keys(table, options.group_by)
        labels = table.strata if options.stratify else None
        self.stratified = labels is not None
        self._unit_of: Rows | None = None
        self.sizes = np.broadcast_to(np.int64(1), len(keys))
        if has_repeats(keys):
            keys, first, self._unit_of, self.sizes = np.unique(
                keys, return_index=True, return_inverse=True, return_counts=True
            )
            labels = None if labels is None else labels[first]
        labels = np.zeros(len(keys), np.int64) if labels is None else labels

        salt = digest("split", options.split_seed)
        self._order = _by_label_and_hash(labels, keyed(keys, salt))
        self._class_sizes = np.bincount(labels)
        # Classes of one size tie; without this, the first classes would always win.
        names = hash_strings(pa.array(table.classes or (), pa.string())) if self.stratified else keys[:0]
        self._nudges = np.resize(keyed(names, salt), len(self._class_sizes)) / 2.0**80
        if self._unit_of is not None:
            self.sizes = self.sizes[self._order]

    @property
    def spare(self) -> Flags:
        """All but the middle unit of each class, which stays in train."""
        spare = np.ones(len(self._order), bool)
        spare[(self._class_sizes.cumsum() - (self._class_sizes + 1) // 2)[self._class_sizes > 0]] = False
        return spare

    def take(self, count: int, free: Flags, from_back: bool = False) -> Flags:
        """Free units with about `count` rows in all, and the same share of each class."""
        taken = np.zeros(len(free), bool)
        if count:
            share = self._share()
            if from_back:
                np.subtract(1, share, out=share)
            share[~free] = np.inf
            most, bound = min(count, int(free.sum())), count / len(free)
            while np.count_nonzero(share <= bound) < most:  # which spares sorting all of a large table
                bound *= 1.25
            candidates = np.flatnonzero(share <= bound)
            candidates = candidates[np.argsort(share[candidates], kind="stable")]
            sizes = self.sizes[candidates]
            taken[candidates[: max(1, int(np.searchsorted(sizes.cumsum() - sizes / 2, count)))]] = True
        return taken

    def fold(self, fold: int, folds: int, free: Flags) -> Flags:
        if self.stratified:  # a class's only unit stays in train
            classes = np.repeat(np.arange(len(self._class_sizes)), self._class_sizes)
            free = free & (np.bincount(classes, free)[classes] > 1)
        candidates = np.flatnonzero(free)
        candidates = candidates[np.argsort(self._share()[candidates], kind="stable")]
        if len(candidates) < folds:
            raise OptionError(f"Cannot make {folds} folds from {len(candidates)} samples or groups.")
        taken = np.zeros(len(free), bool)
        taken[np.array_split(candidates, folds)[fold]] = True
        return taken

    def spread(self, values: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """A value for each row, from one for each unit."""
        unranked = np.empty(len(values), values.dtype)
        unranked[self._order] = values
        return unranked if self._unit_of is None else unranked[self._unit_of]

    def _share(self) -> npt.NDArray[np.float64]:
        """How far through its class each unit is, from 0 to 1."""
        sizes = self._class_sizes
        share = np.repeat(0.5 + self._nudges + sizes - sizes.cumsum(), sizes)
        divisors = np.repeat(sizes.astype(self._order.dtype), sizes)
        for part in in_parts(len(share)):
            share[part] = (share[part] + np.arange(part.start, part.stop)) / divisors[part]
        return share


def _by_label_and_hash(labels: Rows, hashes: Hashes) -> npt.NDArray[np.unsignedinteger[Any]]:
    """The order. Each hash is overwritten with label, hash and row, because a sort is ten times faster than argsort."""
    label_bits, row_bits = int(labels.max()).bit_length() + 1, len(hashes).bit_length()
    hashes >>= label_bits + row_bits
    hashes <<= row_bits
    for part in in_parts(len(hashes)):
        hashes[part] |= labels[part].astype(np.uint64) << 64 - label_bits
        hashes[part] |= np.arange(part.start, part.stop, dtype=np.uint64)
    hashes.sort()
    hashes &= (1 << row_bits) - 1
    return hashes.astype(np.min_scalar_type(len(hashes)))


def unit_keys(table: Table, group_by: str | Callable[[str], object] | None) -> Hashes:
    """Equal for rows that share an image or a group, directly or through other rows."""
    images = table.image_hashes
    if group_by is None:
        return images
    keys = groups = groups_in(table, group_by)
    links = [np.unique(each, return_inverse=True)[1] for each in (images, groups)]
    while True:
        before = keys
        for link in links:
            least = np.full(link.max() + 1, np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(least, link, keys)
            keys = least[link]
        if np.array_equal(keys, before):
            return keys


def groups_in(table: Table, group_by: str | Callable[[str], object]) -> Hashes:
    if isinstance(group_by, str) and group_by in table.columns:
        return table.hashes(group_by)
    ids = table.take(ID)
    if callable(group_by):
        return hash_strings(pa.array([str(group_by(id)) for id in ids]))
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise OptionError(f"group_by={group_by!r} is neither a column nor a regular expression: {error}.") from None
    matches = [pattern.search(id) for id in ids]
    if not all(matches) or re.fullmatch(r"[\w ]+", group_by):
        stray = next((id for id, match in zip(ids, matches, strict=True) if not match), ids[0])
        raise OptionError(
            f"group_by={group_by!r} is not among the columns ({summarize(table.columns, 20)}), "
            f"nor a regular expression that finds a group in the id {stray!r}."
        )
    return hash_strings(pa.array([match[min(1, pattern.groups)] for match in matches if match]))
