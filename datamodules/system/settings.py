"""Noticing that the user has changed a transform or dataset in place."""

from enum import Enum
from typing import Any

_MOST_MEMBERS = 64  # a longer collection is data, of which only the identity and length are watched


def settings_of(value: Any, depth: int = 6) -> object:
    """A snapshot of the plain values that an object holds, to compare with a later one."""
    if value is None or isinstance(value, bool | int | float | str | Enum):
        return repr(value)
    if isinstance(value, dict | list | tuple):
        if not depth or len(value) > _MOST_MEMBERS:
            return id(value), len(value)
        return [settings_of(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value)]
    attributes = getattr(value, "__dict__", None) if depth and not isinstance(value, type) else None
    if not attributes or not isinstance(attributes, dict):
        return id(value)  # an array, say
    return type(value), {name: settings_of(each, depth - 1) for name, each in list(attributes.items())}
