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
from datamodules.fields import SUFFIX_PATTERN, plain
from datamodules.sources.layout import Layout, Row, guess_layout, split_at_spaces
from datamodules.sources.text import CHUNK_ROWS, ENCODING, Chunk, read_lines

_LINES_TO_LOOK_AT = 200


def read_delimited(path: Path, encoding: str = ENCODING, header_has: Collection[str] = ()) -> Iterator[Chunk]:
    """`header_has` names columns that mark the header, besides the conventional ones."""
    layout = _find_layout(path, encoding, {plain(name) for name in header_has})
    width, header = layout.width, layout.header
    names = _column_names(path, layout)
    cells: list[str] = []
    lines: list[int] = []
    for line, row in _rows(path, read_lines(path, encoding), layout):
        if len(row) != width or not row[0].strip() or row == header:
            if row == header or not "".join(row).strip():
                continue
            if len(row) < width or "".join(row[width:]).strip():
                remedy = (
                    f"Put quotes around text that has {layout.delimiter!r} in it" if len(row) > width else "Fill it in"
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


def _rows(path: Path, lines: Iterable[str], layout: Layout) -> Iterator[tuple[int, Row]]:
    """Each record from `layout.line` on, with the line that it starts on."""
    lines = islice(lines, layout.line - 1, None)
    if layout.delimiter == " ":
        yield from ((number, split_at_spaces(line, layout.width)) for number, line in enumerate(lines, layout.line))
        return
    quoting: Any = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced, quoting=quoting, strict=True)
    path_end, delimiter = f"(?:{SUFFIX_PATTERN})", re.escape(layout.delimiter)
    swallowed = re.compile(rf"[\r\n][^\r\n]*{path_end}{delimiter}|{delimiter} ?\S*{path_end}[\r\n]", re.I)
    start = layout.line
    try:
        for row in reader:
            end = layout.line + reader.line_num
            if end > start + 1 and any(map(swallowed.search, row)):
                raise csv.Error("a quotation mark opens a cell that takes in the next records")
            yield start, row
            start = end
    except csv.Error as error:
        remedy = (
            "Use JSON Lines" if "limit" in str(error) else 'Put quotes around the whole cell, and double any " in it'
        )
        raise DataError(f"{path}, line {start}: {error}. {remedy}.") from None


def _find_layout(path: Path, encoding: str, wanted: set[str]) -> Layout:
    layout = guess_layout(list(islice(read_lines(path, encoding), _LINES_TO_LOOK_AT)), wanted)
    if layout is None:
        raise DataError(f"{path} has no rows.")
    if layout.delimiter == "\t":
        # Tab-separated captions are usually written raw, so a quotation mark in one is just text.
        try:
            deque(_rows(path, read_lines(path, encoding), layout), maxlen=0)
        except DataError:
            return replace(layout, quoted=False)
    return layout


def _column_names(path: Path, layout: Layout) -> list[str]:
    if layout.header is None:
        return [str(at) for at in range(layout.width)]
    names = [name or f"column {at}" for at, name in enumerate(layout.header)]
    if repeated := [name for at, name in enumerate(names) if plain(name) in map(plain, names[:at])]:
        raise DataError(f"{path}, line {layout.line - 1}: two columns are named {repeated[0]!r}. Rename one.")
    return names
