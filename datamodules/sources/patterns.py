"""Fields from a path: `{name}` is a field and `*` is anything, both within one name; `**` spans folders."""

import logging
import re
from collections.abc import Callable, Collection
from pathlib import Path

from datamodules.errors import DataError, OptionError, summarize
from datamodules.sources import listing
from datamodules.sources.naming import look_like_splits
from datamodules.system.files import nfc

log = logging.getLogger(__name__)

_TOKEN = re.compile(r"(\*\*/|\*\*|\*|\{\w+\})")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*?"}
_MOST_TOKENS = 12  # matching may take time that grows with this power of a name's length


def is_pattern(text: str) -> bool:
    return _TOKEN.search(text) is not None


def compiled(pattern: str) -> re.Pattern[str]:
    """Where a name could be cut in several places, the fields take as much of it as they can."""
    pieces = _TOKEN.split(nfc(pattern).replace("\\", "/").removeprefix("./"))
    fields = [token[1:-1] for token in pieces[1::2] if token not in _WILDCARDS]
    if (
        len(pieces) // 2 > _MOST_TOKENS
        or not all(map(str.isidentifier, fields))
        or re.search("[{}]", "".join(pieces[::2]))
    ):
        raise OptionError(
            f"The pattern {pattern!r} needs a plain name in each pair of braces, "
            f"and at most {_MOST_TOKENS} fields and stars."
        )
    expression = ""
    for at, piece in enumerate(pieces):
        if at % 2 == 0:
            expression += re.escape(piece)
        elif piece in _WILDCARDS:
            expression += _WILDCARDS[piece]
        else:
            expression += f"(?P={piece[1:-1]})" if piece in pieces[1:at:2] else f"(?P<{piece[1:-1]}>[^/]+)"
    return re.compile(expression, re.IGNORECASE)


def matches(
    root: Path, pattern: str, accepts: Callable[[Path, str], bool], ignore: Collection[str]
) -> dict[str, dict[str, str]]:
    """The fields of each file below `root` that fits."""
    expression, ignored = compiled(pattern), set(ignore)
    names = [name for name in listing.walk(root) if not ignored or ignored.isdisjoint(name.split("/")[:-1])]
    found = {
        name: match.groupdict() for name in names if (match := expression.fullmatch(nfc(name))) and accepts(root, name)
    }
    if not found:
        raise DataError(f"No file in {root} fits the pattern {pattern!r}. Its paths are such as {summarize(names, 3)}.")
    _check_splits_are_not_merged(found, pattern)
    log.info("%d of the %d files in %s fit the pattern %r.", len(found), len(names), root, pattern)
    return found


def _check_splits_are_not_merged(found: dict[str, dict[str, str]], pattern: str) -> None:
    tops = {name.partition("/")[0] for name in found} if pattern.startswith("*") and "{split}" not in pattern else set()
    if look_like_splits(tops):
        raise DataError(
            f"The star that starts the pattern {pattern!r} takes in {summarize(sorted(tops))}, which would all be "
            "trained on. Start it with {split}/ to keep them apart, or with another field, such as {part}/, to merge."
        )
