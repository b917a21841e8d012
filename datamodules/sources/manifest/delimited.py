"""CSV, TSV and `path label` lists, as spreadsheets, pandas and people write them."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from datamodules.errors import DataError
from datamodules.sources.manifest.dialect import Dialect, Row, guess_dialect, split_at_spaces
from datamodules.sources.naming import SUFFIX_PATTERN, normalize_name
from datamodules.sources.text import CHUNK_ROWS, ENCODING, Chunk, read_lines

_LINES_TO_LOOK_AT = 200


def read_delimited(
    path: Path, encoding: str = ENCODING, header_has: Collection[str] = (), path_first: bool = True
) -> Iterator[Chunk]:
    """`header_has` names columns that mark the header, besides the conventional ones."""
    dialect = _find_dialect(path, encoding, {normalize_name(name) for name in header_has}, path_first)
    width, header = dialect.width, dialect.header
    names = _column_names(path, dialect)
    cells: list[str] = []
    lines: list[int] = []
    for line, row in _rows(path, read_lines(path, encoding), dialect):
        if len(row) != width or not row[0].strip() or row == header:
            if row == header or not "".join(row).strip():
                continue
            if len(row) < width or "".join(row[width:]).strip():
                remedy = (
                    f"Put quotes around text that has {dialect.delimiter!r} in it" if len(row) > width else "Fill it in"
                )
                raise DataError(f"{path}, line {line} has {len(row)} cells where the others have {width}. {remedy}.")
            del row[width:]
        cells += row
        lines.append(line)
        if len(lines) == CHUNK_ROWS:
            yield Chunk({name: cells[at::width] for at, name in enumerate(names)}, lines, header is not None)
            cells, lines = [], []
    if lines:
        yield Chunk({name: cells[at::width] for at, name in enumerate(names)}, lines, header is not None)


def _rows(path: Path, lines: Iterable[str], dialect: Dialect) -> Iterator[tuple[int, Row]]:
    """Each record from `dialect.line` on, with the line that it starts on."""
    lines = islice(lines, dialect.line - 1, None)
    if dialect.delimiter == " ":
        yield from (
            (number, split_at_spaces(line, dialect.width, dialect.path_first))
            for number, line in enumerate(lines, dialect.line)
        )
        return
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, quoting=quoting, strict=True
    )
    path_end, delimiter = f"(?:{SUFFIX_PATTERN})", re.escape(dialect.delimiter)
    swallowed = re.compile(rf"[\r\n][^\r\n]*{path_end}{delimiter}|{delimiter} ?\S*{path_end}[\r\n]", re.I)
    start = dialect.line
    try:
        for row in reader:
            end = dialect.line + reader.line_num
            if end > start + 1 and any(map(swallowed.search, row)):
                raise csv.Error("a quotation mark opens a cell that takes in the next records")
            yield start, row
            start = end
    except csv.Error as error:
        remedy = (
            "Use JSON Lines" if "limit" in str(error) else 'Put quotes around the whole cell, and double any " in it'
        )
        raise DataError(f"{path}, line {start}: {error}. {remedy}.") from None


def _find_dialect(path: Path, encoding: str, wanted: set[str], path_first: bool) -> Dialect:
    dialect = guess_dialect(list(islice(read_lines(path, encoding), _LINES_TO_LOOK_AT)), wanted, path_first)
    if dialect is None:
        raise DataError(f"{path} has no rows.")
    if dialect.delimiter == "\t":
        # Tab-separated captions are usually written raw, so a quotation mark in one is just text.
        try:
            deque(_rows(path, read_lines(path, encoding), dialect), maxlen=0)
        except DataError:
            return replace(dialect, quoted=False)
    return dialect


def _column_names(path: Path, dialect: Dialect) -> list[str]:
    if dialect.header is None:
        return [str(at) for at in range(dialect.width)]
    names = [name or f"column {at}" for at, name in enumerate(dialect.header)]
    if repeated := [name for at, name in enumerate(names) if normalize_name(name) in map(normalize_name, names[:at])]:
        raise DataError(f"{path}, line {dialect.line - 1}: two columns are named {repeated[0]!r}. Rename one.")
    return names
