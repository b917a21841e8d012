"""The errors that a user can put right. Their messages name the place, the cause and the remedy."""

import difflib
from collections.abc import Iterable


class DataModulesError(Exception):
    """A mistake in the options or the data, as opposed to a bug."""


class OptionError(DataModulesError, ValueError):
    """An option is misspelt, out of range, or at odds with another."""


class DataError(DataModulesError, ValueError):
    """The data cannot be read as it is."""


class StorageError(DataError):
    """The machine, the network or a whole shard is at fault. No one sample is to blame, so none is skipped for it."""


class ResumeError(DataModulesError):
    """A checkpoint does not fit the data or the options of this run."""


class WorkerError(DataModulesError, RuntimeError):
    """A worker died or stalled."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else lists them."""
    choices = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {summarize(choices, 20)}."


def summarize(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, quoted, and how many are left."""
    listed = list(items)
    shown = ", ".join(repr(str(item)) for item in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"
