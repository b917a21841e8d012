"""Numba's compiler, with a cache on disk that knows all the sources of a function."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import xxhash
from numba.core.caching import FunctionCache

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from datamodules\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def jit(**options: Any) -> Callable[[F], F]:
    """`numba.njit(cache=True)` would look only at the function's own file, and keep old code of its callees."""

    def decorate(function: F) -> F:
        dispatcher: Any = numba.njit(**options)(function)
        with suppress(RuntimeError):  # there is no folder to write to, so each run compiles
            dispatcher._cache = _Cache(function)
        compiled: F = dispatcher
        return compiled

    return decorate


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        sources = sorted(_sources(Path(function.__code__.co_filename)))
        content = xxhash.xxh3_128_hexdigest(b"".join(map(_read, sources)))
        self._cache_file._source_stamp = content, bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs only the next run's time
            super().save_overload(signature, compiled)


@cache
def _sources(path: Path) -> frozenset[Path]:
    """The file, and all those of this package that it imports, directly or not."""
    found = {path}
    for module, names in _IMPORT.findall(_read(path)):
        base = _PACKAGE.joinpath(*module.decode().split("."))
        candidates = [base, *(base / name for name in re.findall(r"\w+", names.decode()))]
        for imported in filter(Path.is_file, (each.with_suffix(".py") for each in candidates)):
            found |= _sources(imported)
    return frozenset(found)


@cache
def _read(path: Path) -> bytes:
    return path.read_bytes()
