"""Plans: this rank's tasks for one pass over a split, from any position."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.loading.batches import Task
from datamodules.loading.context import Job
from datamodules.loading.images import Fetched
from datamodules.loading.read_ahead import ReadAhead
from datamodules.loading.samples import Request, Samples
from datamodules.sampling.order import Epoch, Order
from datamodules.sampling.steps import Layout
from datamodules.system.hashing import Hashes, digest, keyed
from datamodules.table.columns import Rows
from datamodules.table.skipped import MOST_IN_A_ROW

log = logging.getLogger(__name__)


class Pass(NamedTuple):
    """Which pass this is. `frozen` keeps the first epoch's order, for `overfit_batches`."""

    seed: int
    epoch: int = 0
    frozen: bool = False

    def seeds(self, start: int, stop: int) -> Hashes:
        """The seeds of the samples at these positions."""
        return keyed(np.arange(start, stop), digest("samples", self.seed, self.epoch))


class Step(NamedTuple):
    """`reached` counts the samples that all ranks together have had after this step."""

    task: Task
    reached: int = 0
    last: bool = False
    fetch: Callable[[], Fetched] | None = None  # waits for remote images


class Plan(ABC):
    def __init__(self, job: Job, batch_size: int, training: bool) -> None:
        self.job, self.batch_size, self.training = job, batch_size, training

    @property
    def layout(self) -> Layout:
        return Layout(self.job.ranks.size, self.batch_size, self.training, self.training and self.job.options.drop_last)

    @abstractmethod
    def count(self, which: Pass, position: int = 0) -> int | None:
        """The number of steps, if it can be known."""

    @abstractmethod
    def steps(self, samples: Samples, which: Pass, position: int) -> Iterator[Step]: ...

    def signature(self, which: Pass) -> str:
        """Differs if the order does."""
        return ""


class TablePlan(Plan):
    def __init__(self, job: Job, batch_size: int, training: bool, samples: Samples, order: Order) -> None:
        super().__init__(job, batch_size, training)
        self._samples, self._order = samples, order
        self._latest: tuple[object, Epoch] | None = None

    def epoch(self, which: Pass) -> Epoch:
        key = which.seed, 0 if which.frozen else which.epoch, self.layout
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # or two orders would be in memory
            self._latest = key, self._order.epoch(*key)
        return self._latest[1]

    def first_samples(self, which: Pass, rank: int) -> Iterator[Request]:
        """The first sample of each of a rank's batches."""
        epoch = self.epoch(which)
        return (self._request(which, epoch, start, start + 1) for start in epoch.steps.starts[:, rank].tolist())

    def leave_out(self, which: Pass, indices: Rows) -> None:
        kept = self.epoch(which).indices
        self._order, self._latest = replace(self._order, only=np.setdiff1d(kept, indices)), None

    def count(self, which: Pass, position: int = 0) -> int:
        return len(self.epoch(which).steps_from(position))

    def signature(self, which: Pass) -> str:
        return self.epoch(which).signature

    def steps(self, samples: Samples, which: Pass, position: int) -> Iterator[Step]:
        epoch = self.epoch(which)
        steps = epoch.steps_from(position)
        if not position and not epoch.layout.drop_last and (left_out := len(epoch.indices) - steps.samples):
            log.info("At batch size 1 on %d ranks, this epoch leaves out %d samples.", epoch.layout.ranks, left_out)
        starts, ends = steps.starts[:, self.job.ranks.rank], steps.ends[:, self.job.ranks.rank]
        with closing(ReadAhead(samples, epoch.indices, starts, ends)) as ahead:
            for number in range(len(steps)):
                start, end = int(starts[number]), int(ends[number])
                task = Task(self._request(which, epoch, start, end), self._replacements(epoch, start, end))
                yield Step(task, int(steps.ends[number, -1]), number == len(steps) - 1, ahead.reserve(number))

    def _replacements(self, epoch: Epoch, start: int, end: int) -> Rows | None:
        """From half an epoch away, so that they suit the sampler, and seldom repeat a sample of the batch."""
        if not (self.training and self.job.skipped.allowed):
            return None
        return epoch.indices.take(len(epoch.indices) // 2 + np.arange(start, end + MOST_IN_A_ROW), mode="wrap")

    def _request(self, which: Pass, epoch: Epoch, start: int, end: int) -> Request:
        return Request(epoch.indices[start:end], which.seeds(start, end), self._samples.bucket(epoch.indices[start]))
