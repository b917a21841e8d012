"""Worker processes, for the user's own Python code, which threads would run one at a time."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import weakref
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import torch

from datamodules.errors import OptionError, WorkerError
from datamodules.system.shared_memory import MappedFile
from datamodules.workers.transport import Parcel, pack, unpack
from datamodules.workers.workspace import Allocate, Recycler, Workspace

Handler = Callable[[Any, Workspace], Any]

_parent_ends: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def start_workers(count: int, work: Handler, channels_last: bool) -> list["Worker"]:
    """Forked workers inherit the work. Others read one pickled copy, whose arrays they share."""
    _install_hook()
    shared = MappedFile.anonymous()
    given: Handler | Parcel = work
    if multiprocessing.get_start_method() != "fork":
        try:
            given = pack(work, shared)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise OptionError(
                f"Workers that are not forked need transforms and datasets that can be pickled: {error}. "
                "Define them at the top level of a module, or set num_workers=0."
            ) from error
    return [Worker(given, shared, channels_last) for _ in range(count)]


class Worker:
    """One process, driven by one thread. Results come through shared memory that /dev/shm does not limit."""

    def __init__(self, work: Handler | Parcel, shared: MappedFile, channels_last: bool) -> None:
        self._scratch = MappedFile.anonymous()
        self._pipe, their_end = multiprocessing.Pipe()
        _parent_ends.add(self._pipe)
        self._process = multiprocessing.Process(
            target=_serve,
            args=(their_end, work, channels_last, _handled_signals()),
            name="datamodules-worker",
            daemon=True,
        )
        # A signal must wait until the child has put the parent's handlers away.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handled_signals())
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        their_end.close()
        for file in (shared, self._scratch):
            send_handle(self._pipe, file.descriptor, self._process.pid)

    def __call__(self, task: Any, allocate: Allocate) -> Any:
        try:
            self._pipe.send(task)
            # The process's own children may hold its pipe open after it has died.
            while not wait([self._pipe], 1.0):
                if not self._process.is_alive():
                    raise EOFError
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1.0)
            code = self._process.exitcode
            how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
            raise WorkerError(
                f"A loader worker {how}. If memory ran out, lower num_workers, batch_size or cache; "
                "num_workers=0 shows a crash in place."
            ) from None
        if isinstance(reply, BaseException):
            raise reply
        return unpack(reply, self._scratch, allocate)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _handled_signals() -> set[int]:
    """Those that the program acts on, as Lightning does by saving a checkpoint. An alarm may time a transform."""
    handled = {int(each) for each in signal.valid_signals() if callable(signal.getsignal(each))}
    return (handled | {signal.SIGINT, signal.SIGTERM}) - {signal.SIGALRM}


def _serve(pipe: Connection, given: Handler | Parcel, channels_last: bool, signals: set[int]) -> None:
    gc.freeze()  # the parent's garbage may hold pinned memory, which a fork must not free
    for number in signals:  # Ctrl-C and a scheduler's notice reach the whole group, but are the parent's to answer
        signal.signal(number, signal.SIG_DFL if number in (signal.SIGTERM, signal.SIGCHLD) else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    workspace = Workspace(Recycler(keep=8), channels_last=channels_last)
    try:
        shared, scratch = (MappedFile(recv_handle(pipe)) for _ in range(2))
        while True:
            task = pipe.recv()
            try:
                work = given = unpack(given, shared, None) if isinstance(given, Parcel) else given
                reply: Parcel | Exception = pack(work(task, workspace), scratch)
            except Exception as error:
                reply = _portable(error)
            pipe.send(reply)
    except (EOFError, OSError):
        os._exit(0)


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
    for pipe in list(_parent_ends):
        pipe.close()


@cache
def _install_hook() -> None:
    os.register_at_fork(after_in_child=_close_parent_ends)
