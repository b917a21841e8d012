"""Timing one loader, in a process of its own."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import psutil

T = TypeVar("T")

_pending: list[Callable[[], Any]] = []


class Measure(NamedTuple):
    first_batch: float  # seconds
    first_epoch: float  # samples a second
    rate: float  # samples a second, in later epochs
    memory: float  # MB


def isolated(work: Callable[[], T]) -> T:
    """Run in a fork, so that no contender inherits another's threads, caches or heap."""
    _pending[:] = [work]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run_pending).result()


def _run_pending() -> Any:
    return _pending[0]()


def measure(make: Callable[[], Iterable[Any]], seconds: float) -> Measure:
    before = memory()
    loader = make()
    start = time.perf_counter()
    sizes = (batch_size(batch) for batch in loader)
    samples = next(sizes)
    first_batch = time.perf_counter() - start
    first_epoch = (samples + sum(sizes)) / (time.perf_counter() - start)
    start, samples = time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        samples += sum(map(batch_size, loader))
    rate = samples / (time.perf_counter() - start)
    # Reading the memory takes time, so it gets a pass of its own.
    peak = max(memory() for number, _ in enumerate(islice(loader, 9)) if number.bit_count() == 1)
    return Measure(first_batch, first_epoch, rate, peak - before)


def memory() -> float:
    """MB in this process and its children, with each shared page counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):  # `webdataset` starts a curl for each shard
            total += process.memory_full_info().pss
    return total / 1e6


def batch_size(batch: Any) -> int:
    if not isinstance(batch, Mapping):
        return len(batch[-1])
    return len(next((batch[name] for name in ("img", "input_ids") if name in batch), next(iter(batch.values()))))
