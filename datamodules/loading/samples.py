"""The dataset behind every module: an ordinary torch dataset that can also load a whole batch at once."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import index as as_index
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import Dataset

from datamodules.cache.pixels import PixelCache
from datamodules.errors import DataError
from datamodules.loading.extra_fields import INDEX
from datamodules.loading.images import BYTES_PER_JOB, Canvas, Fetched, Formats, ImageBatch, Problems
from datamodules.loading.kept import Progress
from datamodules.loading.output import OutputFormat
from datamodules.loading.parts import MIXTURES_STEPS, OWN_STEPS, Part, UserSteps
from datamodules.loading.tokens import Tokenizers
from datamodules.system.hashing import Hashes
from datamodules.system.seeding import random_states_kept
from datamodules.table import Arrays, ImageColumn, Table
from datamodules.table.columns import Rows, first_rows
from datamodules.table.fields import ID, PART, TEXT
from datamodules.table.images import Gathered
from datamodules.table.samples import Columns, as_fields
from datamodules.table.skipped import Failure
from datamodules.table.table import Piece
from datamodules.workers.workspace import Workspace

_USUAL_SIZE = (512, 512)


class Task(NamedTuple):
    """A batch to make: rows, their seeds, and the bucket whose program they get.

    Bad training samples give way to `replacements`, which has a row for each module of a paired mixture. `table`, if
    there is one, is the piece of a stream that the indices refer to. `fetched` has what was read ahead, by part.
    """

    indices: Rows
    seeds: Hashes
    bucket: int = 0
    replacements: Rows | None = None
    table: Table | None = None
    fetched: Mapping[str, Fetched] | None = None
    progress: Progress = Progress()

    def replacing(self, slots: Rows, attempt: int) -> Rows:
        assert self.replacements is not None
        modules, places = np.divmod(slots, len(self.indices) // len(self.replacements))
        indices: Rows = self.replacements[modules, (places + attempt) % self.replacements.shape[1]]
        return indices


class Loaded(NamedTuple):
    """The good samples and their `slots` in the task, and what is wrong with each other slot."""

    columns: Columns
    slots: Rows
    failures: dict[int, Failure]


@dataclass(frozen=True, eq=False, repr=False)
class Samples(Dataset[Any]):
    """`parts` treat the table's leaves. `steps` are a mixture's own, which follow those of each part.

    `table` may have only the samples `kept` of its parts' tables. A batch has samples of one group, and their
    bucket picks its program.
    """

    table: Table
    parts: Mapping[str, Part]
    output: OutputFormat
    steps: UserSteps = field(default_factory=UserSteps)
    tokenizer: Tokenizers | None = None
    kept: Rows | None = None
    bucket_of: Rows | None = None
    group_of: Rows | None = None
    cache: PixelCache | None = None

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        """Augmentation is seeded from torch's generator, as a stock DataLoader expects."""
        indices = np.array([range(len(self))[as_index(index)]])
        seeds = torch.randint(1 << 62, (1,)).numpy().view(np.uint64)
        with random_states_kept():
            columns, _, failures = self.load(Task(indices, seeds, self.bucket(indices[0])), Workspace())
        if failures:
            remedy = "Fix or remove the sample: only the module's own loaders can skip it."
            raise DataError(f"{failures[0].message}. {remedy}") from failures[0].cause
        return self.output.format(self.with_tokens(columns).samples[0])

    @property
    def classes(self) -> list[str] | None:
        return None if self.table.classes is None else list(self.table.classes)

    @property
    def targets(self) -> list[int] | None:
        """The class of each sample, as torchvision's datasets give it."""
        labels = self.table.class_indices
        return None if labels is None else list(labels.tolist())

    @cached_property
    def user_code(self) -> list[str]:
        return [*(name for part in self.parts.values() for name in part.user_code), *self.steps.names]

    @property
    def suits_processes(self) -> bool:
        """Whether Python works on each sample, in none but our own code. A user's column may not survive a fork."""
        columns = [each for part in self.parts.values() for each in part.table.columns.values()]
        columns = [each.column if isinstance(each, Gathered) else each for each in columns]
        is_decoded = any(isinstance(each, ImageColumn) and not isinstance(each, Arrays) for each in columns)
        are_ours = all(type(each).__module__.startswith("datamodules.") for each in columns)
        return are_ours and (is_decoded or any(part.table.image_lists for part in self.parts.values()))

    def takes_one_call(self, batch_size: int) -> bool:
        """Whether the images of any batch are small and in the cache, so that the kernel makes them all at once."""
        if self.tokenizer or batch_size * self.sample_bytes > BYTES_PER_JOB:
            return False
        return all(part.is_all_cached for part in self.parts.values())

    @property
    def sample_bytes(self) -> int:
        """About how large the images of a sample come out, as floats."""
        return max(
            12 * max(1, len(part.table.decoded)) * sum(map(math.prod, program.fixed_sizes or [_USUAL_SIZE]))
            for part in self.parts.values()
            for program in part.programs
        )

    @property
    def is_outdated(self) -> bool:
        return any(part.given and part.given.have_changed for part in self.parts.values())

    def of_parts(self, values: Sequence[Rows]) -> Rows:
        """A value for each sample, from one for each of every part's."""
        return np.concatenate(values) if self.kept is None else np.concatenate(values)[self.kept]

    def bucket(self, index: int) -> int:
        return 0 if self.bucket_of is None else int(self.bucket_of[index])

    def with_cache(self, cache: PixelCache | None, shared_as: str | None) -> Self:
        """The copy has memos of its own, so it looks at each file anew."""
        parts = {
            prefix: replace(part, cache=cache, shared_as=shared_as and f"{shared_as} {prefix}")
            for prefix, part in self.parts.items()
        }
        return replace(self, parts=parts, cache=cache)

    def with_table(self, table: Table) -> Self:
        return replace(self, table=table, parts={"": self.parts[""].with_table(table)})

    def load(self, task: Task, workspace: Workspace) -> Loaded:
        pieces = self.table.pieces(task.indices)
        if self.cache:
            self.cache.release_memory()
        while True:
            floor = self.cache and self.cache.store.floor
            formats = self._shared_formats[task.bucket]
            canvas = Canvas.blank(formats, len(task.indices), workspace) if formats else None
            batches, jobs = [self._image_batch(task, piece) for piece in pieces], []
            for piece, batch in zip(pieces, batches, strict=True):
                if piece.table.decoded:
                    jobs += batch.jobs(workspace, canvas and canvas._replace(places=piece.slots))
            workspace.spread(jobs)
            # If the cache let memory go meanwhile, some of these pixels may be zeros.
            if not self.cache or self.cache.store.floor == floor:
                break
        shares: list[Columns] = []
        problems: Problems = {}
        for piece, batch in zip(pieces, batches, strict=True):
            share, failed = self._columns(task, piece, batch)
            shares.append(share)
            problems |= {int(piece.slots[at]): problem for at, problem in failed.items()}
        columns = Columns.joined(shares, [piece.slots for piece in pieces])
        columns = Columns.of_fields(canvas.values | columns.fields, len(columns)) if canvas else columns
        failures = {slot: Failure.of(self.table.id(task.indices[slot]), *problems[slot]) for slot in sorted(problems)}
        good = first_rows(len(columns))
        if failures:
            good = np.delete(good, list(failures))
        return Loaded(columns.take(good), good, failures)

    def with_tokens(self, columns: Columns) -> Columns:
        """For a whole batch at once, so that all are padded alike. A `sample_transform` has had them already."""
        if self.tokenizer is None or TEXT not in columns.fields:
            return columns
        if self.has_sample_transform:
            padded = self.tokenizer.padded_alike(columns.fields)
            return columns.with_fields(padded) if padded else columns
        return columns.with_fields(self.tokenizer(columns.fields[TEXT]))

    def _image_batch(self, task: Task, piece: Piece) -> ImageBatch:
        part, fetched = self.parts[piece.prefix], (task.fetched or {}).get(piece.prefix, {})
        return part.image_batch(
            piece.table.rows_at(piece.indices), task.seeds[piece.slots], task.bucket, task.progress, fetched
        )

    def _columns(self, task: Task, piece: Piece, images: ImageBatch) -> tuple[Columns, Problems]:
        part, seeds = self.parts[piece.prefix], task.seeds[piece.slots]
        rows = piece.table.rows_at(piece.indices)
        columns, problems = part.columns(rows, seeds, task.bucket, images, self._needed[piece.prefix])
        own = {name: self.table.take(name, task.indices[piece.slots]) for name in (ID, PART) if self.table.parts}
        if INDEX in part.extra_fields:
            columns = columns.with_fields({INDEX: task.indices[piece.slots].astype(np.int64)})
        if not (part.steps.names or self.steps.names or self.has_sample_transform):
            return columns.with_fields(own) if own else columns, problems

        texts = None
        if self.tokenizer is not None and self.has_sample_transform and TEXT in columns.fields:
            texts = [text or "" for text in columns.fields[TEXT]]
            tokens = self.tokenizer(texts)
            columns = columns.with_fields({name: each.copy() for name, each in tokens.items()})
        samples = list(columns.samples)
        for slot, seed in enumerate(seeds.tolist()):
            if slot in problems:
                continue
            try:
                sample = part.steps(samples[slot], seed, OWN_STEPS)
                if own:
                    sample = {**as_fields(sample), ID: own[ID][slot], PART: int(own[PART][slot])}
                samples[slot] = self.steps(sample, seed, MIXTURES_STEPS)
            except Exception as error:
                problems[slot] = piece.table.where(piece.indices[slot]), error
        if self.tokenizer and texts is not None:
            samples = self.tokenizer.after_edits(samples, texts, tokens)
        return Columns.of_samples(samples), problems

    @cached_property
    def has_sample_transform(self) -> bool:
        return any(each.sample_transforms for each in (self.steps, *(part.steps for part in self.parts.values())))

    @cached_property
    def _needed(self) -> dict[str, Collection[str]]:
        select = self.output.shown if self.has_sample_transform else self.output.needed
        return {prefix: select(part.table.columns) for prefix, part in self.parts.items()}

    @cached_property
    def _shared_formats(self) -> list[Formats | None]:
        """For each bucket. Parts whose samples are alike draw into one tensor, which spares a copy of each image."""
        parts = list(self.parts.values())
        alike = len(parts) > 1 and not self.user_code and len({frozenset(each.table.columns) for each in parts}) == 1
        by_bucket = [
            [part.formats(bucket) if alike else None for part in parts] for bucket in range(len(parts[0].programs))
        ]
        return [formats[0] if all(each == formats[0] for each in formats) else None for formats in by_bucket]
