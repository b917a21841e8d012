"""Asking a server again until it answers. No credential reaches a message."""

import logging
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import NamedTuple, TypeVar

from datamodules.errors import StorageError

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 600.0  # seconds, with a server that has answered before
ATTEMPTS = 7  # with one that never has, whose address may well be mistyped
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_SECONDS_BETWEEN_WARNINGS = 30
_TRY_LATER = (408, 429, 503)

_answered: set[str] = set()
_warned_at = 0.0
_this_thread = threading.local()
_jitter = random.SystemRandom()  # so that ranks do not all come back at once


class NotFoundError(StorageError):
    """There is no file at the URL."""


class RefusedError(StorageError):
    """The server does not let us have the file."""


class _Fault(NamedTuple):
    reason: str
    status: int
    lasting: type[StorageError] | None  # the error to raise, if asking again is of no use
    retry_after: float


def without_secrets(text: str) -> str:
    """Without the user, password and query of any URL in it."""
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*", r"\1", re.sub(r"://([^/\s]*|[^/\s:]+:(?!\d+/)[^\s@]*)@", "://", text))


def unless_abandoned(abandoned: threading.Event, work: Callable[[], T]) -> T:
    """Do the work, on a thread that serves no other owner. Once the event is set, it no longer retries."""
    _this_thread.abandoned = abandoned
    return work()


def retrying(request: Callable[[], T], title: str, server: str) -> T:
    deadline, abandoned = time.monotonic() + PATIENCE, getattr(_this_thread, "abandoned", None) or threading.Event()
    for attempt in count(1):
        try:
            answer = request()
        except Exception as error:
            fault = _fault_of(error, over_http=title.startswith("http"))
        else:
            _answered.add(server)
            return answer
        backoff = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(attempt - 1, 16)) * _jitter.uniform(0.75, 1.25)
        pause, is_known = max(backoff, fault.retry_after), server in _answered or fault.status in _TRY_LATER
        if fault.lasting or time.monotonic() + pause > deadline or not (is_known or attempt < ATTEMPTS):
            break
        if pause > 1 and threading.main_thread().is_alive():
            _warn(title, fault, deadline)
        if abandoned.wait(pause) or not threading.main_thread().is_alive():
            break
    # Raised out here, so that it does not carry the first error, whose text may hold a signed URL.
    raise (fault.lasting or StorageError)(f"{title} cannot be read (attempt {attempt}): {fault.reason}")


def _fault_of(error: Exception, over_http: bool) -> _Fault:
    # Over HTTP, fsspec reports a dropped connection as a missing file, with the true cause attached.
    cause = (error.__cause__ if over_http and isinstance(error, FileNotFoundError) else None) or error
    response = getattr(cause, "response", cause)  # aiohttp's errors have the status and headers themselves
    status = getattr(response, "status", None) or getattr(response, "status_code", 0)
    lasting: type[StorageError] | None = None
    if status == 404 or isinstance(cause, FileNotFoundError):
        lasting = NotFoundError
    elif (400 <= status < 500 and status not in _TRY_LATER) or isinstance(cause, PermissionError):
        lasting = RefusedError
    elif isinstance(cause, ImportError | NotImplementedError | TypeError | ValueError):
        lasting = StorageError
    reason = without_secrets(f"the server answers {status}" if status else f"{type(cause).__name__}: {cause}")
    return _Fault(reason, status, lasting, _seconds((getattr(response, "headers", None) or {}).get("Retry-After", "")))


def _seconds(retry_after: str) -> float:
    """The header has a number of seconds, or a date."""
    with suppress(ValueError):
        return (
            int(retry_after) if retry_after.isdigit() else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    return 0


def _warn(title: str, fault: _Fault, deadline: float) -> None:
    global _warned_at
    if (now := time.monotonic()) > _warned_at + _SECONDS_BETWEEN_WARNINGS:
        _warned_at = now
        log.warning("%s cannot be read now (%s). Trying for up to %d s more.", title, fault.reason, deadline - now)
