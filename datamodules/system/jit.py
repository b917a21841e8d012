"""Numba's compiler, with a cache on disk that knows all the sources of a function."""

import gc
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import xxhash
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.caching import FunctionCache

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from datamodules\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def jit(**options: Any) -> Callable[[F], F]:
    """`numba.njit(cache=True)` would look only at the function's own file, and keep old code of its callees."""

    def decorate(function: F) -> F:
        dispatcher = _dispatcher(function, **options)
        with suppress(RuntimeError):  # there is no folder to write to, so each run compiles
            dispatcher._cache = _Cache(function)
        compiled: F = dispatcher
        return compiled

    return decorate


def inner(**options: Any) -> Callable[[F], F]:
    """For a function that only compiled code calls. An entry for Python would often take longer to compile than it."""
    return jit(no_cpython_wrapper=True, **options)


def inline(**options: Any) -> Callable[[F], F]:
    """For a piece of a compiled function's inner loop. It can neither make nor return an array.

    In return it counts no references to its arguments, which would take an atomic instruction for each, on every call.
    """
    return lambda function: _dispatcher(function, no_cpython_wrapper=True, forceinline=True, _nrt=False, **options)


def _dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    options |= {"no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(**options)(function)
    # Numba would compile a function once more for each constant that it is called with.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, keywords: template(tuple(map(types.unliteral, args)), keywords)
    dispatcher.compile = _without_collecting()(dispatcher.compile)
    return dispatcher


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Compiling makes many objects, and each collection that they set off goes through all of torch's too."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def address_of(function: Any, arguments: tuple[Any, ...]) -> int:
    """Compile a function that returns nothing, for a `caller` of these Numba types."""
    function.compile(arguments)
    compiled = function.overloads[arguments]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def caller(arguments: tuple[Any, Any]) -> Any:
    """For compiled code: `call(address, first, second)`, which passes exceptions on.

    Numba's own function values would look their addresses up in Python, on every call from there.
    """

    def call(_: Any, address: Any, first: Any, second: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            convention = context.call_conv
            function = builder.inttoptr(args[0], ir.PointerType(convention.get_function_type(types.none, arguments)))
            status, _ = convention.call_function(builder, function, types.none, arguments, args[1:])
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)

        return types.void(types.intp, *arguments), emit

    intrinsic: Any = extending.intrinsic
    return intrinsic(call)


@cache
def _announce() -> None:
    log.info("Compiling the kernels that this recipe needs, for up to half a minute. Later runs will load them.")


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._is_slow = not function.__module__.startswith("datamodules.system")  # hashes take a moment
        sources = sorted(_sources(Path(function.__code__.co_filename)))
        content = xxhash.xxh3_128_hexdigest(b"".join(map(_read, sources)))
        self._cache_file._source_stamp = content, bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]

    def load_overload(self, signature: Any, context: Any) -> Any:
        compiled = super().load_overload(signature, context)
        if compiled is None and self._is_slow:
            _announce()
        return compiled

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
