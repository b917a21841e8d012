"""Telling a text table's delimiter, title and header from its first lines."""

import csv
import re
from dataclasses import dataclass

from datamodules.labels.raw_labels import NUMBER
from datamodules.sources.naming import SUFFIX_PATTERN, conventional, is_image_name, normalize_name
from datamodules.table.fields import ID, IMAGE

Row = list[str]

_DELIMITERS = ("\t", ";", ",", "|", " ")
_PATH_FIRST = re.compile(rf"(.*?(?:{SUFFIX_PATTERN}))(?:\s+(.*))?", re.IGNORECASE)
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|\S+")  # Chinese and Japanese have no spaces
_WORDS_IN_A_CAPTION = 4
_STEM = re.compile(r"[a-z_-]+|[\w-]*[0-9][\w-]*")
_FILE_NAME = re.compile(r".*\S([/\\]\S.*|\.[A-Za-z]\w{1,4})")


@dataclass(frozen=True)
class Dialect:
    """Records start at `line`, counted from 1, after any title and header."""

    delimiter: str
    line: int = 1
    width: int = 0
    header: Row | None = None
    spaced: bool = False  # a space follows each delimiter
    quoted: bool = True
    path_first: bool = True


def guess_dialect(head: list[str], wanted: set[str], path_first: bool) -> Dialect | None:
    """`wanted` are names that mark the header, besides the conventional ones."""
    trials = [trial for delimiter in _DELIMITERS if (trial := _try(head, delimiter, wanted, path_first))]
    return max(trials, key=lambda trial: trial[0])[1] if trials else None


def split_at_spaces(line: str, width: int, path_first: bool) -> Row:
    """A path ends at its extension, so it may hold spaces; so may the last cell. With no width, numbers are cells."""
    match = _PATH_FIRST.fullmatch(line.strip()) if path_first else None
    if not match or line.lstrip().startswith('"'):
        cells = next(csv.reader([" ".join(line.split())], delimiter=" "))
        return [*cells[: width - 1], " ".join(cells[width - 1 :])] if 1 < width < len(cells) else cells
    path, rest = match.groups("")
    if width:
        return [path, *rest.split(maxsplit=max(0, width - 2))]
    if re.fullmatch(r"[-+.\d\s]*", rest):
        return [path, *rest.split()]
    words = rest.split()
    return (
        [path, *words]
        if is_image_name(words[0]) or (NUMBER.fullmatch(words[0]) and not is_wordy(rest))
        else [path, rest]
    )


def _try(
    head: list[str], delimiter: str, wanted: set[str], path_first: bool
) -> tuple[tuple[object, ...], Dialect] | None:
    """How well a delimiter fits, and the dialect under it."""
    numbered = [(number, row) for number, line in enumerate(head, 1) if any(row := _cells(line, delimiter, path_first))]
    if not numbered:
        return None
    rows = [row for _, row in numbered]
    start, has_header, certain = _start(rows, wanted)
    if has_header and _lacks_the_paths_name(rows[start], rows[start + 1 :]):
        rows[start] = [IMAGE, *rows[start]]
    number, widths = numbered[start][0], [_filled(row) for row in rows[start:]]
    width = widths[0] if has_header else min(max(widths[:2]), len(rows[start]))
    if delimiter == " " and not has_header and len(set(widths)) > 1:
        width = min(2, max(widths))  # as many labels as each image has
    agreeing = sum(len(row) >= width >= filled for row, filled in zip(rows[start:], widths, strict=True)) / len(widths)
    spaced = width > 1 and head[number - 1].count(delimiter + " ") >= width - 1
    dialect = Dialect(
        delimiter,
        number + has_header,
        width,
        rows[start][:width] if has_header else None,
        spaced,
        path_first=path_first,
    )
    return (certain and (delimiter != " " or agreeing > 0.5), width > 1, delimiter != " ", agreeing, width), dialect


def _lacks_the_paths_name(header: Row, records: list[Row]) -> bool:
    """As R writes a table, and as CelebA has it."""
    is_short = bool(records) and all(_filled(row) == _filled(header) + 1 and is_image_name(row[0]) for row in records)
    return (
        is_short and conventional(header[0]) not in (IMAGE, ID) and all(conventional(name) != IMAGE for name in header)
    )


def _cells(line: str, delimiter: str, path_first: bool) -> Row:
    try:
        if delimiter == " ":
            return split_at_spaces(line, 0, path_first)
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return [line]


def _filled(row: Row) -> int:
    return max(at + 1 for at, cell in enumerate(row) if cell)


def _start(rows: list[Row], wanted: set[str]) -> tuple[int, bool, bool]:
    """The table's first row, whether it is a header, and whether anything there was recognised."""
    first = next((at for at, row in enumerate(rows) if any(map(is_image_name, row))), None)
    width = max(map(_filled, rows)) if first is None else _filled(rows[first])
    known = [sum(bool(conventional(cell)) or normalize_name(cell) in wanted for cell in row) for row in rows[:first]]
    if headers := [
        at
        for at, count in enumerate(known)
        if count and _filled(rows[at]) >= min(2, width) and (first is not None or not _is_among_records(rows, at))
    ]:
        return max(headers, key=lambda at: (known[at], _filled(rows[at]) == width, -at)), True, True
    if first is None:
        return 0, _heads_numbers(rows), False
    if first and width > 1 and rows[first - 1] == [str(at) for at in range(width)]:
        return first, False, True  # what pandas writes above columns that have no names
    # Records above the first that names an image may have a misspelt path, or one without an extension.
    top = first
    while top and _filled(rows[top - 1]) == width:
        top -= 1
    start = next((at for at in range(top, first) if _is_record(rows[at], rows[first], rows[at + 1 :])), first)
    has_header = start > top and width > 1
    return start - has_header, has_header, True


def _is_among_records(rows: list[Row], at: int) -> bool:
    """A class may be called "mask" or "file". Then like rows lie above it, or other rows have that cell too."""
    own = rows[at]
    like = [row for row in rows if _filled(row) == _filled(own) and row != own]
    named = [place for place, cell in enumerate(own) if conventional(cell)]
    recurs = bool(named) and all(any(row[place] == own[place] for row in like) for place in named)
    return recurs or sum(_filled(row) == _filled(own) for row in rows[:at]) > 1


def _heads_numbers(rows: list[Row]) -> bool:
    """Whether the first row has a word above a column of numbers."""
    numeric = ([bool(NUMBER.fullmatch(cell)) for cell in column] for column in zip(*rows, strict=False))
    return len(rows) > 1 and len(rows[0]) > 1 and any(not top and all(rest) for top, *rest in numeric)


def is_wordy(text: str) -> bool:
    """Whether it has the length of a caption."""
    return len(_WORD.findall(text)) >= _WORDS_IN_A_CAPTION


def _is_record(row: Row, known: Row, below: list[Row]) -> bool:
    names_a_file = any(_STEM.fullmatch(cell) for cell, other in zip(row, known, strict=False) if is_image_name(other))

    def is_a_value(at: int, cell: str, other: str) -> bool:
        if is_image_name(other):
            return cell.isdecimal() or bool(_FILE_NAME.fullmatch(cell))
        repeats = bool(cell) and any(each[at : at + 1] == [cell] for each in below)
        return repeats or bool(NUMBER.fullmatch(cell)) or (names_a_file and is_wordy(cell) and is_wordy(other))

    return any(map(is_a_value, range(len(row)), row, known))
