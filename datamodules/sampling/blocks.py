"""An order for remote data, in which each rank reads its own large blocks, a few at a time."""

from dataclasses import dataclass

import numpy as np

from datamodules.sampling.steps import Steps
from datamodules.table.columns import Rows


@dataclass(frozen=True)
class Blocks:
    """`block_of` each sample. Shuffling mixes the samples of about `window` blocks."""

    block_of: Rows
    window: int

    def arrange(self, indices: Rows, steps: Steps, random: np.random.RandomState | None) -> Rows:
        """Shuffle the blocks, give each rank a run of them, and shuffle within a window that slides along the run."""
        count = int(self.block_of.max()) + 1
        turn = (random.permutation(count) if random else np.arange(count))[self.block_of[indices]]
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
