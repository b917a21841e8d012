"""The datasets behind every module: ordinary torch datasets that can also load a whole batch at once."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from operator import index as as_index
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from datamodules.cache.pixels import PixelCache
from datamodules.decode.masks import MaskFormat
from datamodules.errors import DataError
from datamodules.loading.images import Canvas, Fetched, Formats, ImageBatch, Problems, formats_at
from datamodules.loading.reader import ImageReader
from datamodules.loading.shaping import Columns, Shaping
from datamodules.system.hashing import Hashes
from datamodules.system.seeding import random_states_kept
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.fields import ID, IMAGE, MASK
from datamodules.table.skipped import Failure
from datamodules.transforms.pipeline import Pipeline
from datamodules.workers.workspace import Workspace


class Request(NamedTuple):
    indices: Rows
    seeds: Hashes
    bucket: int = 0
    fetched: Fetched | None = None
    canvas: Canvas | None = None  # where the images go, if not into the samples


class Loaded(NamedTuple):
    """The slots named in `failures` hold nothing useful."""

    samples: Columns | list[Any]
    failures: dict[int, Failure]


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Dataset[Any], ABC):
    table: Table
    shaping: Shaping

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        """Augmentation is seeded from torch's generator, as a stock DataLoader expects."""
        indices = np.array([range(len(self))[as_index(index)]])
        seeds = torch.randint(1 << 62, (1,)).numpy().view(np.uint64)
        with random_states_kept():
            samples, failures = self.load(Request(indices, seeds, self.bucket(indices[0])), Workspace())
        for failure in failures.values():
            remedy = "Fix or remove the sample: only the module's own loaders can skip it."
            raise DataError(f"{failure.message}. {remedy}") from failure.cause
        return self.shaping.present(next(iter(samples)))

    @property
    def classes(self) -> list[str] | None:
        return None if self.table.classes is None else list(self.table.classes)

    @property
    def targets(self) -> list[int] | None:
        """The class of each sample, as torchvision's datasets give it."""
        labels = self.table.class_indices
        return None if labels is None else list(labels.tolist())

    @property
    def user_code(self) -> list[str]:
        """What runs for each sample that is not ours. It may hold the GIL, or draw from global generators."""
        return self.shaping.user_code

    @property
    def formats(self) -> Formats | None:
        """Known if the kernel's output is final and of one size, so that a request may bring a canvas."""
        return None

    def bucket(self, index: int) -> int:
        return 0

    def using(self, cache: PixelCache | None) -> Self:
        return self

    def over(self, table: Table) -> Self:
        """The same treatment for a table that lives for one batch."""
        return replace(self, table=table)

    def readers(self, bucket: int = 0) -> dict[str, ImageReader]:
        """Of the images that we decode."""
        return {}

    def warm_up(self) -> None:
        """Compile and open what loading needs, before threads or processes each do so."""

    def load(self, request: Request, workspace: Workspace) -> Loaded:
        samples, problems = self._load(request, workspace)
        if self.shaping.user_code:
            samples = list(samples)
            for slot in sorted(set(range(len(samples))) - problems.keys()):
                try:
                    samples[slot] = self.shaping.run_user_code(samples[slot], int(request.seeds[slot]))
                except Exception as error:
                    problems[slot] = self.table.where(request.indices[slot]), error
        ids = {slot: self.table.id(request.indices[slot]) for slot in sorted(problems)}
        return Loaded(samples, {slot: Failure.of(id, *problems[slot]) for slot, id in ids.items()})

    @abstractmethod
    def _load(self, request: Request, workspace: Workspace) -> tuple[Columns | list[Any], Problems]: ...

    def _fields(self, request: Request, loaded: dict[str, Any], without: tuple[str, ...] = ()) -> Columns:
        """The table's values, around those that are `loaded`."""
        rows = self.table.rows_at(request.indices)
        needed = self.shaping.needed(self.table.columns)
        fields = {
            name: loaded[name] if name in loaded else column.take(rows)
            for name, column in self.table.columns.items()
            if name not in without and name in needed
        }
        self.shaping.prepare_text(fields, request.seeds)
        return Columns(fields, len(rows))


@dataclass(frozen=True, eq=False, repr=False)
class TableSamples(Samples):
    """Samples whose images we decode. There is one pipeline for each bucket, or just one."""

    pipelines: tuple[Pipeline, ...]
    mask_format: MaskFormat
    bucket_of: Rows | None = None
    cache: PixelCache | None = None
    lasting: bool = True

    @property
    def user_code(self) -> list[str]:
        return [*self.pipelines[0].user_code, *super().user_code]

    @property
    def formats(self) -> Formats | None:
        if not self.table.images or self.user_code or len(self.pipelines) > 1 or not self.pipelines[0].fills_batches:
            return None
        size = self.readers()[IMAGE].recipe.fixed_size
        return size and formats_at(size, self.readers())

    def bucket(self, index: int) -> int:
        return 0 if self.bucket_of is None else int(self.bucket_of[index])

    def using(self, cache: PixelCache | None) -> Self:
        return replace(self, cache=cache)

    def over(self, table: Table) -> Self:
        return replace(self, table=table, lasting=False)

    def readers(self, bucket: int = 0) -> dict[str, ImageReader]:
        return self._readers[bucket]

    def warm_up(self) -> None:
        for reader in self._readers[0].values():
            reader.recipe.warm_up()

    def _load(self, request: Request, workspace: Workspace) -> tuple[Columns, Problems]:
        if not self.table.images:
            return self._fields(request, {}), {}
        readers, pipeline = self._readers[request.bucket], self.pipelines[request.bucket]
        rows = self.table.rows_at(request.indices)
        if self.cache:
            self.cache.release_memory()
        while True:
            floor = self.cache and self.cache.store.floor
            images = ImageBatch(
                readers, pipeline, rows, request.seeds, request.fetched or {}, workspace, request.canvas
            )
            # If the cache let memory go meanwhile, some of these pixels may be zeros.
            if not self.cache or self.cache.store.floor == floor:
                elsewhere = tuple(readers) if request.canvas else ()
                return self._fields(request, images.values, without=elsewhere), images.problems

    @cached_property
    def _readers(self) -> list[dict[str, ImageReader]]:
        name = self.cache and self.lasting and self.table.columns[ID].hashes.sum()
        return [
            {
                field: ImageReader(
                    column,
                    pipeline.recipes[field],
                    self.mask_format if field == MASK else None,
                    self.cache,
                    f"{name} {field} {column.name(0)}" if name else None,
                )
                for field, column in self.table.images.items()
            }
            for pipeline in self.pipelines
        ]
