"""Bad samples: an error under `on_error="raise"`, a record under `"skip"`."""

import errno
import logging
from dataclasses import dataclass, field

from datamodules.errors import DataError, DataModulesError, OptionError, StorageError

log = logging.getLogger(__name__)

MOST_IN_A_ROW = 100

# What the system says of one file. Any other complaint of its own is about the machine or the network.
_FILE_ERRORS = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "insufficient memory")  # Pillow's, torch's and libjpeg's words


def raise_unless_bad_sample(error: Exception, where: str) -> None:
    """Raise an error that another sample would have met as well."""
    if isinstance(error, OptionError | StorageError):
        raise error
    cause: BaseException | None = error
    while cause is not None:
        if _is_machine_fault(cause):
            reason = getattr(cause, "strerror", None) or str(cause) or "out of memory"
            raise StorageError(
                f"Cannot load {where}: {reason}. The fault is the machine's or the network's, not the sample's. "
                "Check the storage, and the limits on memory and open files."
            ) from error
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)


def _is_machine_fault(error: BaseException) -> bool:
    if isinstance(error, MemoryError | ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno not in (*_FILE_ERRORS, errno.EINVAL)  # a damaged file may ask for a seek before its start
    return isinstance(error, OSError | RuntimeError | ValueError) and any(
        words in str(error).lower() for words in _OUT_OF_MEMORY
    )


class BadSampleError(DataError):
    """Raised while a batch is put together, by code that knows which of its samples is to blame."""

    def __init__(self, slot: int, message: str) -> None:
        super().__init__(message)
        self.slot = slot


@dataclass(frozen=True)
class Failure:
    id: str
    message: str
    cause: BaseException | None = field(default=None, compare=False)

    @classmethod
    def of(cls, id: str, where: str, error: Exception) -> "Failure":
        """Raises if the sample is not to blame."""
        raise_unless_bad_sample(error, where)
        if isinstance(error, DataModulesError | OSError):
            cause = getattr(error, "strerror", None) or str(error)
        else:
            cause = f"{type(error).__name__}: {error}"
        return cls(id, f"{where}: {cause.rstrip('.')}", error)

    def error(self) -> DataError:
        error = DataError(f'{self.message}. Fix or remove the sample, or set on_error="skip".')
        error.__cause__ = self.cause
        return error

    def too_many(self) -> DataError:
        return DataError(f"{MOST_IN_A_ROW} samples in a row have failed, the last being {self.message}.")

    def __reduce__(self) -> tuple[object, ...]:
        return Failure, (self.id, self.message)  # a user's exception may not survive pickling


class Skipped(dict[str, str]):
    """What was wrong with each skipped sample, by id."""

    def __init__(self, allowed: bool = False) -> None:
        super().__init__()
        self.allowed, self.quiet = allowed, False

    def add(self, failure: Failure) -> None:
        if not self.allowed:
            raise failure.error()
        if failure.id not in self:
            self[failure.id] = failure.message
            if not self.quiet:
                log.warning("Skipped (%d so far): %s", len(self), failure.message)

    def reject(self, id: str, message: str) -> None:
        self.add(Failure(id, message))

    def report(self) -> None:
        if self:
            log.warning("Skipped %d bad samples:\n  %s", len(self), "\n  ".join(self.values()))
