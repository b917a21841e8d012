"""A user's torch sampler or batch sampler, made to draw the same order on every rank and after a restart."""

import copy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from datamodules.errors import OptionError
from datamodules.system.hashing import digest
from datamodules.system.seeding import random_states_kept, reseed
from datamodules.table.columns import Rows

MAX_DRAWS = 200_000_000


class TorchSampler:
    def __init__(self, factory: Any, dataset: Any) -> None:
        self._factory, self._dataset = factory, dataset
        self._sampler: Any = None
        self._next: tuple[int, int] | None = None  # the seed and epoch that the sampler is ready for

    def __call__(self, seed: int, epoch: int) -> tuple[Rows, Rows | None]:
        with random_states_kept():
            if self._next != (seed, epoch):
                first, second = (self._draw(self._make(seed), seed, 0)[0] for _ in range(2))
                if not np.array_equal(first, second):
                    raise OptionError(
                        "The sampler draws from a generator with no seed, so ranks would overlap and a resume would "
                        "replay samples. Seed it, or let it use torch's, NumPy's or Python's global generator."
                    )
                self._sampler = self._make(seed)
                # A sampler that is not told the epoch may count passes itself.
                for earlier in range(0 if hasattr(self._sampler, "set_epoch") else epoch):
                    self._draw(self._sampler, seed, earlier)
            self._next = seed, epoch + 1
            return self._draw(self._sampler, seed, epoch)

    def _make(self, seed: int) -> Any:
        reseed(digest("sampler", seed))
        if isinstance(self._factory, Sampler) or not callable(self._factory):
            return copy.deepcopy(self._factory, {id(self._dataset): self._dataset})
        return self._factory(self._dataset)

    def _draw(self, sampler: Any, seed: int, epoch: int) -> tuple[Rows, Rows | None]:
        reseed(digest("sampler", seed, epoch))
        for part in (sampler, getattr(sampler, "sampler", sampler)):
            if getattr(part, "num_replicas", 1) > 1:
                raise OptionError("The sampler shares samples among ranks, as the loader does. Give a plain one.")
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(digest("generator", seed, epoch))
        drawn = list(islice(sampler, len(sampler) if hasattr(type(sampler), "__len__") else MAX_DRAWS))
        if not drawn or len(drawn) == MAX_DRAWS:
            raise OptionError(f"The sampler must give from 1 to {MAX_DRAWS:,} indices in an epoch.")
        cuts = None
        if np.ndim(drawn[0]):
            cuts = np.unique(np.cumsum([0, *map(len, drawn)]))
            drawn = [index for batch in drawn for index in batch]
        indices = np.array(drawn, np.int64)
        if indices.min() < 0 or indices.max() >= len(self._dataset):
            raise OptionError(f"The sampler gave an index outside the training set, which has {len(self._dataset)}.")
        return indices, cuts
