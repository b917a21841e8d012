"""Options as the plain values that loggers take, and that a checkpoint can be loaded with under `weights_only`."""

import os
from collections.abc import Mapping
from typing import Any

from datamodules.system.retry import without_secrets

NOT_PLAIN: Any = object()

_MOST_MEMBERS = 1000  # a longer list is data, not a setting
_SECRETS = ("storage_options", "token")


def as_plain(name: object, value: Any, depth: int = 3) -> Any:
    """NOT_PLAIN for code, data and credentials."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if name in _SECRETS and value:
        return NOT_PLAIN
    if type(value) is str:
        return value if without_secrets(value) == value else NOT_PLAIN
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) not in (dict, list, tuple) or len(value) > _MOST_MEMBERS or not depth:
        return NOT_PLAIN
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
    members = {}
    for key, member in pairs:
        members[key] = as_plain(key, member, depth - 1)
        if members[key] is NOT_PLAIN or type(key) not in (str, int):
            return NOT_PLAIN
    return members if isinstance(value, Mapping) else list(members.values())
