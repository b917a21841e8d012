"""Writing files so that a reader, or a kill, never meets half of one."""

import csv
import os
import unicodedata
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


_FORMULA_LEADS = ("=", "+", "-", "@", "\t", "\r", "'")


def absolute(path: PathLike) -> Path:
    """YAML makes a number of a folder named 2024."""
    return Path(os.path.abspath(os.path.expanduser(str(path) if isinstance(path, int) else path)))


def nfc(name: str) -> str:
    """macOS stores "ä" as two characters; ids and class names are the same wherever the data was copied."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `unescaped` takes off."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_escaped(cell) for cell in row] for row in rows)


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell.startswith(_FORMULA_LEADS, 1) else cell


def _escaped(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_LEADS) else cell
