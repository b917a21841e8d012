"""Text files: a manifest's lines, the chunks of records that they become, and prompts."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.errors import DataError
from datamodules.sources.naming import conventional
from datamodules.table.fields import TEXT

MAX_LINE = 16 << 20  # characters
CHUNK_ROWS = 1 << 16
ENCODING = "utf-8-sig"


class Chunk(NamedTuple):
    """Records, column by column. Without a header, columns are named "0", "1" and so on."""

    columns: dict[str, list[Any]]
    lines: Sequence[int] | None = None
    named: bool = True


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines with their ends, as the csv module wants them."""
    with path.open(encoding=encoding, newline="") as file:
        number = 0
        try:
            while line := file.readline(MAX_LINE):
                number += 1
                if len(line) == MAX_LINE:
                    raise DataError(f"{path}, line {number} is past the limit of {MAX_LINE:,} characters.")
                yield line
        except UnicodeError as error:
            raise not_text(path, encoding, error) from None


def read_text(path: Path, encoding: str, limit: int = -1) -> str:
    try:
        with path.open(encoding=encoding) as file:
            return file.read(limit)
    except UnicodeError as error:
        raise not_text(path, encoding, error) from None


def not_text(path: Path, encoding: str, error: UnicodeError) -> DataError:
    return DataError(
        f"{path} is not text in {encoding.removesuffix('-sig').upper()}: {error}. "
        'Save it as UTF-8, or give its encoding, such as encoding="cp1252" or "utf-16".'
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
