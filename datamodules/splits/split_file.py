"""A CSV file that pins each sample to its split: `id,split,format_version`, and at times `image_hash`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from datamodules.errors import DataError, suggest
from datamodules.labels.raw_labels import NUMBER
from datamodules.sources.manifest.delimited import read_delimited
from datamodules.sources.naming import normalize_name, split_named
from datamodules.system.files import unescaped, write_csv
from datamodules.table import Table
from datamodules.table.fields import ID

log = logging.getLogger(__name__)

VERSION = 1
_HASH = "image_hash"  # stands in for the id where that is only a row's number


def write(path: Path, table: Table, splits: Sequence[str]) -> None:
    columns = {"id": table.take(ID), "split": splits, "format_version": [VERSION] * len(table)}
    if table.stored_images and table.stored_images.nameless:
        columns[_HASH] = _image_hashes(table)
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _image_hashes(table: Table) -> list[str]:
    return [f"x{each:016x}" for each in table.image_hashes.tolist()]  # the letter keeps it text in a spreadsheet


def _as_number(id: str) -> float | str:
    return float(id) if NUMBER.fullmatch(id.strip()) and len(id) < 16 else id


def read(path: Path, table: Table, splits: Sequence[str]) -> npt.NDArray[np.int8]:
    """Each row's index in `splits`, or -1 if the file does not list it."""
    pinned: dict[str, int] = {}
    key = "id"
    for chunk in read_delimited(path, header_has=("id", "split")):
        cells = {normalize_name(name): values.to_pylist() for name, values in chunk.columns.items()}
        if not {"id", "split"} <= cells.keys():
            raise DataError(f"{path} needs a header with the columns id and split.")
        if newer := set(cells.get("format_version", ())) - {"", str(VERSION), f"{VERSION}.0"}:
            raise DataError(f"{path} has format version {min(newer)}; upgrade datamodules to read it.")
        key = _HASH if _HASH in cells and table.stored_images else "id"
        for line, id, name in zip(np.asarray(chunk.lines), cells[key], cells["split"], strict=True):
            if (split := split_named(name)) not in splits:
                raise DataError(f"{path}, line {line}: {name!r} is not a split. {suggest(name, splits)}")
            if pinned.setdefault(unescaped(id).strip(), splits.index(split)) != splits.index(split):
                raise DataError(f"{path}, line {line}: {id!r} is in two splits. Keep one of its lines.")
    keys = _image_hashes(table) if key == _HASH else table.take(ID)
    codes = np.array([pinned.get(each.strip(), -1) for each in keys], np.int8)
    gone = {_as_number(each): each for each in pinned.keys() - map(str.strip, keys)} if (codes < 0).any() else {}
    if gone:
        for row in np.flatnonzero(codes < 0).tolist():
            if (written := gone.get(_as_number(keys[row]))) is not None:
                raise DataError(
                    f"{path} lists {written!r}, where the data has {keys[row]!r}. A spreadsheet may have respelt it: "
                    "write the ids as the data has them."
                )
    listed = int((codes >= 0).sum())
    if not listed:
        raise DataError(f"{path} lists none of this data's ids, such as {table.id(0)!r}. Name a new file to make one.")
    if listed < max(len(codes), len(pinned)):
        new, lost = len(codes) - listed, max(0, len(pinned) - listed)
        log.info("%s: %d new samples join their group or else train, and %d listed ones are gone.", path, new, lost)
    return codes
