"""Which sample stands at each position of an epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt
import xxhash

from datamodules.errors import OptionError, ResumeError
from datamodules.sampling.blocks import Blocks
from datamodules.sampling.buckets import batch_by_bucket
from datamodules.sampling.steps import Batching, Steps, even_steps, given_steps, too_few
from datamodules.system.hashing import digest
from datamodules.table.columns import Rows, compact

Draw = Callable[[int, int], tuple[Rows, Rows | None]]  # from seed and epoch to indices, and cuts if they are batched


@dataclass(frozen=True)
class Epoch:
    """The index of the sample at each position; `cuts` bound the batches if the order decides them."""

    indices: Rows
    cuts: Rows | None
    steps: Steps
    batching: Batching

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
            left = len(self.indices) - position
            raise ResumeError(
                f"The checkpoint's epoch has {left} samples left, too few for {self.batching.ranks} ranks. "
                f"Resume from another checkpoint, or finish the epoch on {left} ranks or fewer."
            ) from None


@dataclass(frozen=True)
class Order:
    """How a split of `size` samples is gone through. A user's sampler, as `draw`, takes the place of the rest."""

    size: int
    shuffle: bool = False
    weights: npt.NDArray[np.float64] | None = None
    draw: Draw | None = None
    bucket_of: Rows | None = None
    blocks: Blocks | None = None
    only: Rows | None = None  # the indices to go through, if not all

    def epoch(self, seed: int, number: int, batching: Batching) -> Epoch:
        # Unlike Generator, RandomState promises the same numbers in every NumPy release: checkpoints rely on that.
        random = np.random.RandomState(divmod(digest("order", seed, number), 1 << 32))
        indices, cuts = self.draw(seed, number) if self.draw else (self._indices(random), None)
        if self.bucket_of is not None:
            indices, cuts = batch_by_bucket(indices, self.bucket_of, batching, random if self.shuffle else None)
        if len(indices) < batching.ranks and not batching.drop_last:
            raise too_few(len(indices), batching.ranks)
        steps = even_steps(0, len(indices), batching, number) if cuts is None else given_steps(cuts, batching)
        if not len(steps):
            raise OptionError(
                f"drop_last=True leaves no batch: {self.size} samples do not fill "
                f"{batching.ranks} × {batching.batch_size}."
            )
        if self.blocks:
            indices = self.blocks.arrange(indices, steps, random if self.shuffle else None)
        return Epoch(indices, cuts, steps, batching)

    def _indices(self, random: np.random.RandomState) -> Rows:
        if self.only is not None:
            return self.only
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
