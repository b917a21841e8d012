"""Worker processes. They keep Python's work for each sample off the GIL that training needs."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import platform
import signal
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from datamodules.errors import OptionError, WorkerError
from datamodules.workers.transport import Borrower, Channel, Lender, Parcel
from datamodules.workers.workspace import Allocate, Recycler, Workspace

Handler = Callable[[Any, Workspace], Any]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h

_parent_ends: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Service(NamedTuple):
    """A kind of task that workers do. If it `keeps_nothing` of a batch, it makes that right in shared memory."""

    work: Handler
    channels_last: bool
    keeps_nothing: bool


def can_fork() -> bool:
    """Only Linux does so safely, a daemon may have no children, and a program that chose spawn had its reasons."""
    is_daemon, method = multiprocessing.current_process().daemon, multiprocessing.get_start_method(allow_none=True)
    return sys.platform == "linux" and not is_daemon and method != "spawn"


def start_workers(count: int, services: Mapping[int, Service], method: str, most_lent: int) -> list["Worker"]:
    """Forked workers inherit the services. Others read one pickled copy, whose arrays they share."""
    _install_hook()
    if method == "fork":
        return [Worker(services, method, most_lent) for _ in range(count)]
    try:
        parcel, files = Lender().pack(services)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise OptionError(
            f"Workers that are not forked need transforms and datasets that can be pickled: {error}. "
            "Define them at the top level of a module, or set num_workers=0."
        ) from error
    workers = [Worker(None, method, most_lent) for _ in range(count)]
    for worker in workers:
        with suppress(ConnectionError):  # its first task will say how it died
            worker.channel.send(parcel, [each.descriptor for each in files])
    return workers


class Worker:
    """One process. Several threads may call it, so that its next task is waiting when it has done one."""

    def __init__(self, services: Mapping[int, Service] | None, method: str, most_lent: int) -> None:
        context: Any = multiprocessing.get_context(method)
        our_end, their_end = context.Pipe()
        self.channel, self._borrower = Channel(our_end), Borrower(most_lent)
        self._sending, self._latest_reply = threading.Lock(), threading.Lock()
        _parent_ends.add(self.channel)
        self._process = context.Process(
            target=_serve, args=(their_end, services, _handled_signals()), name="datamodules-worker", daemon=True
        )
        # A signal must wait until the child has put the parent's handlers away.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handled_signals())
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        their_end.close()

    def __call__(self, service: int, task: Any, allocate: Allocate) -> Any:
        reply_is_due = threading.Lock()  # held until this call has had its reply, for the next call to wait on
        try:
            with reply_is_due:
                with self._sending:
                    self.channel.send((service, task, self._borrower.returned()))
                    earlier, self._latest_reply = self._latest_reply, reply_is_due
                with earlier:
                    reply = self._receive(allocate)
        except (EOFError, ConnectionError):
            self._process.join(1.0)
            code = self._process.exitcode
            how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
            raise WorkerError(
                f"A loader worker {how}. If memory ran out, lower num_workers, batch_size or cache; "
                "num_workers=0 shows a crash in place."
            ) from None
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def kill(self) -> None:
        self._process.kill()

    def join(self) -> None:
        self._process.join()

    def _receive(self, allocate: Allocate) -> Any:
        # The process's own children may hold its pipe open after it has died.
        while not self.channel.has_message(1.0):
            if not self._process.is_alive():
                raise EOFError
        reply = self.channel.pipe.recv()
        return self._borrower.unpack(reply, self.channel, allocate) if isinstance(reply, Parcel) else reply


def _handled_signals() -> set[int]:
    """Those that the program acts on, as Lightning does by saving a checkpoint. An alarm may time a transform."""
    handled = {int(each) for each in signal.valid_signals() if callable(signal.getsignal(each))}
    return (handled | {signal.SIGINT, signal.SIGTERM}) - {signal.SIGALRM}


def _serve(pipe: Connection, services: Mapping[int, Service] | None, signals: set[int]) -> None:
    gc.freeze()  # the parent's garbage may hold pinned memory, which a fork must not free
    for number in signals:  # Ctrl-C and a scheduler's notice reach the whole group, but are the parent's to answer
        signal.signal(number, signal.SIG_DFL if number in (signal.SIGTERM, signal.SIGCHLD) else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    _reuse_freed_memory()
    channel, lender, recycler = Channel(pipe), Lender(), Recycler(keep=8)
    try:
        services = _unpacked(pipe.recv(), channel) if services is None else services
        while True:
            number, task, returned = pipe.recv()
            lender.take_back(returned)
            try:
                work, channels_last, keeps_nothing = services[number]
                workspace = Workspace(lender.allocate if keeps_nothing else recycler, channels_last=channels_last)
                parcel, files = lender.pack(work(task, workspace))
            except Exception as error:
                channel.send(_portable(error))
            else:
                channel.send(parcel, [each.descriptor for each in files])
    except (EOFError, OSError):
        os._exit(0)


def _reuse_freed_memory() -> None:
    """glibc would hand each large tensor back to the system, and touching new pages can take longer than the work."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def _unpacked(parcel: Parcel, channel: Channel) -> Mapping[int, Service]:
    """If that fails, as for a class that only a notebook has, each task fails with the reason."""
    try:
        services: Mapping[int, Service] = Borrower(1).unpack(parcel, channel)
    except Exception as error:
        return defaultdict(partial(Service, partial(_raise, error), False, False))
    return services


def _raise(error: Exception, *_: object) -> None:
    raise error


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a stand-in if it would not survive pickling."""
    trace = "".join(traceback.format_exception(error.__cause__ or error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a loader worker:\n{trace}")
    return error


def _close_parent_ends() -> None:
    for channel in list(_parent_ends):
        channel.close()


@cache
def _install_hook() -> None:
    os.register_at_fork(after_in_child=_close_parent_ends)
