"""Runs tasks ahead of the consumer, on threads or processes, and gives back their results in order."""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, TypeVar

from datamodules.errors import WorkerError
from datamodules.system.seeding import random_states_kept
from datamodules.workers.processes import Handler, Service, Worker, start_workers
from datamodules.workers.threads import ThreadPool
from datamodules.workers.workspace import Allocate, Pinned, Recycler, Workspace

T = TypeVar("T")

_FIELDS = 3  # large tensors in a batch, at most, as a rule
_SAMPLES_PER_THREAD = 4  # a batch keeps about one thread busy for every so many samples
_HELD_BY_THE_CONSUMER = 3  # batches, in a loop that does not hoard them

_service_numbers = count()


@dataclass(frozen=True)
class WorkerConfig:
    """Workers are processes if there is a `start_method`. Each is sent `depth` tasks at once, in any order."""

    workers: int
    start_method: str | None = None
    prefetch_factor: int = 2
    batch_size: int = 1
    timeout: float = 0
    channels_last: bool = False
    pinned: Pinned | None = None
    keeps_nothing: bool = False
    depth: int = 2

    @property
    def ahead(self) -> int:
        if self.start_method:
            return self.workers * self.prefetch_factor
        to_fill_the_threads = math.ceil(self.workers * min(1, _SAMPLES_PER_THREAD / self.batch_size))
        return 1 + self.prefetch_factor * to_fill_the_threads


class Runner:
    """Workers start with the first task, and stay until `close`, an error, or the runner's end."""

    def __init__(self, work: Handler, config: WorkerConfig, shared: "SharedWorkers | None" = None) -> None:
        self.service, self.config = Service(work, config.channels_last, config.keeps_nothing), config
        # Torch guards a pinned block against reuse only through a tensor of its own, which one from a worker is not.
        direct = None if config.start_method else config.pinned
        self._allocate: Allocate = direct or Recycler(keep=_FIELDS * (config.ahead + 2))
        self._workers = shared or SharedWorkers()

    def map(
        self, items: Iterable[T], task_of: Callable[[T], Any], describe: Callable[[T], str]
    ) -> Iterator[tuple[T, Any]]:
        """Each item with the result of its task. `task_of` may block: it runs on another thread."""
        config = self.config
        if not config.workers:
            workspace = Workspace(self._allocate, channels_last=config.channels_last)
            for item in items:
                task = task_of(item)
                with random_states_kept():
                    result = self.service.work(task, workspace)
                yield item, _pinned(result, config.pinned)
            return
        number, waiting = self._workers.join(self), iter(items)
        running: deque[tuple[T, Future[Any], WorkerPool]] = deque()  # a pool that was replaced ends with its tasks
        try:
            while True:
                for item in islice(waiting, config.ahead - len(running)):
                    pool = self._workers.pool(number)
                    make = pool.maker(number, self.service, self._allocate)
                    running.append((item, pool.submit(partial(_make, make, task_of, item, config.pinned)), pool))
                if not running:
                    return
                if config.timeout and not wait([running[0][1]], config.timeout).done:
                    raise WorkerError(
                        f"No batch came within timeout={config.timeout} s; it was to hold "
                        f"{describe(running[0][0])}. Check the storage, or raise the timeout."
                    )
                yield running[0][0], _first_result(running)
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, WorkerError | OSError) or not isinstance(error, Exception):
                for _, _, each in running:
                    each.close()
            self.close()
            raise
        finally:
            for _, future, _ in running:
                future.cancel()

    def close(self) -> None:
        self._workers.leave(self)


def _first_result(running: deque[tuple[Any, Future[Any], "WorkerPool"]]) -> Any:
    result = running[0][1].result()
    running.popleft()
    return result


def _make(make: Callable[[Any], Any], task_of: Callable[[T], Any], item: T, pinned: Pinned | None) -> Any:
    return _pinned(make(task_of(item)), pinned)


def _pinned(result: Any, pinned: Pinned | None) -> Any:
    return result._replace(batch=pinned.pin(result.batch)) if pinned else result


class SharedWorkers:
    """One pool for several runners, as for training and validation. A newcomer makes it start again with all."""

    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[Runner, int] = weakref.WeakKeyDictionary()
        self._pool: WorkerPool | None = None
        self._lock = threading.RLock()

    def join(self, runner: Runner) -> int:
        """The number of its service."""
        with self._lock:
            return self._numbers.setdefault(runner, next(_service_numbers))

    def leave(self, runner: Runner) -> None:
        with self._lock:
            self._numbers.pop(runner, None)
            if self._pool and not self._numbers:
                self._pool.close()

    def pool(self, number: int) -> "WorkerPool":
        with self._lock:
            if number not in self._numbers.values():
                raise WorkerError("The loader was closed in the middle of a pass.")
            if self._pool is None or not self._pool.usable or number not in self._pool.numbers:
                members = dict(self._numbers)
                if self._pool:
                    self._pool.close_if_idle()
                config = max((each.config for each in members), key=lambda each: each.workers)
                self._pool = WorkerPool({own: each.service for each, own in members.items()}, config)
            return self._pool


class WorkerPool:
    """Threads, which do the work themselves, or else wait for processes."""

    def __init__(self, services: dict[int, Service], config: WorkerConfig) -> None:
        self.numbers = set(services)
        workers: list[Worker] = []
        if config.start_method:  # first, so that they are forked before our threads exist
            most_lent = config.prefetch_factor + _HELD_BY_THE_CONSUMER
            workers = start_workers(config.workers, services, config.start_method, most_lent)
        self._turns = _Turns(workers) if workers else None
        self._threads = ThreadPool(config.workers * (config.depth if workers else 1))
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _shutdown, self._owner, workers, self._threads)

    @property
    def usable(self) -> bool:
        return self.close.alive and self._owner == os.getpid()

    def close_if_idle(self) -> None:
        if self.usable and self._threads.settle():
            self.close()

    def maker(self, number: int, service: Service, allocate: Allocate) -> Callable[[Any], Any]:
        """What does a task, on one of the pool's threads."""
        if self._turns:
            return partial(self._turns, number, allocate)
        workspace = Workspace(allocate, self._threads.spread, service.channels_last)
        return lambda task: service.work(task, workspace)

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        return self._threads.submit(work)


class _Turns:
    """Gives each task to the process that has the fewest."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._tasks, self._lock = dict.fromkeys(workers, 0), threading.Lock()

    def __call__(self, number: int, allocate: Allocate, task: Any) -> Any:
        with self._lock:
            worker = min(self._tasks, key=self._tasks.__getitem__)
            self._tasks[worker] += 1
        try:
            return worker(number, task, allocate)
        finally:
            with self._lock:
                self._tasks[worker] -= 1


def _shutdown(owner: int, workers: list[Worker], pool: ThreadPool) -> None:
    if owner == os.getpid():
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()
        pool.close(patience=1.0)
