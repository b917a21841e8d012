"""The samples of one shard: members that share a key belong together, and their suffixes name the fields."""

import json
import posixpath
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from datamodules.errors import DataError, summarize
from datamodules.sources import arrow
from datamodules.sources.naming import ColumnMap, conventional, is_image_name, names_of, normalize_name
from datamodules.sources.tar.members import Member, members
from datamodules.sources.text import prompt_text
from datamodules.system.storage import File
from datamodules.table.fields import CONDITIONING, IMAGE, IMAGE_FIELDS, LABEL, MASK, TEXT

KEY, PROBLEM = "key of the sample", "problem with the sample"
SPAN = pa.struct({"member": pa.string(), "offset": pa.int64(), "size": pa.int64(), "checksum": pa.uint64()})

_PAIR = {"source": CONDITIONING, "target": IMAGE}
_DOCUMENTS = ("readme", "license", "licence", "changelog", "metadata", "meta", "classes", "stats", "sizes")


def samples_in(file: File, title: str, columns: ColumnMap) -> pa.Table:
    mapped = {str(suffix).lower().lstrip("."): field for field, suffix in columns.items() if suffix is not None}
    as_text = {"json", *names_of(LABEL), *names_of(TEXT), *(each for each in mapped if mapped[each] in (LABEL, TEXT))}
    found = members(file, title, as_text)
    keys_and_suffixes = _keys_and_suffixes([member.name for member in found], mapped)
    if IMAGE not in columns:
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
    names = dict.fromkeys([KEY, PROBLEM, *(name for row in rows for name in row)])
    return pa.table({name: _array([row.get(name) for row in rows], f"{title}: the {name}") for name in names})


def _keys_and_suffixes(names: list[str], mapped: Collection[str]) -> list[tuple[str, str]]:
    """The suffix is the last extension, or else two if the first of them names a field, as in "7.mask.png".

    Taking all from the first dot, as the `webdataset` library does, would merge "cat.1.jpg" and "cat.2.jpg".
    """
    splits = [posixpath.splitext(name) for name in names]
    inner = [posixpath.splitext(stem) for stem, _ in splits]
    stems, short_keys = {stem for stem, _ in splits}, {key for key, _ in inner}
    spread = Counter(word + last for (_, word), (_, last) in zip(inner, splits, strict=True))
    result = []
    for (stem, last), (key, word) in zip(splits, inner, strict=True):
        double = (word + last)[1:].lower()
        is_shared = word[1:2].isalpha() and (key in stems or spread[word + last] >= len(short_keys) > 1)
        if is_image_name(word):  # as in "7.jpg.txt"
            result.append((key, last[1:].lower()))
        elif word and (
            double in mapped or word[1:].lower() in (*mapped, *_PAIR) or conventional(word[1:]) or is_shared
        ):
            result.append((key, double))
        else:
            result.append((stem, last[1:].lower()))
    return result


def _check_numbered_images(keys_and_suffixes: list[tuple[str, str]], title: str) -> None:
    """ "7.0.png" and "7.1.png" are two samples to us, and one to the `webdataset` library."""
    numbers: dict[str, set[str]] = {}
    for key, suffix in keys_and_suffixes:
        head, _, number = key.rpartition(".")
        if not (head and number.isdigit() and is_image_name(f".{suffix}")):
            return
        numbers.setdefault(head, set()).add(f"{number}.{suffix}")
    first, *others = numbers.values() or [set[str]()]
    if len(first) > 1 and others and all(each == first for each in others):
        raise DataError(
            f"{title}: {summarize(sorted(first))} of {min(numbers)} could be several samples or one. Set "
            f'columns={{"image": "{min(first).partition(".")[2]}"}} for several, '
            f'or name each, as in {{"image": "{min(first)}"}}.'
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
    content = member.text.decode("utf-8-sig")
    if field == TEXT:
        return prompt_text(content, member.name)
    return json.loads(content) if suffix.endswith("json") else content.removesuffix("\n").removesuffix("\r")


def _take_from_json(row: dict[str, Any], columns: ColumnMap) -> None:
    """A mapping such as {"label": "json.species"}, or a label or caption that the sample has nowhere else."""
    if not isinstance(details := row.get("json"), dict):
        return
    for field, name in columns.items():
        if str(name).startswith("json."):
            row[field] = row
            for key in str(name).split("."):
                row[field] = row[field].get(key) if isinstance(row[field], dict) else None
    by_name = {normalize_name(key): value for key, value in details.items()}
    for field in {LABEL, TEXT} - columns.keys() - row.keys():
        if name := next((name for name in names_of(field) if name in by_name), None):
            row[field] = by_name[name]


def _array(values: list[Any], what: str) -> pa.Array:
    kinds = {isinstance(value, Member) for value in values if value is not None}
    if len(kinds) > 1:
        raise DataError(f"{what} is text in some samples and binary in others. Map one suffix in columns=.")
    return pa.array([value and value[:4] for value in values], SPAN) if True in kinds else arrow.to_arrow(values)
