"""Cutting an epoch's positions into steps: a batch for each rank, with no padding and none empty."""

from dataclasses import dataclass

import numpy as np

from datamodules.errors import OptionError
from datamodules.table.columns import Rows


@dataclass(frozen=True)
class Batching:
    ranks: int
    batch_size: int
    training: bool
    drop_last: bool = False


@dataclass(frozen=True)
class Steps:
    """In step `s`, rank `r` has the positions from `starts[s, r]` up to `ends[s, r]`."""

    starts: Rows
    ends: Rows

    @classmethod
    def between(cls, cuts: Rows, ranks: int) -> "Steps":
        return cls(cuts[:-1].reshape(-1, ranks), cuts[1:].reshape(-1, ranks))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def samples(self) -> int:
        return int((self.ends - self.starts).sum())

    def after(self, position: int) -> "Steps | None":
        """The steps that are left, if one of them ends at `position`."""
        if not len(self):
            return self
        done = int(np.searchsorted(self.ends[:, -1], position, side="right"))
        if position and position != self.starts[0, 0] and not (done and self.ends[done - 1, -1] == position):
            return None
        return Steps(self.starts[done:], self.ends[done:])


def even_steps(start: int, stop: int, batching: Batching, turn: int = 0) -> Steps:
    """Steps of `batch_size` samples a rank, and a last one that shares out the rest.

    If training must leave samples out, `turn` picks others each time it is raised by one.
    """
    ranks, size = batching.ranks, batching.batch_size
    full, rest = divmod(stop - start, ranks * size)
    if batching.drop_last or not rest:
        return Steps.between(start + size * np.arange(full * ranks + 1), ranks)
    if size == 1 and batching.training:
        left_out = (stop - start - 1 - turn * rest - np.arange(rest)) % (stop - start)
        kept = np.delete(np.arange(start, stop), left_out).reshape(-1, ranks)
        return Steps(kept, kept + 1)
    last = [rest]
    if rest < ranks:
        if not full:
            raise too_few(rest, ranks)
        full, rest = full - 1, rest + ranks * size
        # Evaluation keeps within its batch size where it can, by making two steps of the two last ones.
        last = [rest] if batching.training or size == 1 else [rest - rest // 2, rest // 2]
    shares = [count // ranks + (np.arange(ranks) < count % ranks) for count in last]
    sizes = np.concatenate([[start], np.full(full * ranks, size), *shares])
    return Steps.between(sizes.cumsum(), ranks)


def given_steps(cuts: Rows, batching: Batching) -> Steps:
    """Steps of batches that are cut already. The largest are halved until every rank has as many."""
    ranks, extra = batching.ranks, (len(cuts) - 1) % batching.ranks
    if batching.drop_last or not extra:
        return Steps.between(cuts[: len(cuts) - extra], ranks)
    halved = cuts
    for _ in range(ranks - extra):
        sizes = np.diff(halved)
        largest = len(sizes) - 1 - int(sizes[::-1].argmax())
        if sizes[largest] == 1:
            break
        halved = np.insert(halved, largest + 1, halved[largest] + sizes[largest] // 2)
    else:
        return Steps.between(halved, ranks)
    return even_steps(int(cuts[0]), int(cuts[-1]), Batching(ranks, 1, batching.training))


def too_few(samples: int, ranks: int) -> OptionError:
    return OptionError(
        f"{samples} samples cannot be shared among {ranks} ranks without padding. Use fewer ranks, or more samples."
    )
