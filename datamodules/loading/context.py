"""What a module's loaders have in common: the ranks, the seed, the cache, and the record of skipped samples."""

import itertools
import math
import os
import uuid
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from datamodules.cache.pixels import CacheConfig, PixelCache, open_cache
from datamodules.errors import DataError
from datamodules.loading.config import LoaderConfig
from datamodules.system.limits import available_memory, most_descriptors, usable_cores
from datamodules.table.skipped import Skipped
from datamodules.workers.runner import SharedWorkers
from datamodules.workers.workspace import Pinned

_WORKER_BYTES = 128 << 20  # that a process has for itself, besides its batches
_WORKER_DESCRIPTORS = 4

# The ranks of a launch open theirs in the same order, which tells one module's from another's.
_shared_caches: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True)
class Ranks:
    """Which share of the data is this process's. `connected` processes can talk through `torch.distributed`.

    Under tensor parallelism, several processes have the same rank.
    """

    rank: int = 0
    size: int = 1
    connected: bool = False

    def gather(self, value: Any) -> list[Any]:
        """From every process."""
        if not self.connected:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        with torch.inference_mode(False):  # gloo cannot write to the tensors that evaluation's mode would make
            dist.all_gather_object(values, value)
        return values


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class Closable(Protocol):
    def close(self) -> None: ...


@dataclass
class _Agreement:
    """`name` is made up by rank 0, and is the same on all ranks for this data in this run."""

    seed: int
    name: str
    claimed: set[str]


class RunContext:
    """Without a Trainer. It refers to neither the module nor its loaders, so the cache goes with the last of those."""

    def __init__(self) -> None:
        self.skipped = Skipped()
        self.has_trained = False  # on the data as it was last read
        self.loaders: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.passes: Counter[tuple[str, bool]] = Counter()  # that have ended, by split and whether they trained
        self._workers: weakref.WeakValueDictionary[str, SharedWorkers] = weakref.WeakValueDictionary()
        self._agreement: _Agreement | None = None
        self._cache: tuple[tuple[CacheConfig, bool], PixelCache | None] | None = None

    def notice(self, loader: object) -> None:
        """A loader is about to be measured or iterated."""

    @property
    def has_trainer(self) -> bool:
        """Whether something relies on the length of a loader."""
        return False

    def all_ranks_call(self, loader: object, measuring: bool) -> bool:
        """Whether the other ranks are using their loader too, so that a collective cannot hang."""
        return not measuring

    def ranks(self, config: LoaderConfig) -> Ranks:
        if config.world_size is not None:
            return Ranks(config.rank or 0, config.world_size, in_process_group() and config.world_size > 1)
        return self._own_ranks()

    def seed(self, config: LoaderConfig) -> int:
        if self._agreement:
            return self._agreement.seed
        return int(os.environ.get("PL_GLOBAL_SEED", 0) if config.seed is None else config.seed)

    def agree(self, config: LoaderConfig, fingerprint: object) -> None:
        """Take rank 0's seed, and make sure that all ranks have the same data. This is a collective, the first time."""
        if self._agreement or not (ranks := self.ranks(config)).connected:
            return
        seeds, names, fingerprints = zip(*ranks.gather((self.seed(config), uuid.uuid4().hex, fingerprint)), strict=True)
        if others := [rank for rank, each in enumerate(fingerprints) if each != fingerprints[0]]:
            raise DataError(
                f"Rank {others[0]} has other data than rank 0: {fingerprints[others[0]]} against "
                f"{fingerprints[0]}. Give every machine the same copy."
            )
        self._agreement = _Agreement(seeds[0], names[0], set())

    def forget_agreement(self) -> None:
        self._agreement = None

    def shared_name(self, split: str) -> str | None:
        """For the first loader of a split since the ranks agreed, a name under which they may share what they find."""
        if self._agreement is None or split in self._agreement.claimed:
            return None
        self._agreement.claimed.add(split)
        return f"{self._agreement.name} {split}"

    def workers(self, config: LoaderConfig, batch_bytes: int | None) -> int:
        """`batch_bytes` is given if they are processes, each of which has several batches and descriptors."""
        if config.num_workers != "auto":
            return int(config.num_workers)
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", self._processes_here(config)))
        if batch_bytes is None:
            return usable_cores(ranks_here)
        each_needs = _WORKER_BYTES + (config.prefetch_factor + 2) * batch_bytes
        by_memory = available_memory() // 2 // ranks_here // each_needs
        return max(1, min(usable_cores(ranks_here), by_memory, most_descriptors() // 2 // _WORKER_DESCRIPTORS))

    def shared_workers(self, start_method: str | None) -> SharedWorkers | None:
        """Processes serve all of a module's loaders."""
        return self._workers.setdefault(start_method, SharedWorkers()) if start_method else None

    def passes_left(self, loader: Sized, config: LoaderConfig, is_habitual: bool) -> float:
        """After the one that begins now. `is_habitual` says whether such a loader is as a rule used again."""
        return math.inf if is_habitual else 0

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    def pinned(self, config: LoaderConfig) -> Pinned | None:
        # Starting CUDA for a look at a batch would keep a notebook from forking its ranks afterwards.
        if config.pin_memory == "auto" and not self.has_trainer and not torch.cuda.is_initialized():
            return None
        return Pinned(self.device) if config.pin_memory and self.device.type == "cuda" else None

    def cache(self, config: LoaderConfig) -> PixelCache | None:
        if config.cache is None:
            return None
        ranks = self.ranks(config)
        shared = ranks.size > 1 or ranks.connected
        if self._cache is None or self._cache[0] != (config.cache, shared):
            self._cache = None  # or two would be in memory
            launch = str([os.environ.get(name, os.getpgrp()) for name in ("MASTER_ADDR", "MASTER_PORT")])
            job = f"{launch} {next(_shared_caches[launch])}" if shared else None
            self._cache = (config.cache, shared), open_cache(config.cache, job)
        return self._cache[1]

    def close_loaders(self) -> None:
        for loader in list(self.loaders):
            loader.close()

    def end_run(self) -> None:
        self.close_loaders()

    def _own_ranks(self) -> Ranks:
        return Ranks(dist.get_rank(), dist.get_world_size(), True) if in_process_group() else Ranks()

    def _processes_here(self, config: LoaderConfig) -> int:
        return min(self.ranks(config).size, torch.cuda.device_count() or 1 << 30)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None, "loaders": None, "_workers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, loaders=weakref.WeakSet(), _workers=weakref.WeakValueDictionary())
