"""A pool of threads that make batches, and help with each other's when they have none."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

from numba.core.compiler_lock import global_compiler_lock

from datamodules.workers.workspace import Work

T = TypeVar("T")
_Queued = tuple[Future[Any], Callable[[], Any]] | None

_PATIENCE = 5.0  # seconds to wait for a thread before taking it for stalled

_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()
_here = threading.local()

tokenizer_lock = threading.Lock()  # a fast tokenizer keeps its padding settings in shared state


class ThreadPool:
    """Unlike ThreadPoolExecutor's, these threads cannot keep the program from ending when a read stalls."""

    def __init__(self, count: int) -> None:
        _install_hooks()
        self._queue: SimpleQueue[_Queued] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._threads = [
            threading.Thread(target=_serve, args=(self._queue,), name=f"datamodules-{number}", daemon=True)
            for number in range(count)
        ]
        for thread in self._threads:
            thread.start()
        _pools.add(self)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        self._queue.put((future, work))
        return future

    def spread(self, jobs: Sequence[Work]) -> None:
        """Do the jobs on this thread and on any that falls idle meanwhile."""
        if len(jobs) == 1:
            jobs[0]()
            return
        pending = iter(jobs)

        def drain() -> None:
            for job in pending:
                job()

        helpers = [self.submit(drain) for _ in range(min(len(self._threads), len(jobs)) - 1)]
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def settle(self) -> bool:
        """Wait a while for the work at hand, and say whether it is done."""
        return not wait(self._unfinished.copy(), _PATIENCE).not_done

    def retire(self) -> None:
        """Let the threads end when the work that they have is done."""
        for _ in self._threads:
            self._queue.put(None)

    def close(self, patience: float = _PATIENCE) -> None:
        _pools.discard(self)
        for future in self._unfinished.copy():
            future.cancel()
        self.retire()
        deadline = time.monotonic() + patience
        if not _in_a_pool():
            for thread in self._threads:
                thread.join(max(0.0, deadline - time.monotonic()))


def _in_a_pool() -> bool:
    return hasattr(_here, "queue")


def _serve(queue: SimpleQueue[_Queued]) -> None:
    _here.queue = queue
    while item := queue.get():
        _run(*item)
        del item  # or the batch would live on while this thread waits


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def _settle_all() -> None:
    """A child would inherit any lock that a busy thread holds, with no thread to release it."""
    if not _in_a_pool():
        for pool in list(_pools):
            pool.settle()


def _close_all() -> None:
    for pool in list(_pools):
        pool.close()


@cache
def _install_hooks() -> None:
    """Hooks before a fork run last to first, so the threads settle while they can still take these locks."""
    for lock in (global_compiler_lock, tokenizer_lock):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    os.register_at_fork(before=_settle_all, after_in_child=_pools.clear)
    atexit.register(_close_all)
