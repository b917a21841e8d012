"""JSON manifests: JSON Lines, an array of records, an object from name to label, and COCO's captions."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from datamodules.errors import DataError
from datamodules.sources.arrow import is_conversation, to_arrow
from datamodules.sources.naming import conventional, is_image_name, named_like, split_named
from datamodules.sources.text import CHUNK_ROWS, MAX_LINE, Chunk, read_blocks, read_text
from datamodules.table.fields import IMAGE, IMAGES, LABEL, MESSAGES, TEXT

_PLAIN_TYPES = frozenset(["string", "int64", "double", "bool", "null", "list<item: string>", "list<item: int64>"])


def is_json(start: str) -> bool:
    """Records below a line that is none are JSON too, so that the error names that line."""
    return bool(re.match(r'\s*(\{|\[\s*[\[{"\]])', start) or re.search(r'(?m)^\{"\w+":[^\t\n]*\}$', start))


def read_json(path: Path, encoding: str) -> Iterator[Chunk]:
    if _is_json_lines(path, encoding):
        yield from _read_lines(path, encoding)
        return
    yield from read_document(_parse(read_text(path, encoding), path, object_pairs_hook=_without_repeats), path)


def read_document(document: Any, path: Path | str) -> Iterator[Chunk]:
    """What a JSON file holds, or the same in Python's own lists and dicts."""
    records = _records(document, path)
    for start in range(0, len(records), CHUNK_ROWS):
        yield _chunk(records[start : start + CHUNK_ROWS], None, path)


def _is_json_lines(path: Path, encoding: str) -> bool:
    """A whole value on the first line, and more below it. The name tells nothing: prompt.json is JSON Lines."""
    first, _, rest = read_text(path, encoding, MAX_LINE).lstrip().partition("\n")
    try:
        return bool(rest.strip()) and json.loads(first) is not None
    except (ValueError, RecursionError):
        return False


def _read_lines(path: Path, encoding: str) -> Iterator[Chunk]:
    """Arrow parses a block whose records have the plain types of the block before. Python takes the others."""
    schema = None
    for first, block in read_blocks(path, encoding):
        chunk = (schema and _of_schema(block, first, schema)) or _of_any_shape(block, first, path)
        if chunk:
            types = {name: column.type for name, column in chunk.columns.items()}
            schema = pa.schema(types) if chunk.named and _PLAIN_TYPES.issuperset(map(str, types.values())) else None
            yield chunk


def _of_schema(block: bytes, first: int, schema: pa.Schema) -> Chunk | None:
    try:
        table = pyarrow.json.read_json(
            pa.py_buffer(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    floats = (column for column in table.columns if pa.types.is_floating(column.type))
    if len(table) != block.count(b"\n") or any(pc.any(pc.invert(pc.is_finite(each))).as_py() for each in floats):
        return None
    return Chunk({name: table[name].combine_chunks() for name in schema.names}, first + np.arange(len(table)))


def _of_any_shape(block: bytes, first: int, path: Path) -> Chunk | None:
    lines = {number: line for number, line in enumerate(block.decode().split("\n"), first) if line.strip()}
    try:  # one call is three times as fast as a call a line
        records = json.loads(f"[{','.join(lines.values())}]", parse_constant=_missing)
    except (ValueError, RecursionError):
        records = []
    if len(records) != len(lines):
        records = [_parse(line, path, number) for number, line in lines.items()]
    return _chunk(records, list(lines), path) if records else None


def _parse(text: str, path: Path, line: int | None = None, **options: Any) -> Any:
    try:
        return json.loads(text, parse_constant=_missing, **options)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {line or error.lineno} is not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise DataError(f"{path}, line {line or 1} is nested too deeply.") from None
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None


def _missing(constant: str) -> None:
    """Python and pandas write NaN for an empty cell."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value != found[key]:
                raise ValueError(f"the key {key!r} has two values, {value!r} and {found[key]!r}. Keep one.")
    return found


def _records(document: Any, path: Path | str) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not document:
        raise DataError(f"{path} holds neither a list of records nor an object.")
    values = list(document.values())
    if isinstance(document.get("images"), list) and isinstance(document.get("annotations"), list):
        return _coco(document, path)
    if {"columns", "data"} <= document.keys():  # pandas, orient="split"
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if any(conventional(key) == IMAGE and isinstance(value, str) for key, value in document.items()):
        return [document]
    if any(isinstance(value, list) and is_conversation(value) for value in values):
        return [document]
    if not any(map(is_image_name, document)):
        nested = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(nested) > 1:
            raise DataError(f"{path} has several lists of records, under {list(document)}. Save each as its own file.")
        if nested:
            return nested[0]
        if any(map(conventional, document)) or IMAGES in document or named_like(MESSAGES, document):
            return _from_columns(document, path)
        if all(isinstance(value, list) and all(map(_is_path, value)) for value in values) and any(values):
            field = "split" if any(split_named(key) in ("val", "test") for key in document) else LABEL
            return [{IMAGE: each, field: name} for name, paths in document.items() for each in paths]
    if all(isinstance(value, dict) for value in values):
        listed = any(conventional(key) == IMAGE for key in values[0])
        return [{"key" if listed else IMAGE: key, **value} for key, value in document.items()]
    return [list(pair) for pair in document.items()]


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and (is_image_name(value) or ("/" in value and " " not in value))


def _from_columns(document: dict[str, Any], path: Path | str) -> list[Any]:
    """An object of columns, as pandas writes by default, or else a lone record."""
    if not all(isinstance(value, list | dict) for value in document.values()):
        return [document]
    columns = [value if isinstance(value, dict) else dict(enumerate(value)) for value in document.values()]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise DataError(f"{path}: the columns {list(document)} are not of one length.")
    return [{name: column[row] for name, column in zip(document, columns, strict=True)} for row in columns[0]]


def _coco(document: dict[str, Any], path: Path | str) -> list[Any]:
    try:
        files = {image["id"]: image["file_name"] for image in document["images"]}
        return [
            {IMAGE: files[each["image_id"]], TEXT: each["caption"], "image_id": each["image_id"]}
            for each in document["annotations"]
        ] or [{IMAGE: file, "image_id": id} for id, file in files.items()]
    except (KeyError, TypeError) as error:
        raise DataError(f"{path} looks like COCO's captions, but {error} is missing from it.") from None


def _chunk(records: list[Any], lines: Sequence[int] | None, path: Path | str) -> Chunk:
    kinds = set(map(type, records))
    if kinds == {dict}:
        names = dict.fromkeys(chain.from_iterable(records))
        return Chunk({str(name): to_arrow([record.get(name) for record in records]) for name in names}, lines)
    rows = [[record] for record in records] if kinds == {str} else records
    for at, row in enumerate(rows):
        if (
            type(row) is not type(rows[0])
            or not isinstance(row, list | dict)
            or (kinds == {list} and len(row) != len(rows[0]))
        ):
            where = f"line {lines[at]}" if lines else f"record {at}"
            raise DataError(f"{path}, {where} is not a record like the others: {str(row)[:80]}")
    return Chunk(
        {str(at): to_arrow(list(column)) for at, column in enumerate(zip(*rows, strict=True))}, lines, named=False
    )
