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
from datamodules.loading.processes import Work, Worker, start_workers
from datamodules.loading.threads import ThreadPool, thread_number
from datamodules.loading.workspace import Allocate, Pinned, Recycler, Workspace
from datamodules.seeding import random_states_kept

T = TypeVar("T")

_FIELDS = 3  # large tensors in a batch, at most, as a rule
_SAMPLES_PER_THREAD = 4  # a batch keeps about one thread busy for every so many samples


@dataclass(frozen=True)
class Staffing:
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

    def __init__(self, work: Work, staffing: Staffing) -> None:
        self._work, self._staffing = work, staffing
        # Torch guards a pinned block against reuse only through a tensor of its own, which one from a worker is not.
        direct = None if staffing.in_processes else staffing.pinned
        self._allocate: Allocate = direct or Recycler(keep=_FIELDS * (staffing.ahead + 2))
        self._crew: _Crew | None = None

    def map(
        self, items: Iterable[T], task_of: Callable[[T], Any], describe: Callable[[T], str]
    ) -> Iterator[tuple[T, Any]]:
        """Each item with the result of its task. `task_of` may block: it runs on the worker's thread."""
        if not self._staffing.workers:
            workspace = Workspace(self._allocate, channels_last=self._staffing.channels_last)
            for item in items:
                task = task_of(item)
                with random_states_kept():
                    result = self._work(task, workspace)
                yield item, _pinned(result, self._staffing.pinned)
            return
        if self._crew is None or not self._crew.usable:
            self._crew = _Crew(self._work, self._staffing, self._allocate)
        crew, waiting = self._crew, iter(items)
        running: deque[tuple[T, Future[Any]]] = deque()
        try:
            while True:
                for item in islice(waiting, self._staffing.ahead - len(running)):
                    running.append((item, crew.submit(partial(task_of, item))))
                if not running:
                    return
                if not wait([running[0][1]], self._staffing.timeout or None).done:
                    raise WorkerError(
                        f"No batch came within timeout={self._staffing.timeout} s; it was to hold "
                        f"{describe(running[0][0])}. Check the storage, or raise the timeout."
                    )
                yield running[0][0], running.popleft()[1].result()
        except GeneratorExit:
            raise
        except BaseException:
            crew.close()
            raise
        finally:
            for _, future in running:
                future.cancel()

    def close(self) -> None:
        if self._crew:
            self._crew.close()


class _Crew:
    def __init__(self, work: Work, staffing: Staffing, allocate: Allocate) -> None:
        # Processes first: they are forked before our threads exist.
        self._workers = start_workers(staffing.workers, work, staffing.channels_last) if staffing.in_processes else []
        self._pool = ThreadPool(staffing.workers)
        workspace = Workspace(allocate, self._pool.spread, staffing.channels_last)
        self._make = partial(_make, work, self._workers, workspace, staffing.pinned)
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _dismiss, self._owner, self._workers, self._pool)

    @property
    def usable(self) -> bool:
        return self.close.alive and self._owner == os.getpid()

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        if not self.usable:
            raise WorkerError("The loader was closed in the middle of a pass.")
        return self._pool.submit(partial(self._make, task))


def _make(
    work: Work, workers: list[Worker], workspace: Workspace, pinned: Pinned | None, task: Callable[[], Any]
) -> Any:
    result = workers[thread_number() or 0](task(), workspace.allocate) if workers else work(task(), workspace)
    return _pinned(result, pinned)


def _pinned(result: Any, pinned: Pinned | None) -> Any:
    return result._replace(batch=apply_to_collection(result.batch, torch.Tensor, pinned.pin)) if pinned else result


def _dismiss(owner: int, workers: list[Worker], pool: ThreadPool) -> None:
    if owner == os.getpid():
        for worker in workers:
            worker.kill()
        pool.close(patience=1.0)
