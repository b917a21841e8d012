"""The samples of one shard: members that share a key belong together, and their suffixes name the fields."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, summarize
from datamodules.sources import arrow
from datamodules.sources.naming import ColumnMap, conventional, is_image_name, named_like, names_of, normalize_name
from datamodules.sources.tar.members import MAX_TEXT_BYTES, Member, members
from datamodules.sources.text import prompt_text
from datamodules.system.storage import File
from datamodules.table.fields import (
    ANSWER,
    CONDITIONING,
    IMAGE,
    IMAGE_FIELDS,
    IMAGES,
    LABEL,
    MASK,
    MESSAGES,
    QUESTION,
    TEXT,
)
from datamodules.table.spans import gunzipped, without_gz

KEY, PROBLEM = "key of the sample", "problem with the sample"
SPAN = pa.struct(
    {
        "member": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
        "checksum": pa.uint64(),
        "shape": pa.list_(pa.int32()),
    }
)

_PAIR = {"source": CONDITIONING, "target": IMAGE}
_DOCUMENTS = ("readme", "license", "licence", "changelog", "metadata", "meta", "classes", "stats", "sizes")


def samples_in(file: File, title: str, columns: ColumnMap, pattern: str | None) -> pa.Table:
    mapped = {
        str(suffix).lower().lstrip(".").removesuffix(".gz"): field
        for field, suffix in columns.items()
        if suffix is not None
    }
    as_text = {"json", *names_of(LABEL), *names_of(TEXT), *(each for each in mapped if mapped[each] in (LABEL, TEXT))}
    found = members(file, title, as_text)
    keys_and_suffixes = _keys_and_suffixes([without_gz(member.name) for member in found], mapped)
    if IMAGE not in columns and pattern is None:
        _check_numbered_images(keys_and_suffixes, title)
    field_of = _fields({suffix for _, suffix in keys_and_suffixes}, mapped, columns)

    samples: dict[tuple[str, int], dict[str, Any]] = {}
    uses: Counter[tuple[str, str]] = Counter()
    for member, (key, suffix) in zip(found, keys_and_suffixes, strict=True):
        # A name that comes again starts another sample.
        sample, field = samples.setdefault((key, uses[key, suffix]), {KEY: key, PROBLEM: None}), field_of[suffix]
        uses[key, suffix] += 1
        if field in sample:
            raise DataError(
                f"{title}: the sample {key} has two members for its {field}, one being {member.name}. "
                'Say which is which, as in columns={"image": "jpg", "mask": "png"}.'
            )
        try:
            sample[field] = _value(member, field, suffix)
        except (ValueError, RecursionError) as error:
            sample[PROBLEM] = f"{member.name} cannot be read: {error}"
    rows = [row for row in samples.values() if IMAGE in row or posixpath.basename(row[KEY]).lower() not in _DOCUMENTS]
    for row in rows:
        _take_from_json(row, columns)
        if MESSAGES in row or (isinstance(row.get("json"), dict) and row["json"].get(IMAGES) and IMAGE not in row):
            _list_images(row)
    names = dict.fromkeys([KEY, PROBLEM, *(name for row in rows for name in row)])
    arrays = {name: [row.get(name) for row in rows] for name in names}
    lists = {arrow.LISTED: pa.array(arrays.pop(arrow.LISTED), pa.list_(SPAN))} if arrow.LISTED in arrays else {}
    return pa.table({name: _array(values, f"{title}: the {name}") for name, values in arrays.items()} | lists)


def _keys_and_suffixes(names: list[str], mapped: Collection[str]) -> list[tuple[str, str]]:
    """A key ends at the first dot of a file's name, as WebDataset has it, wherever anything bears that out.

    Otherwise the dots belong to the key, or "cat.1.jpg" and "cat.2.jpg" would be one sample.
    """
    present, stems = set(names), {posixpath.splitext(name)[0] for name in names}
    firsts = [_at_first_dot(name) for name in names]
    keys, spread = {key for key, _ in firsts}, Counter(suffix for _, suffix in firsts)
    result = []
    for name, (key, suffix) in zip(names, firsts, strict=True):
        stem, last = posixpath.splitext(name)
        inner, word = posixpath.splitext(stem)
        double = (word + last)[1:].lower()
        # Where a key has the same kind of member already, and few others have this one, it is another sample.
        is_another = key + last in present and 2 * spread[suffix] < len(keys)
        if is_image_name(word):  # as in "7.jpg.txt"
            result.append((inner, last[1:].lower()))
        elif suffix in mapped and "." in suffix:
            result.append((key, suffix))
        elif double in mapped or word[1:].lower() in (*mapped, *_PAIR) or conventional(word[1:]):
            result.append((inner, double) if word else (stem, last[1:].lower()))
        elif word[1:2].isalpha() and inner in stems and not is_another:
            result.append((inner, double))
        elif (key in stems and not is_another) or (suffix[:1].isalpha() and spread[suffix] >= len(keys) > 1):
            result.append((key, suffix))
        else:
            result.append((stem, last[1:].lower()))
    return result


def _at_first_dot(name: str) -> tuple[str, str]:
    folder, slash, own = name.rpartition("/")
    key, _, suffix = own.partition(".")
    return folder + slash + key, suffix.lower()


def _check_numbered_images(keys_and_suffixes: list[tuple[str, str]], title: str) -> None:
    """ "7.0.png" and "7.1.png", with nothing else to go by, are two samples or one."""
    numbers: dict[str, list[str]] = {}
    for key, suffix in keys_and_suffixes:
        head, _, number = key.rpartition(".")
        if not (head and number.isdigit() and is_image_name(f".{suffix}")) or "." in suffix:
            return
        numbers.setdefault(head, []).append(f"{number}.{suffix}")
    for head, own in numbers.items():
        if len(own) > 1:
            raise DataError(
                f"{title}: {summarize(sorted(own))} of {head} could be several samples or one. Set "
                f'columns={{"image": "{min(own).partition(".")[2]}"}} for several, '
                f'or name each, as in {{"image": "{min(own)}"}}.'
            )


def _fields(suffixes: set[str], mapped: Mapping[str, str], columns: ColumnMap) -> dict[str, str]:
    """An image field may have several suffixes, one to a sample; a label or text has the one that suits it best."""
    pair = {word: _PAIR[word] for each in suffixes if is_image_name(each) and (word := each.partition(".")[0]) in _PAIR}
    if len(pair) == 2 and not columns.keys() & pair.values():
        mapped = {**pair, **mapped}
    fields = {}
    for suffix in suffixes:
        word = suffix.partition(".")[0]
        named = conventional(word) or (IMAGE if is_image_name(f".{word}") else None)
        named = MASK if named == LABEL and is_image_name(suffix) else named
        if named in (LABEL, TEXT):
            rivals = (
                each
                for name in names_of(named)
                for each in sorted(suffixes)
                if normalize_name(each.partition(".")[0]) == name
            )
            named = named if next(rivals) == suffix else None
        free = named in (*IMAGE_FIELDS, LABEL, TEXT) and named not in columns
        other = f"source_{suffix}" if conventional(suffix) else suffix
        fields[suffix] = mapped.get(suffix) or mapped.get(word) or (named if named and free else other)
    return fields


def _value(member: Member, field: str, suffix: str) -> Any:
    if member.text is None:
        return member
    is_gzipped = without_gz(member.name) != member.name
    content = (gunzipped(member.text, MAX_TEXT_BYTES) if is_gzipped else member.text).decode("utf-8-sig")
    if field == TEXT:
        return prompt_text(content, without_gz(member.name))
    return json.loads(content) if suffix.endswith("json") else content.removesuffix("\n").removesuffix("\r")


def _take_from_json(row: dict[str, Any], columns: ColumnMap) -> None:
    """A mapping such as {"label": "json.species"}, or a label or caption that the sample has nowhere else."""
    if arrow.is_conversation(row.get("json")) and isinstance(row["json"], list):
        row[MESSAGES] = row.pop("json")
    if not isinstance(details := row.get("json"), dict):
        return
    if MESSAGES not in columns:
        for name in named_like(MESSAGES, details):
            if MESSAGES not in row and arrow.is_conversation(details[name]):
                row[MESSAGES] = details.pop(name)
    for field, path in columns.items():
        if str(path).startswith("json."):
            (row[field],) = arrow.dug([details], str(path), "json")
    for field in {LABEL, TEXT, QUESTION, ANSWER} - columns.keys() - row.keys():
        for name in named_like(field, details)[:1]:
            row[field] = details[name]


def _list_images(row: dict[str, Any]) -> None:
    """A conversation's images, in the order that its JSON names them, or else in that of their numbers."""
    fields = [
        field
        for field, value in row.items()
        if isinstance(value, Member) and is_image_name(value.name) and field not in (MASK, CONDITIONING)
    ]
    by_name = {member.name: member for member in map(row.pop, fields)}
    details = row.get("json") or {}
    written = next((details[name] for name in named_like(IMAGES, details)), None)
    endings = (
        [f".{each.rpartition('/')[2]}" for each in written if isinstance(each, str)]
        if isinstance(written, list)
        else []
    )
    named = [name for ending in endings for name in by_name if f".{name.rpartition('/')[2]}".endswith(ending)]
    if sorted(named) != sorted(by_name):
        named = sorted(by_name, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    row[arrow.LISTED] = [by_name[name][:5] for name in named]


def _array(values: list[Any], what: str) -> pa.Array:
    kinds = {isinstance(value, Member) for value in values if value is not None}
    if len(kinds) > 1:
        raise DataError(f"{what} is text in some samples and binary in others. Map one suffix in columns=.")
    return pa.array([value and value[:5] for value in values], SPAN) if True in kinds else arrow.to_arrow(values)
