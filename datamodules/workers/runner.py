"""Runs tasks ahead of the consumer, on threads or processes, and gives back their results in order."""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection

from datamodules.errors import WorkerError
from datamodules.system.seeding import random_states_kept
from datamodules.workers.processes import Handler, Worker, start_workers
from datamodules.workers.threads import ThreadPool, thread_number
from datamodules.workers.workspace import Allocate, Pinned, Recycler, Workspace

T = TypeVar("T")

_FIELDS = 3  # large tensors in a batch, at most, as a rule
_SAMPLES_PER_THREAD = 4  # a batch keeps about one thread busy for every so many samples


@dataclass(frozen=True)
class WorkerConfig:
    workers: int
    in_processes: bool
    prefetch_factor: int = 2
    batch_size: int = 1
    timeout: float = 0
    channels_last: bool = False
    pinned: Pinned | None = None

    @property
    def ahead(self) -> int:
        if self.in_processes:
            return self.workers * self.prefetch_factor
        to_fill_the_threads = math.ceil(self.workers * min(1, _SAMPLES_PER_THREAD / self.batch_size))
        return 1 + self.prefetch_factor * to_fill_the_threads


class Runner:
    """Workers start with the first task, and stay until `close`, an error, or the runner's end."""

    def __init__(self, work: Handler, config: WorkerConfig) -> None:
        self._work, self._config = work, config
        # Torch guards a pinned block against reuse only through a tensor of its own, which one from a worker is not.
        direct = None if config.in_processes else config.pinned
        self._allocate: Allocate = direct or Recycler(keep=_FIELDS * (config.ahead + 2))
        self._pool: WorkerPool | None = None

    def map(
        self, items: Iterable[T], task_of: Callable[[T], Any], describe: Callable[[T], str]
    ) -> Iterator[tuple[T, Any]]:
        """Each item with the result of its task. `task_of` may block: it runs on the worker's thread."""
        if not self._config.workers:
            workspace = Workspace(self._allocate, channels_last=self._config.channels_last)
            for item in items:
                task = task_of(item)
                with random_states_kept():
                    result = self._work(task, workspace)
                yield item, _pinned(result, self._config.pinned)
            return
        if self._pool is None or not self._pool.usable:
            self._pool = WorkerPool(self._work, self._config, self._allocate)
        pool, waiting = self._pool, iter(items)
        running: deque[tuple[T, Future[Any]]] = deque()
        try:
            while True:
                for item in islice(waiting, self._config.ahead - len(running)):
                    running.append((item, pool.submit(partial(task_of, item))))
                if not running:
                    return
                if not wait([running[0][1]], self._config.timeout or None).done:
                    raise WorkerError(
                        f"No batch came within timeout={self._config.timeout} s; it was to hold "
                        f"{describe(running[0][0])}. Check the storage, or raise the timeout."
                    )
                yield running[0][0], running.popleft()[1].result()
        except GeneratorExit:
            raise
        except BaseException:
            pool.close()
            raise
        finally:
            for _, future in running:
                future.cancel()

    def close(self) -> None:
        if self._pool:
            self._pool.close()


class WorkerPool:
    def __init__(self, work: Handler, config: WorkerConfig, allocate: Allocate) -> None:
        # Processes first: they are forked before our threads exist.
        self._workers = start_workers(config.workers, work, config.channels_last) if config.in_processes else []
        self._threads = ThreadPool(config.workers)
        workspace = Workspace(allocate, self._threads.spread, config.channels_last)
        self._make = partial(_make, work, self._workers, workspace, config.pinned)
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _shutdown, self._owner, self._workers, self._threads)

    @property
    def usable(self) -> bool:
        return self.close.alive and self._owner == os.getpid()

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        if not self.usable:
            raise WorkerError("The loader was closed in the middle of a pass.")
        return self._threads.submit(partial(self._make, task))


def _make(
    work: Handler, workers: list[Worker], workspace: Workspace, pinned: Pinned | None, task: Callable[[], Any]
) -> Any:
    result = workers[thread_number() or 0](task(), workspace.allocate) if workers else work(task(), workspace)
    return _pinned(result, pinned)


def _pinned(result: Any, pinned: Pinned | None) -> Any:
    return result._replace(batch=apply_to_collection(result.batch, torch.Tensor, pinned.pin)) if pinned else result


def _shutdown(owner: int, workers: list[Worker], pool: ThreadPool) -> None:
    if owner == os.getpid():
        for worker in workers:
            worker.kill()
        pool.close(patience=1.0)
