"""CSV, TSV and `path label` lists, as spreadsheets, pandas and people write them."""

import csv
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.errors import DataError
from datamodules.sources.manifest.dialect import Dialect, Row, guess_dialect, split_at_spaces
from datamodules.sources.manifest.paths import have_suffixes
from datamodules.sources.naming import SUFFIX_PATTERN, normalize_name
from datamodules.sources.text import CHUNK_ROWS, ENCODING, Chunk, read_blocks, read_lines
from datamodules.table.columns import Arrow

_LINES_TO_LOOK_AT = 200
_BOM = "\ufeff"  # which starts each file that a spreadsheet saves


def read_delimited(
    path: Path, encoding: str = ENCODING, header_has: Collection[str] = (), path_first: bool = True
) -> Iterator[Chunk]:
    """`header_has` names columns that mark the header, besides the conventional ones."""
    dialect = _find_dialect(path, encoding, {normalize_name(name) for name in header_has}, path_first)
    return _chunks(path, encoding, dialect)


def _chunks(path: Path, encoding: str, dialect: Dialect) -> Iterator[Chunk]:
    """Arrow parses the file for as long as it is regular. Python takes the rest, and words any error."""
    names = _column_names(path, dialect)
    header = f"a header on line {dialect.line - 1}" if dialect.header else "no header"
    chunk = partial(
        Chunk,
        named=dialect.header is not None,
        form=f"cells parted by {dialect.delimiter!r} and {header}",
        is_typed=False,
    )
    for first, block in read_blocks(path, encoding, dialect.line):
        if (table := _regular_block(block, dialect, names)) is None:
            for cells, lines in _irregular(path, encoding, replace(dialect, line=first)):
                yield chunk({name: pa.array(cells[at :: len(names)]) for at, name in enumerate(names)}, lines)
            return
        kept = np.flatnonzero(~_are_no_records(table, dialect.header, path, first))
        if len(kept):
            table = table if len(kept) == len(table) else table.take(kept)
            yield chunk({name: table[name].combine_chunks() for name in names}, first + kept)


def _regular_block(block: bytes, dialect: Dialect, names: list[str]) -> pa.Table | None:
    """If each line is one record of the full width, with quotation marks only where all readers agree on them."""
    has_quotes = dialect.quoted and b'"' in block
    if has_quotes and (dialect.delimiter == " " or dialect.spaced or not _is_well_quoted(block, dialect.delimiter)):
        return None
    if dialect.delimiter == " " and b"\t" in block:
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char='"' if has_quotes else False, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if dialect.delimiter == " ":  # where a path may hold spaces, and several in a row part only two cells
        is_doubtful = any(pc.any(pc.equal(column, "")).as_py() for column in table.columns)
        ends_later = dialect.path_first and not have_suffixes(table[0]) and any(map(_names_images, table.columns[1:]))
        return None if is_doubtful or ends_later else table
    return pa.table([pc.ascii_ltrim(column, " ") for column in table.columns], names) if dialect.spaced else table


def _names_images(cells: Arrow) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, f"(?i)({SUFFIX_PATTERN})$")).as_py())


def _is_well_quoted(block: bytes, delimiter: str) -> bool:
    end = rf"\x{ord(delimiter):02x}\n"
    cells = rf'^(("([^"\n]|"")*"|[^"{end}][^{end}]*|)[{end}])*$'
    return bool(pc.match_substring_regex(pa.array([block], pa.large_binary()), cells)[0].as_py())


def _are_no_records(table: pa.Table, header: Row | None, path: Path, first: int) -> npt.NDArray[np.bool_]:
    """Blank rows, and the header again where files were joined."""
    blank, repeated = np.ones(len(table), bool), np.full(len(table), header is not None)
    for column in table.columns:
        if blank.any():
            blank &= np.asarray(pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)))
        if header and repeated.any():
            repeated &= np.asarray(pc.is_in(column, pa.array([*header, *(_BOM + name for name in header)])))
    for row in np.flatnonzero(repeated & ~blank).tolist():
        repeated[row] = _is_header_again([column[row].as_py() for column in table.columns], header, path, first + row)
    return np.asarray(blank | repeated)


def _is_header_again(row: Row, header: Row | None, path: Path, line: int) -> bool:
    if not header or not row or row[0].removeprefix(_BOM) not in header:
        return False
    names = [row[0].removeprefix(_BOM), *row[1:]]
    if names != header and sorted(names) == sorted(header):
        raise DataError(f"{path}, line {line} is the header again, in another order. Give the files as a list instead.")
    return names == header


def _irregular(path: Path, encoding: str, dialect: Dialect) -> Iterator[tuple[list[str], list[int]]]:
    """The cells of some records, end to end, and their lines."""
    width, header = dialect.width, dialect.header
    cells: list[str] = []
    lines: list[int] = []
    for line, row in _rows(path, read_lines(path, encoding), dialect):
        if _is_header_again(row, header, path, line):
            continue
        if len(row) != width or not row[0].strip():
            if not "".join(row).strip():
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
            yield cells, lines
            cells, lines = [], []
    if lines:
        yield cells, lines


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
    if dialect.delimiter == "\t" and not all(
        b'"' not in block or _is_well_quoted(block, "\t") for _, block in read_blocks(path, encoding, dialect.line)
    ):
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
