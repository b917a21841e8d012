"""CSV, TSV and `path label` lists, as spreadsheets, pandas and people write them."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from datamodules.errors import DataError
from datamodules.fields import IMAGE_SUFFIXES, PLUGIN_SUFFIXES, conventional, is_image_name, plain
from datamodules.sources.text import CHUNK_ROWS, ENCODING, Chunk, read_lines

_DELIMITERS = ("\t", ";", ",", "|", " ")
_LINES_TO_LOOK_AT = 200
_SUFFIX = "|".join(re.escape(suffix) for suffix in IMAGE_SUFFIXES + PLUGIN_SUFFIXES)
_PATH_FIRST = re.compile(rf"(.*?(?:{_SUFFIX}))(?:\s+(.*))?", re.IGNORECASE)

Row = list[str]


@dataclass(frozen=True)
class _Layout:
    """Records start at `line`, counted from 1, after any title and header."""

    delimiter: str
    line: int = 1
    width: int = 0
    header: Row | None = None
    spaced: bool = False  # a space follows each delimiter
    quoted: bool = True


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


def _rows(path: Path, lines: Iterable[str], layout: _Layout) -> Iterator[tuple[int, Row]]:
    """Each record from `layout.line` on, with the line that it starts on."""
    lines = islice(lines, layout.line - 1, None)
    if layout.delimiter == " ":
        yield from ((number, _split_at_spaces(line, layout.width)) for number, line in enumerate(lines, layout.line))
        return
    quoting: Any = csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced, quoting=quoting, strict=True)
    start = layout.line
    try:
        for row in reader:
            yield start, row
            start = layout.line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f'{path}, line {start}: {error}. Put quotes around the whole cell, and double any " in it.'
        ) from None


def _split_at_spaces(line: str, width: int) -> Row:
    """A path ends at its extension, so it may hold spaces; so may a last cell that is not a row of numbers."""
    match = _PATH_FIRST.fullmatch(line.strip())
    if not match or line.lstrip().startswith('"'):
        return next(csv.reader([" ".join(line.split())], delimiter=" "))
    path, rest = match.groups("")
    if width > 2 or re.fullmatch(r"[-+.\d\s]*", rest) or (rest and is_image_name(rest.split()[0])):
        return [path, *rest.split(maxsplit=width - 2 if width > 2 else -1)]
    return [path, rest]


def _find_layout(path: Path, encoding: str, wanted: set[str]) -> _Layout:
    head = list(islice(read_lines(path, encoding), _LINES_TO_LOOK_AT))
    trials = [trial for delimiter in _DELIMITERS if (trial := _try_layout(head, delimiter, wanted))]
    if not trials:
        raise DataError(f"{path} has no rows.")
    layout = max(trials, key=lambda trial: trial[0])[1]
    if layout.delimiter == "\t":
        # Tab-separated captions are usually written raw, so a quotation mark in one is just text.
        try:
            deque(_rows(path, read_lines(path, encoding), layout), maxlen=0)
        except DataError:
            return replace(layout, quoted=False)
    return layout


def _try_layout(head: list[str], delimiter: str, wanted: set[str]) -> tuple[tuple[object, ...], _Layout] | None:
    """How well a delimiter fits the first lines, and the layout under it."""
    rows: list[tuple[int, Row]] = []
    for number, line in enumerate(head, 1):
        try:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            row = [line]
        row = _split_at_spaces(line, 0) if delimiter == " " else [cell.strip() for cell in row]
        if any(row):
            rows.append((number, row))
    if not rows:
        return None
    first = next((at for at, (_, row) in enumerate(rows) if any(map(is_image_name, row))), None)
    filled = [max(at + 1 for at, cell in enumerate(row) if cell) for _, row in rows]
    header = _header_row(rows[:first], filled, first, wanted)
    if header is not None:
        start = header
    else:
        start = first or 0
        while start and filled[start - 1] == filled[start] and _looks_like_a_path(rows[start - 1][1], rows[start][1]):
            start -= 1
    number, row = rows[start]
    width = filled[start] if header is not None or start == len(rows) - 1 else max(filled[start : start + 2])
    width = min(width, len(row))
    agreeing = sum(len(each) >= width >= used for (_, each), used in zip(rows[start:], filled[start:], strict=True))
    score = header is not None or first is not None, width > 1, delimiter != " ", agreeing / len(rows[start:]), width
    spaced = width > 1 and head[number - 1].count(delimiter + " ") >= width - 1
    if header is None:
        return score, _Layout(delimiter, number, width, None, spaced)
    return score, _Layout(delimiter, number + 1, width, row[:width], spaced)


def _header_row(above: list[tuple[int, Row]], filled: list[int], first: int | None, wanted: set[str]) -> int | None:
    """Among the rows above the first that names an image: one with known names, or else the last if it fits."""
    widest = max(filled) if first is None else filled[first]
    known = [sum(bool(conventional(cell)) or plain(cell) in wanted for cell in row) for _, row in above]
    fitting = [at for at, count in enumerate(known) if count and filled[at] >= min(2, widest)]
    if fitting:
        return max(fitting, key=lambda at: (known[at], filled[at] == widest, -at))
    if (
        first
        and filled[first - 1] == widest > 1
        and not any(re.search(r"[/\\]|\.\w{2,5}$", cell) for cell in above[-1][1])
    ):
        return first - 1
    return None


def _looks_like_a_path(row: Row, record: Row) -> bool:
    """Whether `row` has a file's name where `record` has an image's."""
    return any(
        is_image_name(other) and re.fullmatch(r"\S*([/\\]\S+|\.\w+)", cell)
        for cell, other in zip(row, record, strict=False)
    )


def _column_names(path: Path, layout: _Layout) -> list[str]:
    if layout.header is None:
        return [str(at) for at in range(layout.width)]
    names = [name or f"column {at}" for at, name in enumerate(layout.header)]
    if repeated := [name for at, name in enumerate(names) if plain(name) in map(plain, names[:at])]:
        raise DataError(f"{path}, line {layout.line - 1}: two columns are named {repeated[0]!r}. Rename one.")
    return names
