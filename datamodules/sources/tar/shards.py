"""WebDataset shards, each indexed once."""

import json
import logging
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, summarize
from datamodules.sources import arrow, patterns
from datamodules.sources.index import index_each, indexed
from datamodules.sources.naming import look_like_splits
from datamodules.sources.objects.annotations import Classes
from datamodules.sources.objects.records import with_objects
from datamodules.sources.selection import Selection
from datamodules.sources.tar.members import seekable
from datamodules.sources.tar.samples import KEY, PROBLEM, SPAN, samples_in
from datamodules.system.retry import NotFoundError, RefusedError
from datamodules.system.storage import File, RemoteFile
from datamodules.table import Column, ImageColumn, Numbers, Spans, Table, Values
from datamodules.table.columns import Arrow, Rows
from datamodules.table.fields import IMAGE, IMAGE_FIELDS, IMAGES, LABEL, MESSAGES, QUESTION, TEXT
from datamodules.table.remote import RemoteSpans
from datamodules.table.skipped import Skipped

log = logging.getLogger(__name__)

SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")

PACK_NOTE = "datamodules-pack.json"


def index_shards(shards: Sequence[File], selection: Selection) -> list[tuple[File, pa.Table]]:
    """For each shard, the file to read it from, and a row for each of its samples."""
    return index_each(partial(_index, selection=selection), shards, "Indexing shards")


def read_shards(shards: Sequence[File], folder: str, split: str, selection: Selection, skipped: Skipped) -> Table:
    files, parts = zip(*index_shards(shards, selection), strict=True)
    remote = [file for file in files if isinstance(file, RemoteFile)]
    if remote and len(remote) < len(files):
        raise DataError("Give shards that are all local or compressed, or else all remote and plain.")
    titles = [shard.title for shard in shards]
    table = arrow.concatenate(parts)
    shard_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    short_titles = pa.array([title.removeprefix(folder) for title in titles])
    names = pc.binary_join_element_wise(short_titles.take(shard_of), table[KEY].cast(pa.string()), "/")

    present = [
        name for name in table.column_names if name not in (KEY, PROBLEM) and table[name].null_count < len(table)
    ]
    for field, suffix in {IMAGE: None if selection.has_samples(present) else "jpg", **selection.columns}.items():
        field = arrow.LISTED if field in (IMAGE, IMAGES) and arrow.LISTED in present else field
        if suffix is not None and field not in present and (field == IMAGE or split in ("train", "val")):
            raise DataError(
                f"{summarize(titles)} has no {field}, such as {suffix!r}, only {summarize(present, 20)}. "
                f'Name the suffix, as in columns={{"{field}": "{min(present, default="png")}"}}.'
            )
    values = {
        name: arrow.column_of(name, table[name], titles[0], "", ())
        for name in present
        if table[name].type != SPAN and name != arrow.LISTED
    }
    if selection.pattern is not None:
        values |= patterns.columns_from(
            pc.struct_field(table[IMAGE], "member").to_pylist(), selection.pattern, titles[0]
        )
    if split == "train" and selection.pattern is None and "split" not in selection.columns:
        _check_no_split_folders(table[KEY], titles)
    passing = selection.kept_rows(values, split, summarize(titles))
    kept = np.arange(len(table)) if passing is None else passing
    problems = {row: table[PROBLEM][row].as_py() for row in np.flatnonzero(table[PROBLEM].is_valid()).tolist()}
    needed = (*selection.stored, MESSAGES, TEXT) if selection.needs_text else (*selection.stored, MESSAGES)
    for field in (field for field in needed if field in present):
        problems = dict.fromkeys(np.flatnonzero(table[field].is_null()).tolist(), f"the {field} is missing") | problems
    if problems:
        for row in np.intersect1d(kept, list(problems)).astype(np.int64).tolist():
            skipped.reject(
                names[row].as_py(), f"{titles[shard_of[row]]}, sample {table[KEY][row].as_py()}: {problems[row]}"
            )
    kept = kept[~np.isin(kept, list(problems))]
    log.info(
        "Read %d of the %d samples in %s, with %s.",
        len(kept),
        len(table),
        summarize(titles, 1),
        summarize([*present, *values.keys() - present], 20),
    )
    if len(kept) < len(table):
        values = {name: column.gather(kept) for name, column in values.items()}
        table, names, shard_of = table.take(kept), names.take(kept), shard_of[kept]

    def images(members: Arrow, shard_of: Rows) -> ImageColumn:
        names, *numbers, shapes = members.flatten()
        offsets, sizes, checksums = (np.asarray(each.fill_null(0)) for each in numbers)
        # A shard holds an image once for each of its captions, and a split must keep those together.
        has_copies = not {TEXT, MESSAGES, QUESTION}.isdisjoint(present)
        spans = Spans(files, titles, shard_of, offsets, sizes, names, checksums if has_copies else None)
        if not remote:
            return spans
        return RemoteSpans(
            spans, remote, checksums, np.asarray(pc.list_flatten(shapes.fill_null([0] * 3))).reshape(-1, 3)
        )

    made: dict[str, Column] = {}
    for name in present:
        if name in values:
            made[name] = values[name]
        elif name == arrow.LISTED:
            counts, members = arrow.flattened(table[name])
            made |= arrow.images_field(table[name], counts, images(members, np.repeat(shard_of, counts)))
        elif name in selection.stored or not remote:
            made[name] = images(table[name], shard_of)
    return _as_packed(selection.table(made | values, names, None, split), shards, split, skipped)


def _check_no_split_folders(keys: pa.ChunkedArray, titles: Sequence[str]) -> None:
    nested = keys.filter(pc.match_substring(keys, "/"))
    tops = pc.unique(pc.list_element(pc.split_pattern(nested, "/", max_splits=1), 0)).to_pylist()
    if look_like_splits(tops):
        raise DataError(
            f"{summarize(titles)} has members in {summarize(tops)}, which would all be trained on. "
            'Keep them apart with pattern="{split}/**", or merge them with columns={"split": None}.'
        )


def _as_packed(table: Table, shards: Sequence[File], split: str, skipped: Skipped) -> Table:
    """With the class names, or the kind of label, that `pack` noted beside the shards."""
    by_folder = {posixpath.dirname(shard.title): shard for shard in shards}
    notes = [_pack_note(shard) for shard in by_folder.values()] if {LABEL, "json"} & table.columns.keys() else [{}]
    if any(note.get("classes") != notes[0].get("classes") for note in notes):
        raise DataError(f"The shards in {summarize(by_folder)} number their classes differently. Use MixedDataModule.")
    if objects := notes[0].get("objects"):
        return with_objects(table, "xywh", split, (), skipped, Classes(**objects))
    if (labels := table.columns.get(LABEL)) is None:
        return table
    if notes[0].get("label_type") == "regression":
        return table.with_column(LABEL, Numbers(np.array(table.take(LABEL), np.float32)))
    if (classes := notes[0].get("classes")) and isinstance(labels, Values):
        return replace(table.with_column(LABEL, arrow.by_class(labels, classes)), classes=classes)
    return table


def is_packed(shard: File) -> bool:
    return bool(_pack_note(shard))


def _pack_note(shard: File) -> dict[str, Any]:
    try:
        with shard.beside(PACK_NOTE).open() as file:
            note: dict[str, Any] = json.load(file)
    except (FileNotFoundError, NotFoundError):
        return {}
    except RefusedError:  # as a signed URL is for any other file, and a bucket that may not be listed for a missing one
        log.info("The server refuses %s, so classes have no names but those in classes=.", PACK_NOTE)
        return {}
    except (json.JSONDecodeError, UnicodeError) as error:
        raise DataError(f"{shard.beside(PACK_NOTE).title} is damaged: {error}. Restore it, or delete it.") from None
    return note if posixpath.basename(shard.title) in note.get("shards", ()) else {}


def _index(shard: File, selection: Selection) -> tuple[File, pa.Table]:
    file = seekable(shard)
    columns = {**{name: name for name in selection.stored if name not in IMAGE_FIELDS}, **selection.columns}
    purpose = "samples", columns, selection.pattern is None
    (table,) = indexed(shard, purpose, lambda: [samples_in(file, shard.title, columns, selection.pattern)])
    return file, table
