"""Text files: a manifest's lines, the chunks of records that they become, and prompts."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

from datamodules.errors import DataError
from datamodules.sources import archives
from datamodules.sources.naming import conventional
from datamodules.table.columns import Arrow, Rows
from datamodules.table.fields import TEXT

MAX_LINE = 16 << 20  # characters
CHUNK_ROWS = 1 << 16
BLOCK = 2 << 20  # characters
ENCODING = "utf-8-sig"


class Chunk(NamedTuple):
    """Records, column by column. Without a header, columns are named "0", "1" and so on."""

    columns: dict[str, Arrow]
    lines: Sequence[int] | Rows | None = None
    named: bool = True
    form: str = "records"  # for the log
    is_typed: bool = True  # or else every cell is text


@contextmanager
def _opened(path: Path, encoding: str, newline: str | None) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(archives.file_at(path).open(), encoding, newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise not_text(path, encoding, error) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines with their ends, as the csv module wants them."""
    with _opened(path, encoding, "") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise DataError(f"{path}, line {number} is past the limit of {MAX_LINE:,} characters.")
            yield line


def read_blocks(path: Path, encoding: str, first: int = 1) -> Iterator[tuple[int, bytes]]:
    """Many whole lines at a time, from the line `first` on: the number of each block's first, and them in UTF-8."""
    with _opened(path, encoding, None) as file:
        for _ in range(first - 1):
            file.readline(MAX_LINE)
        while text := file.read(BLOCK):
            if len(rest := file.readline(MAX_LINE)) == MAX_LINE:
                raise DataError(
                    f"{path}, line {first + text.count(chr(10))} is past the limit of {MAX_LINE:,} characters."
                )
            block = (text + rest).encode()
            yield first, block if block.endswith(b"\n") else block + b"\n"
            first += block.count(b"\n")


def read_text(path: Path, encoding: str, limit: int = -1) -> str:
    with _opened(path, encoding, None) as file:
        return file.read(limit)


def not_text(path: Path, encoding: str, error: UnicodeError) -> DataError:
    return DataError(
        f"{path} is not text in {encoding.removesuffix('-sig').upper()}: {error}. "
        'Save it as UTF-8, or give its encoding, such as encoding="cp1252" or "utf-16". If it is compressed, unpack it.'
    )


def prompt_text(content: str, where: str) -> str:
    """Plain text without its final line end, or the "text" of a JSON object."""
    try:
        value = json.loads(content) if content.lstrip().startswith("{") or where.endswith(".json") else None
    except (ValueError, RecursionError) as error:
        if where.endswith(".json"):
            raise DataError(f"{where} is not valid JSON: {error}.") from None
        value = None  # "{red|blue} circle" is a prompt
    texts = [each for key, each in value.items() if conventional(key) == TEXT] if isinstance(value, dict) else [value]
    if value is None or not (texts or where.endswith(".json")):  # a caption may itself be written as JSON
        return content.removesuffix("\n").removesuffix("\r")
    if not texts or not isinstance(texts[0], str):
        raise DataError(f'{where} is JSON without a "text" string.')
    return well_formed(texts[0])


def well_formed(text: str) -> str:
    """JSON can hold half of an emoji, which is no character; it becomes the replacement sign."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
