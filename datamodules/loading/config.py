"""What a loader is told once, when it is made."""

from dataclasses import dataclass

from datamodules.cache.pixels import CacheConfig
from datamodules.options import Auto


@dataclass(frozen=True, kw_only=True)
class LoaderConfig:
    """The module's options of these names, as they apply to one split."""

    training: bool
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int | None
    num_workers: int | Auto
    prefetch_factor: int
    pin_memory: bool | Auto
    timeout: float
    rank: int | None
    world_size: int | None
    channels_last: bool
    skip: bool
    restart_epoch: bool
    allow_trained_samples: bool
    cache: CacheConfig | None
