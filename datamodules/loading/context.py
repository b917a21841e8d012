"""What a module's loaders have in common: the ranks, the seed, the cache, and the record of skipped samples."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from datamodules.cache.pixels import PixelCache
from datamodules.errors import DataError
from datamodules.options import Options, cache_limit
from datamodules.system.files import absolute
from datamodules.system.limits import usable_cores
from datamodules.table.skipped import Skipped
from datamodules.training.fit_loop import within_a_hook
from datamodules.workers.workspace import Pinned

# The ranks of a launch open theirs in the same order, which tells one module's from another's.
_shared_caches: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


@dataclass(frozen=True)
class Ranks:
    """`connected` ranks can talk through `torch.distributed`."""

    rank: int = 0
    size: int = 1
    connected: bool = False

    def gather(self, value: Any) -> list[Any]:
        if not self.connected:
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        with torch.inference_mode(False):  # gloo cannot write to the tensors that evaluation's mode would make
            dist.all_gather_object(values, value)
        return values


class Job:
    def __init__(self, options: Options, trainer: Callable[[], Any]) -> None:
        self.options, self._trainer = options, trainer
        self.skipped = Skipped(allowed=options.on_error == "skip")
        self._agreed_seed: int | None = None
        self._cache: tuple[tuple[str, bool], PixelCache] | None = None

    @property
    def trainer(self) -> Any:
        """The Trainer, while it is running."""
        trainer = self._trainer()
        return trainer if trainer is not None and trainer.state.status == "running" else None

    @property
    def overfitting(self) -> bool:
        return bool(self.trainer and self.trainer.overfit_batches)

    @property
    def ranks(self) -> Ranks:
        grouped = dist.is_available() and dist.is_initialized()
        if self.options.world_size is not None:
            rank, size = self.options.rank or 0, self.options.world_size
        elif self.trainer:
            given = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
            rank, size = given.get("rank", 0), given.get("num_replicas", 1)
        else:
            rank, size = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
        return Ranks(rank, size, grouped and size > 1)

    @property
    def ranks_in_step(self) -> Ranks:
        """Not connected within a user's hook, where one rank alone may be taking a look at a batch."""
        return replace(self.ranks, connected=False) if within_a_hook() else self.ranks

    @property
    def seed(self) -> int:
        if self._agreed_seed is not None:
            return self._agreed_seed
        return int(os.environ.get("PL_GLOBAL_SEED", 0) if self.options.seed is None else self.options.seed)

    def agree(self, fingerprint: object, again: bool = False) -> None:
        """Take rank 0's seed, and make sure that all ranks have the same data."""
        if self.ranks.connected and (again or self._agreed_seed is None):
            self._agreed_seed = None
            seeds, fingerprints = zip(*self.ranks.gather((self.seed, fingerprint)), strict=True)
            if others := [rank for rank, each in enumerate(fingerprints) if each != fingerprints[0]]:
                raise DataError(
                    f"Rank {others[0]} has other data than rank 0: {fingerprints[others[0]]} against "
                    f"{fingerprints[0]}. Give every machine the same copy."
                )
            self._agreed_seed = seeds[0]

    @property
    def workers(self) -> int:
        if self.options.num_workers != "auto":
            return int(self.options.num_workers)
        here = self.trainer.num_devices if self.trainer else min(self.ranks.size, torch.cuda.device_count() or 1 << 30)
        return usable_cores(int(os.environ.get("LOCAL_WORLD_SIZE", here)))

    @property
    def device(self) -> torch.device:
        if self.trainer:
            return torch.device(self.trainer.strategy.root_device)
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    @property
    def pinned(self) -> Pinned | None:
        # Starting CUDA for a look at a batch would keep a notebook from forking its ranks afterwards.
        if self.options.pin_memory == "auto" and not self.trainer and not torch.cuda.is_initialized():
            return None
        return Pinned(self.device) if self.options.pin_memory and self.device.type == "cuda" else None

    def cache(self, contents: str, images: int) -> PixelCache | None:
        limit, shared = cache_limit(self.options.cache), self.ranks.size > 1
        if limit == 0 or not images:
            return None
        if self._cache is None or self._cache[0] != (contents, shared):
            launch = str([os.environ.get(name, os.getpgrp()) for name in ("MASTER_ADDR", "MASTER_PORT")])
            job = f"{launch} {next(_shared_caches[launch])}" if shared else None
            folder = None if self.options.cache_dir is None else absolute(self.options.cache_dir)
            self._cache = (contents, shared), PixelCache(limit, folder, contents, images, job)
        return self._cache[1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None}
