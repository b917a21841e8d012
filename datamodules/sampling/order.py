"""Which sample stands at each position of an epoch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import numpy.typing as npt
import xxhash

from datamodules.errors import OptionError, ResumeError
from datamodules.sampling.blocks import Blocks
from datamodules.sampling.grouping import Grouping, Random
from datamodules.sampling.steps import Batching, Steps, even_steps, given_steps, too_few
from datamodules.system.hashing import digest
from datamodules.table.columns import Rows, compact

Draw = Callable[[int, int], tuple[Rows, Rows | None]]  # from seed and epoch to indices, and cuts if they are batched
Stint = tuple[Batching, int]  # a batching that an epoch has run under, and the position where it stopped


@dataclass(frozen=True)
class Epoch:
    """The index of the sample at each position; `cuts` bound the batches if the order decides them.

    `strays` flags the positions whose remote blocks are not at hand. `companions` has the further samples that come
    with each position, in a row for each of the other modules of a paired mixture.
    """

    indices: Rows
    cuts: Rows | None
    steps: Steps
    batching: Batching
    strays: npt.NDArray[np.bool_] | None = None
    companions: Rows | None = None

    @cached_property
    def signature(self) -> str:
        return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(self.indices, "<i8").data)

    def steps_from(self, position: int) -> Steps:
        """The steps after `position` samples, which may have been consumed under another batching."""
        if (steps := self.steps.after(position)) is not None:
            return steps
        try:
            if self.cuts is None:
                return even_steps(position, len(self.indices), self.batching)
            return given_steps(np.append(position, self.cuts[self.cuts > position]), self.batching)
        except OptionError:
            raise _too_few_left(len(self.indices) - position, self.batching.ranks) from None


def _too_few_left(left: int, ranks: int) -> ResumeError:
    return ResumeError(
        f"The checkpoint's epoch has {left} samples left, too few for {ranks} ranks. "
        f"Resume from another checkpoint, or finish the epoch on {left} ranks or fewer."
    )


@dataclass(frozen=True)
class Order:
    """How a split of `size` samples is gone through. A user's sampler, as `draw`, takes the place of the rest."""

    size: int
    shuffle: bool = False
    weights: npt.NDArray[np.float64] | None = None
    draw: Draw | None = None
    grouping: Grouping | None = None
    blocks: Blocks | None = None
    only: Rows | None = None  # the indices to go through, if not all; one may come several times
    paired: Sequence[Rows] = ()  # the indices of each module, where a batch has as many of each

    @property
    def follows_batching(self) -> bool:
        """Whether another batch size or number of ranks would give another order."""
        return self.grouping is not None or self.blocks is not None

    def epoch(self, seed: int, number: int, batching: Batching, earlier: Sequence[Stint] = ()) -> Epoch:
        """After each of the `earlier` stints, the samples that are left are arranged anew for the next batching."""
        # Unlike Generator, RandomState promises the same numbers in every NumPy release: checkpoints rely on that.
        random = np.random.RandomState(divmod(digest("order", seed, number), 1 << 32))
        indices, cuts = self.draw(seed, number) if self.draw else (self._indices(random), None)
        companions = np.array([self._cycled(each, random) for each in self.paired[1:]]) if self.paired else None
        first, *later = [*(each for each, _ in earlier), batching]
        epoch = self._arranged(indices, cuts, first, number, random if self.shuffle else None)
        for each, (_, position) in zip(later, earlier, strict=True):
            epoch = self._resumed(epoch, position, each, number, random if self.shuffle else None)
        if not len(epoch.steps) and not earlier:
            raise OptionError(
                f"drop_last=True leaves no batch: {self.size} samples do not fill "
                f"{batching.ranks} × {batching.batch_size}."
            )
        return replace(epoch, companions=companions)

    def _arranged(self, indices: Rows, cuts: Rows | None, batching: Batching, number: int, random: Random) -> Epoch:
        if len(indices) < batching.ranks and not batching.drop_last:
            raise too_few(len(indices), batching.ranks)
        strays = None
        if self.grouping and self.blocks:
            indices, cuts, strays = self.blocks.arrange_groups(indices, self.grouping, batching, random)
        elif self.grouping:
            positions, cuts = self.grouping.batches(indices, batching, random)
            indices = indices[positions]
        steps = even_steps(0, len(indices), batching, number) if cuts is None else given_steps(cuts, batching)
        if self.blocks and not self.grouping and len(steps):
            indices = self.blocks.arrange(indices, steps, random)
        return Epoch(indices, cuts, steps, batching, strays)

    def _resumed(self, epoch: Epoch, position: int, batching: Batching, number: int, random: Random) -> Epoch:
        try:
            rest = self._arranged(epoch.indices[position:], None, batching, number, random)
        except OptionError:
            raise _too_few_left(len(epoch.indices) - position, batching.ranks) from None
        return Epoch(
            np.concatenate([epoch.indices[:position], rest.indices]),
            None if rest.cuts is None else rest.cuts + position,
            Steps(rest.steps.starts + position, rest.steps.ends + position),
            batching,
            None if rest.strays is None else np.concatenate([np.zeros(position, bool), rest.strays]),
        )

    def _cycled(self, indices: Rows, random: np.random.RandomState) -> Rows:
        """One module's samples, again and again, until there are as many as the largest has."""
        length = max(map(len, self.paired))
        laps = [random.permutation(indices) if self.shuffle else indices for _ in range(-(-length // len(indices)))]
        return np.concatenate(laps)[:length]

    def _indices(self, random: np.random.RandomState) -> Rows:
        if self.paired:
            return self._cycled(self.paired[0], random)
        if self.only is not None:
            return random.permutation(self.only) if self.shuffle else self.only
        if self.weights is None:
            indices = compact(np.arange(self.size))
            if self.shuffle:
                random.shuffle(indices)
            return indices
        # One draw from each of `size` equal slices of the total weight: the same odds as independent draws, but a
        # sample comes up about as often as its weight says in every epoch, not just on average.
        bounds = self.weights.cumsum()
        draws = (np.arange(self.size) + random.random_sample(self.size)) * (bounds[-1] / self.size)
        drawn = np.searchsorted(bounds, np.minimum(draws, np.nextafter(bounds[-1], 0)), side="right")
        return random.permutation(drawn)
