"""Orders in which a sample's shape or length decides its batch."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from datamodules.sampling.steps import Batching
from datamodules.table.columns import Rows

Random = np.random.RandomState | None  # None keeps the order as far as it can be
_STEPS_SORTED_TOGETHER = 50


class Grouping(ABC):
    @abstractmethod
    def batches(self, indices: Rows, batching: Batching, random: Random) -> tuple[Rows, Rows]:
        """The positions in `indices`, batch after batch, and the cuts between the batches."""


@dataclass(frozen=True)
class ByBucket(Grouping):
    bucket_of: Rows

    def batches(self, indices: Rows, batching: Batching, random: Random) -> tuple[Rows, Rows]:
        buckets = self.bucket_of[indices]
        bounds = np.append(0, np.bincount(buckets).cumsum())
        starts = np.concatenate([np.arange(low, high, batching.batch_size) for low, high in pairwise(bounds)])
        if batching.batch_size == 1 and not batching.training:
            # What the ranks cannot share out joins a sample of its own bucket, and so keeps its shape.
            seconds = np.concatenate([np.arange(low + 1, high, 2) for low, high in pairwise(bounds)])
            starts = np.delete(starts, seconds[: len(starts) % batching.ranks if len(starts) > batching.ranks else 0])
        sizes = np.diff(starts, append=len(indices))
        kept = np.flatnonzero(sizes == batching.batch_size) if batching.drop_last else np.arange(len(starts))
        kept = random.permutation(kept) if random else kept
        return joined(np.argsort(buckets, kind="stable"), starts[kept], sizes[kept])


@dataclass(frozen=True)
class ByLength(Grouping):
    """The ranks of a step get like lengths too, so that none waits for another."""

    lengths: Rows

    def batches(self, indices: Rows, batching: Batching, random: Random) -> tuple[Rows, Rows]:
        step = batching.ranks * batching.batch_size
        # Dropping comes first, or it would always be the shortest that go.
        count = len(indices) - len(indices) % step if batching.drop_last else len(indices)
        order = np.lexsort((-self.lengths[indices[:count]], np.arange(count) // (_STEPS_SORTED_TOGETHER * step)))
        full = order[: count - count % step].reshape(-1, step)
        full[:] = full[random.permutation(len(full))] if random else full
        return order, np.append(np.arange(0, count, batching.batch_size), count)


@dataclass(frozen=True)
class Packs(Grouping):
    """Each batch has up to `budget` tokens. With `span`, only so many neighbours in the order are packed together.

    The longest sample goes first, into the fullest batch that has room. So the number of batches depends on the
    lengths alone, and is the same in each epoch, while samples of one length change places.
    """

    lengths: Rows
    budget: int
    span: int | None = None

    def batches(self, indices: Rows, batching: Batching, random: Random) -> tuple[Rows, Rows]:
        span = self.span or len(indices)
        batch_of = np.concatenate(
            [
                start + self._packed(self.lengths[indices[start : start + span]])
                for start in range(0, len(indices), span)
            ]
        )
        sizes = np.unique(batch_of, return_counts=True)[1]
        turns = random.permutation(len(sizes)) if random else np.arange(len(sizes))
        return joined(np.argsort(batch_of, kind="stable"), (sizes.cumsum() - sizes)[turns], sizes[turns])

    def _packed(self, lengths: Rows) -> Rows:
        batch_of, count = np.empty(len(lengths), np.int64), 0
        rooms: list[int] = []  # the amounts that are free in any batch, sorted
        having: dict[int, list[int]] = {}  # the batches with each of those amounts
        longest_first = np.argsort(-lengths, kind="stable")
        for sample, length in zip(longest_first.tolist(), lengths[longest_first].tolist(), strict=True):
            if (at := bisect_left(rooms, length)) == len(rooms):
                batch, room, count = count, self.budget, count + 1
            else:
                batch, room = having[rooms[at]].pop(), rooms[at]
                if not having[room]:
                    del having[room], rooms[at]
            if room - length not in having:
                insort(rooms, room - length)
            having.setdefault(room - length, []).append(batch)
            batch_of[sample] = batch
        return batch_of


def joined(values: Rows, starts: Rows, sizes: Rows) -> tuple[Rows, Rows]:
    """These runs of the values, end to end, and the cuts between them."""
    cuts = np.append(0, sizes.cumsum())
    return values[np.repeat(starts - cuts[:-1], sizes) + np.arange(cuts[-1])], cuts
