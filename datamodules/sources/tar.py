"""WebDataset shards: members that share a key are one sample, and their suffixes name its fields."""

import json
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules import fields
from datamodules.errors import DataError, some
from datamodules.fields import IMAGE, IMAGE_FIELDS, LABEL, TEXT, conventional, is_image_name
from datamodules.progress import track
from datamodules.skipped import Skipped
from datamodules.sources import arrow
from datamodules.sources.index import indexed
from datamodules.sources.paired import prompt_text
from datamodules.sources.tar_index import Member, members, seekable
from datamodules.storage import File, RemoteFile, common_folder
from datamodules.table import Column, Spans, Table
from datamodules.table.remote import RemoteSpans

SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")

PACK_NOTE = "datamodules-pack.json"

_KEY, _PROBLEM = "key of the sample", "problem"
_SPAN = pa.struct({"member": pa.string(), "offset": pa.int64(), "size": pa.int64()})
_DOCUMENTS = ("readme", "license", "licence", "changelog", "metadata", "meta", "classes", "stats", "sizes")

Mapped = Mapping[str, str | None] | None


def index_shards(shards: Sequence[File], columns: Mapped) -> list[tuple[File, pa.Table]]:
    """For each shard, the file to read it from, and a row for each of its samples."""
    with ThreadPoolExecutor(8) as pool:
        return list(track(pool.map(partial(_index, columns=columns), shards), "Indexing shards", len(shards)))


def read_shards(shards: Sequence[File], split: str, columns: Mapped, skipped: Skipped) -> Table:
    files, parts = zip(*index_shards(shards, columns), strict=True)
    remote = [file for file in files if isinstance(file, RemoteFile)]
    if remote and len(remote) < len(files):
        raise DataError("Give shards that are all local or compressed, or else all remote and plain.")
    titles = [shard.title for shard in shards]
    table = arrow.concatenate(parts)
    shard_of = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    shared = len(common_folder(min(titles), max(titles)))
    short_titles = pa.array([title[shared:] for title in titles])
    names = pc.binary_join_element_wise(short_titles.take(shard_of), table[_KEY].cast(pa.string()), "/")

    present = [name for name in table.column_names if name not in (_KEY, _PROBLEM)]
    for field, suffix in {IMAGE: "an image's suffix", **(columns or {})}.items():
        if suffix is not None and field not in present and (field == IMAGE or split in ("train", "val")):
            raise DataError(f"{some(titles)} has no members with {suffix!r}, only {some(present, 20)}. Set columns=.")
    problems = {row: table[_PROBLEM][row].as_py() for row in np.flatnonzero(table[_PROBLEM].is_valid()).tolist()}
    for field in (field for field in (*IMAGE_FIELDS, TEXT) if field in present):
        problems = dict.fromkeys(np.flatnonzero(table[field].is_null()).tolist(), f"the {field} is missing") | problems
    for row, problem in sorted(problems.items()):
        skipped.reject(names[row].as_py(), f"{titles[shard_of[row]]}, sample {table[_KEY][row].as_py()}: {problem}")
    if problems:
        kept = np.delete(np.arange(len(table)), list(problems))
        table, names, shard_of = table.take(kept), names.take(kept), shard_of[kept]

    made: dict[str, Column] = {}
    for name in present:
        if table[name].type != _SPAN:
            made[name] = arrow.column_of(name, table[name], titles[0], "")
        elif name in IMAGE_FIELDS or not remote:
            offsets, sizes = (
                np.asarray(pc.struct_field(table[name], part).fill_null(0)) for part in ("offset", "size")
            )
            spans = Spans(
                [file.title for file in files], titles, shard_of, offsets, sizes, pc.struct_field(table[name], "member")
            )
            made[name] = RemoteSpans(spans, remote) if remote else spans
    return arrow.sample_table(made, names, _class_names(shards[0]) if LABEL in made else None)


def _class_names(shard: File) -> list[str] | None:
    """Those that `pack` left beside the shards, which hold only indices."""
    try:
        with shard.beside(PACK_NOTE).open() as file:
            note = json.load(file)
    except (OSError, ValueError):
        return None
    names: list[str] | None = note.get("classes") if posixpath.basename(shard.title) in note.get("shards", ()) else None
    return names


def _index(shard: File, columns: Mapped) -> tuple[File, pa.Table]:
    file = seekable(shard)
    (table,) = indexed(shard, ("samples", columns), lambda: [_samples(members(file, shard.title), columns or {})])
    return file, table


def _samples(found: list[Member], columns: Mapping[str, str | None]) -> pa.Table:
    field_of = {str(suffix).lower().lstrip("."): field for field, suffix in columns.items() if suffix is not None}
    samples: dict[tuple[str, int], dict[str, Any]] = {}
    uses: Counter[tuple[str, str]] = Counter()
    for member, (key, suffix) in zip(
        found, _keys_and_suffixes([member.name for member in found], field_of), strict=True
    ):
        field = field_of.get(suffix) or _usual_field(suffix, columns)
        # A key that comes again with the same field starts another sample.
        sample = samples.setdefault((key, uses[key, field]), {_KEY: key, _PROBLEM: None})
        uses[key, field] += 1
        try:
            sample[field] = _value(member, field, suffix)
        except (ValueError, RecursionError) as error:
            sample[_PROBLEM] = f"{member.name} cannot be read: {error}"
    rows = [
        each for each in samples.values() if IMAGE in each or posixpath.basename(each[_KEY]).lower() not in _DOCUMENTS
    ]
    for row in rows:
        _take_from_json(row, columns)
    names = dict.fromkeys([_KEY, _PROBLEM, *(name for row in rows for name in row)])
    return pa.table({name: _array([row.get(name) for row in rows]) for name in names})


def _keys_and_suffixes(names: list[str], mapped: Mapping[str, str]) -> list[tuple[str, str]]:
    """The suffix is the last extension, or else two if the first of them names a field, as in "7.mask.png".

    Taking all from the first dot, as the `webdataset` library does, would merge "cat.1.jpg" and "cat.2.jpg".
    """
    splits = [posixpath.splitext(name) for name in names]
    inner = [posixpath.splitext(stem) for stem, _ in splits]
    outer_keys = {key for key, _ in inner}
    spread = Counter(word + last for (_, word), (_, last) in zip(inner, splits, strict=True))
    result = []
    for (stem, last), (key, word) in zip(splits, inner, strict=True):
        double = (word + last)[1:].lower()
        in_every_sample = word[1:2].isalpha() and spread[word + last] >= len(outer_keys) > 1
        if word and (double in mapped or word[1:].lower() in mapped or conventional(word[1:]) or in_every_sample):
            result.append((key, double))
        else:
            result.append((stem, last[1:].lower()))
    return result


def _usual_field(suffix: str, columns: Mapping[str, str | None]) -> str:
    word = suffix.partition(".")[0]
    mapped = next((field for field, name in columns.items() if name == word), None)
    field = conventional(word) or (IMAGE if is_image_name(f".{word}") else suffix)
    return mapped or (f"source_{suffix}" if field in columns or field == fields.ID else field)


def _value(member: Member, field: str, suffix: str) -> Any:
    if member.text is None:
        return member
    content = member.text.decode("utf-8-sig")
    if field == TEXT:
        return prompt_text(content, member.name)
    return json.loads(content) if suffix.endswith("json") else content.removesuffix("\n").removesuffix("\r")


def _take_from_json(row: dict[str, Any], columns: Mapping[str, str | None]) -> None:
    """A mapping such as {"label": "json.species"}, or a label or caption that the sample has nowhere else."""
    if isinstance(details := row.get("json"), dict):
        for field, name in columns.items():
            if str(name).startswith("json."):
                row[field] = details.get(str(name).removeprefix("json."))
        for key, value in details.items():
            if (usual := conventional(key)) in (LABEL, TEXT) and usual not in columns:
                row.setdefault(usual, value)


def _array(values: list[Any]) -> pa.Array:
    if any(isinstance(value, Member) for value in values):
        return pa.array([value and value[:3] for value in values], _SPAN)
    return arrow.to_arrow(values)
