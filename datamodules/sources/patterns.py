"""Fields from a path: `{name}` is a field and `*` is anything, both within one name; `**` spans folders."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import pyarrow as pa

from datamodules.errors import DataError, OptionError, summarize
from datamodules.sources import listing
from datamodules.sources.naming import look_like_splits, names_of
from datamodules.system.files import nfc
from datamodules.table import Column, Values
from datamodules.table.fields import ID, IMAGE_FIELDS, LABEL, REPEATS
from datamodules.table.skipped import Skipped

log = logging.getLogger(__name__)

_TOKEN = re.compile(r"(\*\*/|\*\*|\*|\{\w+(?::d)?\})")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*?"}
_MOST_TOKENS = 12  # matching may take time that grows with this power of a name's length


def is_pattern(text: str) -> bool:
    return _TOKEN.search(text) is not None


def compiled(pattern: str) -> re.Pattern[str]:
    """Where a name could be cut in several places, the fields take as much of it as they can."""
    if not isinstance(pattern, str):
        raise OptionError(f"pattern must be text, not {pattern!r}. In YAML, put it in quotes.")
    pieces = _TOKEN.split(nfc(pattern).replace("\\", "/").removeprefix("./"))
    fields = [token[1:-1].removesuffix(":d") for token in pieces[1::2] if token not in _WILDCARDS]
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
            name, _, digits = piece[1:-1].partition(":")
            value = "[0-9]+" if digits or name == REPEATS else "[^/]+"
            expression += f"(?P={name})" if f"(?P<{name}>" in expression else f"(?P<{name}>{value})"
    return re.compile(expression, re.IGNORECASE)


def matches(
    root: Path,
    pattern: str,
    accepts: Callable[[Path, str], bool],
    ignore: Collection[str],
    skipped: Skipped | None = None,
) -> dict[str, dict[str, str]]:
    """The fields of each file below `root` that fits. Given `skipped`, a few that do not, among like ones, are bad."""
    expression, ignored = compiled(pattern), set(ignore)
    names = [name for name in listing.walk(root) if not ignored or ignored.isdisjoint(name.split("/")[:-1])]
    found = {
        name: match.groupdict() for name in names if (match := expression.fullmatch(nfc(name))) and accepts(root, name)
    }
    if not found:
        raise DataError(f"No file in {root} fits the pattern {pattern!r}. Its paths are such as {summarize(names, 3)}.")
    _check_splits_are_not_merged(found, pattern)
    if skipped is not None:
        alike = set(map(_folder_and_suffix, found))
        misfits = [
            name for name in names if name not in found and _folder_and_suffix(name) in alike and accepts(root, name)
        ]
        if 2 * len(misfits) < len(found):
            for name in misfits:
                skipped.reject(name, f"{root / name} does not fit the pattern {pattern!r}, as the files beside it do")
    log.info("%d of the %d files in %s fit the pattern %r.", len(found), len(names), root, pattern)
    return found


def _folder_and_suffix(name: str) -> tuple[str, str]:
    return name.rpartition("/")[0], name.rpartition(".")[2]


def sample_fields(pattern: str) -> dict[str, str]:
    """The name in the pattern of each field that it gives a sample."""
    present = list(compiled(pattern).groupindex)
    if taken := [name for name in present if name in (ID, *IMAGE_FIELDS)]:
        raise OptionError(f"The pattern cannot set the field {taken[0]!r}. Write * or another name there.")
    label = next((name for name in names_of(LABEL) if name in present), None)
    return {LABEL if name == label else name: name for name in present}


def columns_from(paths: Sequence[str | None], pattern: str, where: str) -> dict[str, Column]:
    """The fields of paths that a manifest or a shard lists, all of which must fit."""
    expression = compiled(pattern)
    found = [expression.fullmatch(nfc(path)) if path else None for path in paths]
    if strays := [path for path, match in zip(paths, found, strict=True) if path and not match]:
        raise DataError(f"{where} has {summarize(strays, 3)}, which does not fit the pattern {pattern!r}.")
    _check_splits_are_not_merged(filter(None, paths), pattern)
    return {
        field: Values(pa.array([match and match[name] for match in found], pa.string()))
        for field, name in sample_fields(pattern).items()
    }


def _check_splits_are_not_merged(found: Iterable[str], pattern: str) -> None:
    tops = {name.partition("/")[0] for name in found} if pattern.startswith("*") and "{split}" not in pattern else set()
    if look_like_splits(tops):
        raise DataError(
            f"The star that starts the pattern {pattern!r} takes in {summarize(sorted(tops))}, which would all be "
            "trained on. Start it with {split}/ to keep them apart, or with another field, such as {part}/, to merge."
        )
