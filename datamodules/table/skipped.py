"""Bad samples: an error under `on_error="raise"`, a record under `"skip"`."""

import logging
from dataclasses import dataclass, field

from datamodules.errors import DataError, DataModulesError

log = logging.getLogger(__name__)

MOST_IN_A_ROW = 100


@dataclass(frozen=True)
class Failure:
    id: str
    message: str
    cause: BaseException | None = field(default=None, compare=False)

    @classmethod
    def of(cls, id: str, where: str, error: Exception) -> "Failure":
        plainly = isinstance(error, DataModulesError | OSError)
        cause = getattr(error, "strerror", None) or (error if plainly else f"{type(error).__name__}: {error}")
        return cls(id, f"{where}: {str(cause).rstrip('.')}", error)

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
