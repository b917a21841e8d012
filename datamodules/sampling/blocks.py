"""An order for remote data, in which each rank reads its own large blocks, a few at a time."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from datamodules.sampling.grouping import Grouping, Random, joined
from datamodules.sampling.steps import Batching, Steps, given_steps
from datamodules.table.columns import Rows


@dataclass(frozen=True)
class Blocks:
    """`block_of` each sample. Shuffling mixes the samples of about `window` blocks."""

    block_of: Rows
    window: int

    def arrange(self, indices: Rows, steps: Steps, random: Random) -> Rows:
        """Shuffle the blocks, give each rank a run of them, and shuffle within a window that slides along the run."""
        turn = self._turns(indices, random)
        in_turn = np.argsort(turn, kind="stable")
        owner = np.full(len(indices), -1)  # of each position; -1 where it is left out
        sizes = (steps.ends - steps.starts).ravel()
        positions = np.repeat(steps.starts.ravel() + sizes - sizes.cumsum(), sizes) + np.arange(sizes.sum())
        owner[positions] = np.repeat(np.arange(sizes.size) % steps.starts.shape[1], sizes)
        by_owner = np.argsort(owner, kind="stable")
        if random:
            jittered = turn[in_turn] + self.window * random.random_sample(len(indices))
            in_turn = in_turn[np.lexsort((jittered, owner[by_owner]))]
        arranged = np.empty_like(indices)
        arranged[by_owner] = indices[in_turn]
        return arranged

    def arrange_groups(
        self, indices: Rows, grouping: Grouping, batching: Batching, random: Random
    ) -> tuple[Rows, Rows, npt.NDArray[np.bool_]]:
        """As `arrange`, with batches made of near samples. It gives indices, cuts, and which samples are strays.

        A rare shape must be gathered from afar. Such a stray is fetched alone, or its block would stay in memory.
        """
        times = self._turns(indices, random) + (self.window * random.random_sample(len(indices)) if random else 0)
        indices, times = indices[np.argsort(times, kind="stable")], np.sort(times)
        positions, cuts = grouping.batches(indices, batching, None)
        sizes = np.diff(cuts)
        middles = np.add.reduceat(times[positions], cuts[:-1]) / sizes if len(sizes) else sizes
        in_time = np.argsort(middles, kind="stable")
        positions, cuts = joined(positions, cuts[in_time], sizes[in_time])
        strays = np.abs(times[positions] - np.repeat(middles[in_time], sizes[in_time])) > self.window
        steps = given_steps(cuts, batching)
        # Each rank gets a run of the batches, where the steps would deal them out in turn.
        starts, ends = (each.reshape(batching.ranks, -1).T.ravel() for each in (steps.starts, steps.ends))
        dealt, cuts = joined(np.arange(len(positions)), starts, ends - starts)
        return indices[positions[dealt]], cuts, strays[dealt]

    @property
    def samples_in_window(self) -> int:
        return max(1, self.window * len(self.block_of) // len(np.unique(self.block_of)))

    def _turns(self, indices: Rows, random: Random) -> Rows:
        count = int(self.block_of.max()) + 1
        turns: Rows = (random.permutation(count) if random else np.arange(count))[self.block_of[indices]]
        return turns
