"""Making one batch: load its samples, deal with the bad ones, collate."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from datamodules.collate import Collate
from datamodules.errors import summarize
from datamodules.kernel.steps import Output
from datamodules.loading.on_device import marked_unfinished
from datamodules.loading.samples import Loaded, Samples, Task
from datamodules.loading.targets import Detections
from datamodules.system.hashing import digest
from datamodules.system.seeding import MustNotDraw, reseed
from datamodules.table.fields import ID
from datamodules.table.samples import Columns
from datamodules.table.skipped import MOST_IN_A_ROW, BadSampleError, Failure
from datamodules.workers.workspace import Workspace

_REMEDY = "Give it as train_collate_fn, and what evaluation needs as eval_collate_fn."


class Result(NamedTuple):
    """`size` is 0 if no sample was good."""

    batch: Any
    size: int
    failures: list[Failure]


@dataclass(frozen=True)
class BatchMaker:
    """A collate function that is `shared` with training must not be random. `unfinished` fields stop at bytes."""

    samples: Samples
    collate: Callable[[list[Any]], Any]
    skip: bool
    shared: bool = False
    unfinished: Mapping[str, Output] | None = None

    @cached_property
    def user_code(self) -> list[str]:
        return [*self.samples.user_code, "collate_fn"] if self._runs_users_collate else self.samples.user_code

    @property
    def keeps_nothing(self) -> bool:
        """Whether the batch's tensors are hidden from the user's code, which might hold on to them."""
        return not (self._runs_users_collate or self.samples.has_sample_transform)

    def __call__(self, task: Task, workspace: Workspace) -> Result:
        samples = self.samples if task.table is None else self.samples.with_table(task.table)
        failures: list[Failure] = []
        for attempt in range(MOST_IN_A_ROW):
            loaded = samples.load(task, workspace)
            columns = (
                self._without_bad(loaded, samples, task, workspace, failures) if loaded.failures else loaded.columns
            )
            try:
                return self._result(
                    samples.with_tokens(columns) if len(columns) else columns, task, workspace, failures
                )
            except BadSampleError as error:
                raise failures[-1].error() from error
            except Exception as error:
                ids = samples.table.take(ID, task.indices)
                failure = Failure.of(ids[0], f"collating {summarize(ids)}", error)
                if not self.skip:
                    raise failure.error() from error
                failures += [replace(failure, id=id) for id in ids]
            if task.replacements is None:
                return Result(None, 0, failures)
            # Any of the samples may be to blame, so training takes a whole other batch.
            count = len(task.indices)
            task = task._replace(indices=task.replacing(np.arange(count), attempt * count))
        raise failures[-1].too_many()

    def _result(self, columns: Columns, task: Task, workspace: Workspace, failures: list[Failure]) -> Result:
        """Without the samples that collation itself finds bad."""
        while len(columns):
            try:
                return Result(self._collated(columns, int(task.seeds[0]), workspace), len(columns), failures)
            except BadSampleError as error:
                id = columns.fields[ID][error.slot]
                failures.append(Failure.of(id, f"sample {id}", error))
                if not self.skip:
                    raise
                columns = columns.take(np.delete(np.arange(len(columns)), error.slot))
        return Result(None, 0, failures)

    def _without_bad(
        self, loaded: Loaded, samples: Samples, task: Task, workspace: Workspace, failures: list[Failure]
    ) -> Columns:
        if not self.skip:
            raise next(iter(loaded.failures.values())).error()
        failures += loaded.failures.values()
        if task.replacements is None:
            return loaded.columns
        good, slots, bad = [loaded.columns], [loaded.slots], np.array(list(loaded.failures))
        for attempt in range(MOST_IN_A_ROW - 1):
            again = Task(task.replacing(bad, attempt), task.seeds[bad], task.bucket, progress=task.progress)
            loaded = samples.load(again, workspace)
            failures += loaded.failures.values()
            good.append(loaded.columns)
            slots.append(bad[loaded.slots])
            if not loaded.failures:
                return Columns.joined(good, slots)
            bad = bad[list(loaded.failures)]
        if task.table is not None:
            return Columns.of_samples([])  # a stream has only this batch to draw from
        raise failures[-1].too_many()

    def _collated(self, columns: Columns, seed: int, workspace: Workspace) -> Any:
        format, collate = self.samples.output.format, self.collate
        if self._runs_users_collate:
            reseed(digest("collate", seed))
        if not isinstance(collate, Collate):
            batch = self._on_samples([format(sample) for sample in columns.samples])
        elif self.shared and self._runs_users_collate:
            batch = format(self._on_samples(columns.samples))
        else:
            fields = collate.within(workspace, digest("mix", seed)).collated_fields(columns)
            fields = marked_unfinished(fields, self.unfinished) if self.unfinished else fields
            batch = format(columns.structure.build(fields))
        return apply_to_collection(batch, torch.Tensor, _channels_last) if workspace.channels_last else batch

    @cached_property
    def _runs_users_collate(self) -> bool:
        return type(self.collate).__module__ not in (Collate.__module__, Detections.__module__)

    @cached_property
    def _on_samples(self) -> Callable[[list[Any]], Any]:
        collate = partial(_whole_batch, self.collate)
        return MustNotDraw(collate, "collate_fn", _REMEDY, trials=2) if self.shared else collate


def _whole_batch(collate: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    batch = collate(samples)
    return tuple(batch) if isinstance(batch, Generator) else batch


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
