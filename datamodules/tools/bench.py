"""The loader's rate on the user's own data and machine, and where its time goes."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from datamodules.loading.loader import Loader
from datamodules.loading.parts import Part
from datamodules.loading.reader import Frame
from datamodules.loading.samples import Task
from datamodules.modules.base import DataModule
from datamodules.system.progress import track
from datamodules.system.seeding import random_states_kept
from datamodules.table import Arrays
from datamodules.transforms.pipeline import Pipeline
from datamodules.transforms.registry import name_of
from datamodules.transforms.stages import Fused, Images, Kinds, Unfused
from datamodules.workers.workspace import Workspace

T = TypeVar("T")
Seconds = defaultdict[str, float]

_TRIAL_SAMPLES = 64


@dataclass(frozen=True)
class Timing:
    """Rates are in samples a second. `stages` has each one's microseconds for a sample, on one core, uncached.

    `unfused` has the same for each step that runs unchanged, which is part of the transform's time.
    """

    path: str
    first_batch_seconds: float
    first_rate: float
    later_rate: float
    stages: dict[str, float]
    unfused: dict[str, float]

    @property
    def slowest(self) -> str | None:
        return max(self.stages, key=self.stages.__getitem__, default=None)

    def __str__(self) -> str:
        lines = [
            f"Path: {self.path}",
            f"First batch after {self.first_batch_seconds:.2f} s",
            f"First pass:   {self.first_rate:,.0f} samples/s",
            f"Later passes: {self.later_rate:,.0f} samples/s, over the same samples",
        ]
        if self.stages:
            lines.append("For one sample on one core, without the cache:")
        for name, spent in self.stages.items():
            lines.append(f"  {name:<10}{spent:>9,.0f} µs{'  (slowest)' if name == self.slowest else ''}")
        if self.unfused:
            lines.append("Off the fused path, as part of the transform:")
        for name, spent in self.unfused.items():
            lines.append(f"  {name}: {spent:,.0f} µs, {spent / sum(self.stages.values()):.0%} of a sample's time")
        return "\n".join(lines)


def bench(module: DataModule, split: str = "train", seconds: float = 5.0) -> Timing:
    """Load for up to `seconds`, then go over the same samples again for as long, with a consumer that does nothing.

    Args:
        module: Any of this package's DataModules.
        split: The one to load.
        seconds: For each of the two timings.

    Examples:
        >>> print(bench(data, seconds=2))
    """
    loader = module.dataloader(split)
    try:
        start = time.perf_counter()
        first_batch, batches, samples = 0.0, 0, 0
        for size in track(loader.sizes(), "First pass", unit=" batches"):
            first_batch = first_batch or time.perf_counter() - start
            batches, samples = batches + 1, samples + size
            if time.perf_counter() > start + first_batch + seconds:
                break
        first_rate = samples / (time.perf_counter() - start)
        start, samples = time.perf_counter(), 0
        while time.perf_counter() < start + seconds:
            samples += sum(islice(loader.sizes(), batches))
        return Timing(loader.path, first_batch, first_rate, samples / (time.perf_counter() - start), *_stages(loader))
    finally:
        loader.close()


def _stages(loader: Loader) -> tuple[dict[str, float], dict[str, float]]:
    spent: Seconds = defaultdict(float)
    unfused: Seconds = defaultdict(float)
    parts = {prefix: _with_timers(part, unfused) for prefix, part in loader.dataset.parts.items()}
    dataset = replace(loader.dataset, parts=parts)
    indices = np.random.default_rng(0).permutation(len(dataset))[:_TRIAL_SAMPLES]
    with random_states_kept():
        for index in indices:
            task = Task(np.array([index]), np.array([index], np.uint64), dataset.bucket(index))
            (piece,) = dataset.table.pieces(task.indices)
            part, row = dataset.parts[piece.prefix], int(piece.table.rows_at(piece.indices)[0])
            frame = Frame(part.programs[task.bucket], int(index))
            before = sum(spent.values())
            with suppress(Exception):  # a bad sample has been reported already
                for reader in part.readers[task.bucket].values():
                    if not isinstance(reader.column, Arrays):
                        data = _timed(spent, "read", reader.column.read, row)
                        _timed(spent, "decode", reader.open, row, frame, data)
            # Loading reads and decodes once more, and the rest of its time is the transform's.
            spent["transform"] -= sum(spent.values()) - before
            _timed(spent, "transform", dataset.load, task, Workspace())
    return _microseconds(spent, len(indices)), _microseconds(unfused, len(indices))


def _microseconds(spent: Seconds, samples: int) -> dict[str, float]:
    return {name: max(0.0, seconds) / samples * 1e6 for name, seconds in spent.items()}


def _timed(spent: Seconds, name: str, work: Callable[..., T], *arguments: object) -> T:
    start = time.perf_counter()
    result = work(*arguments)
    spent[name] += time.perf_counter() - start
    return result


@dataclass(frozen=True)
class _Timed(Unfused):
    spent: Seconds = field(default_factory=lambda: defaultdict(float))

    def run(self, images: Images, kinds: Kinds, seed: int) -> Images:
        return _timed(self.spent, self.name, super().run, images, kinds, seed)


def _with_timers(part: Part, spent: Seconds) -> Part:
    """The part, adding up the time of each step that runs unchanged."""

    def stage(each: Fused | Unfused) -> Fused | Unfused:
        return (
            _Timed(each.transform, each.number, each.marked, each.partners, each.in_views, spent)
            if isinstance(each, Unfused)
            else each
        )

    def pipeline(each: Pipeline) -> Pipeline:
        joint: Any = each.joint and partial(_timed, spent, name_of(each.joint), each.joint)
        return replace(each, rest=tuple(map(stage, each.rest)), joint=joint)

    programs = tuple(replace(each, pipelines=tuple(map(pipeline, each.pipelines))) for each in part.programs)
    on_samples = {name: partial(_timed, spent, name, each) for name, each in part.steps.sample_transforms.items()}
    return replace(part, programs=programs, steps=replace(part.steps, sample_transforms=on_samples))
