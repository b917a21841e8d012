"""Plans: this rank's tasks for one pass over a split, from any position."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datamodules.loading.config import LoaderConfig
from datamodules.loading.context import Ranks
from datamodules.loading.images import Fetched
from datamodules.loading.kept import Progress
from datamodules.loading.read_ahead import ReadAhead
from datamodules.loading.samples import Samples, Task
from datamodules.sampling.grouping import Packs
from datamodules.sampling.order import Epoch, Order, Stint
from datamodules.sampling.steps import Batching
from datamodules.system.hashing import Hashes, digest, keyed
from datamodules.table.columns import Rows, first_rows
from datamodules.table.skipped import MOST_IN_A_ROW

log = logging.getLogger(__name__)

_COMPANION = 1 << 16  # keys from here on part the draws of a position's samples


class EpochKey(NamedTuple):
    """All that decides a pass. `frozen` keeps the first epoch's order, for `overfit_batches`."""

    ranks: Ranks
    seed: int
    epoch: int = 0
    frozen: bool = False
    earlier: tuple[Stint, ...] = ()  # if it was begun with other ranks or batch sizes

    def seeds(self, start: int, stop: int) -> Hashes:
        """The seeds of the samples at these positions."""
        return keyed(start + first_rows(stop - start), digest("samples", self.seed, self.epoch))


class Planned(NamedTuple):
    """A task in its pass. `reached` counts the samples that all ranks together have had after it."""

    task: Task
    reached: int = 0
    last: bool = False
    fetch: Callable[[], Mapping[str, Fetched]] | None = None  # waits for remote images


class Plan(ABC):
    def __init__(self, config: LoaderConfig) -> None:
        self.config = config

    def batching(self, key: EpochKey) -> Batching:
        return Batching(key.ranks.size, self.config.batch_size, self.config.training, self.config.drop_last)

    @abstractmethod
    def count(self, key: EpochKey, position: int = 0) -> int | None:
        """The number of steps, if it can be known."""

    @abstractmethod
    def tasks(self, samples: Samples, key: EpochKey, position: int) -> Iterator[Planned]: ...

    @abstractmethod
    def signature(self, key: EpochKey) -> str:
        """Differs if the order does."""


class TablePlan(Plan):
    def __init__(self, config: LoaderConfig, order: Order) -> None:
        super().__init__(config)
        self._order = order
        self._latest: tuple[object, Epoch] | None = None

    def epoch(self, key: EpochKey) -> Epoch:
        arguments = key.seed, 0 if key.frozen else key.epoch, self.batching(key), key.earlier
        latest = self._latest
        if latest is None or latest[0] != arguments:
            latest = self._latest = None  # or two orders would be in memory
            latest = self._latest = arguments, self._order.epoch(*arguments)
        return latest[1]

    def first_samples(self, samples: Samples, key: EpochKey, rank: int) -> Iterator[Task]:
        """The first sample of each of a rank's batches."""
        epoch = self.epoch(key)
        return (
            self._task(key, epoch, start, start + 1, samples.bucket_of)
            for start in epoch.steps.starts[:, rank].tolist()
        )

    def leave_out(self, key: EpochKey, indices: Rows) -> None:
        kept = self.epoch(key).indices
        self._order, self._latest = replace(self._order, only=np.setdiff1d(kept, indices)), None

    def count(self, key: EpochKey, position: int = 0) -> int:
        return len(self.epoch(key).steps_from(position))

    def signature(self, key: EpochKey) -> str:
        return self.epoch(key).signature

    def signature_under(self, key: EpochKey, batching: Batching) -> str | None:
        """That of the same epoch under another batching, if this decides the order."""
        if not self._order.follows_batching:
            return None
        return self._order.epoch(key.seed, 0 if key.frozen else key.epoch, batching, key.earlier).signature

    def tasks(self, samples: Samples, key: EpochKey, position: int) -> Iterator[Planned]:
        epoch = self.epoch(key)
        steps = epoch.steps_from(position)
        if not position and not self.config.drop_last and (left_out := len(epoch.indices) - steps.samples):
            log.info("At batch size 1 on %d ranks, this epoch leaves out %d samples.", key.ranks.size, left_out)
        starts, ends = steps.starts[:, key.ranks.rank], steps.ends[:, key.ranks.rank]
        with closing(ReadAhead(samples, epoch.indices, starts, ends, epoch.strays)) as ahead:
            for number in range(len(steps)):
                task = self._task(key, epoch, int(starts[number]), int(ends[number]), samples.bucket_of)
                yield Planned(task, int(steps.ends[number, -1]), number == len(steps) - 1, ahead.reserve(number))

    def _task(self, key: EpochKey, epoch: Epoch, start: int, end: int, bucket_of: Rows | None) -> Task:
        lanes = [epoch.indices] if epoch.companions is None else [epoch.indices, *epoch.companions]
        indices, seeds, replacements = epoch.indices[start:end], key.seeds(start, end), None
        if epoch.companions is not None:
            indices = np.concatenate([lane[start:end] for lane in lanes])
            seeds = np.concatenate([seeds, *(keyed(seeds, _COMPANION + number) for number in range(1, len(lanes)))])
        # Another sample might not fit into a pack, which therefore does without.
        if self.config.training and self.config.skip and not isinstance(self._order.grouping, Packs):
            # From half an epoch away, so that they suit the sampler, and seldom repeat a sample of the batch.
            positions = len(epoch.indices) // 2 + np.arange(start, end + MOST_IN_A_ROW)
            replacements = np.array([lane.take(positions, mode="wrap") for lane in lanes])
        return Task(
            indices,
            seeds,
            0 if bucket_of is None else int(bucket_of[indices[0]]),
            replacements,
            progress=Progress(key.epoch),
        )
