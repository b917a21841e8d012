"""Making one batch: load its samples, deal with the bad ones, collate."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection

from datamodules.collate import Collate
from datamodules.errors import OptionError, summarize
from datamodules.loading.samples import Request, Samples
from datamodules.loading.shaping import Columns
from datamodules.system.hashing import digest
from datamodules.system.seeding import reseed
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.fields import ID
from datamodules.table.skipped import MOST_IN_A_ROW, Failure
from datamodules.workers.workspace import Workspace


class Task(NamedTuple):
    """A batch to make.

    A bad training sample in slot `i` gives way to `replacements[i]`, then the next one. `table`, if there is
    one, is the piece of a stream that the indices refer to.
    """

    request: Request
    replacements: Rows | None = None
    table: Table | None = None


class Result(NamedTuple):
    """`size` is 0 if no sample was good."""

    batch: Any
    size: int
    failures: list[Failure]


@dataclass(frozen=True)
class BatchMaker:
    samples: Samples
    collate: Callable[[list[Any]], Any]
    skip: bool

    @cached_property
    def user_code(self) -> list[str]:
        ours = type(self.collate).__module__ == Collate.__module__ and not getattr(self.collate, "random", True)
        return [*self.samples.user_code, *([] if ours else ["collate_fn"])]

    def __call__(self, task: Task, workspace: Workspace) -> Result:
        samples = self.samples if task.table is None else self.samples.over(task.table)
        request = task.request
        failures: list[Failure] = []
        for attempt in range(MOST_IN_A_ROW):
            good = self._good_samples(samples, request, task.replacements, workspace, failures)
            if not len(good):
                return Result(None, 0, failures)
            try:
                return Result(self._collated(good, int(request.seeds[0]), workspace), len(good), failures)
            except OptionError:
                raise
            except Exception as error:
                ids = samples.table.take(ID, request.indices)
                failure = Failure.of(ids[0], f"collating {summarize(ids)}", error)
                if not self.skip:
                    raise failure.error() from error
                failures += [replace(failure, id=id) for id in ids]
            if task.replacements is None:
                return Result(None, 0, failures)
            # Any of the samples may be to blame, so training takes a whole other batch.
            count = len(request.indices)
            others = task.replacements.take(np.arange(count) + attempt * count, mode="wrap")
            request = request._replace(indices=others)
        raise failures[-1].too_many()

    def _good_samples(
        self,
        samples: Samples,
        request: Request,
        replacements: Rows | None,
        workspace: Workspace,
        failures: list[Failure],
    ) -> Columns | list[Any]:
        loaded, bad = samples.load(request, workspace)
        if not bad:
            return loaded
        if not self.skip:
            raise next(iter(bad.values())).error()
        failures += bad.values()
        kept = list(loaded)
        if replacements is None:
            return [sample for slot, sample in enumerate(kept) if slot not in bad]
        slots = np.array(list(bad))
        for attempt in range(MOST_IN_A_ROW - 1):
            again = Request(replacements.take(slots + attempt, mode="wrap"), request.seeds[slots], request.bucket)
            loaded, bad = samples.load(again, workspace)
            failures += bad.values()
            for slot, sample in zip(slots.tolist(), loaded, strict=True):
                kept[slot] = sample
            if not bad:
                return kept
            slots = slots[list(bad)]
        if samples is not self.samples:
            return []  # a stream has only this batch to draw from
        raise failures[-1].too_many()

    def _collated(self, samples: Columns | list[Any], seed: int, workspace: Workspace) -> Any:
        present, collate = self.samples.shaping.present, self.collate
        if "collate_fn" in self.user_code:
            reseed(digest("collate", seed))
        if isinstance(collate, Collate):
            collate = collate.within(workspace)
            batch = collate.fields(samples.fields) if isinstance(samples, Columns) else collate(samples)
            batch = present(batch)
        else:
            batch = collate([present(sample) for sample in samples])
            batch = tuple(batch) if isinstance(batch, Generator) else batch
        return apply_to_collection(batch, torch.Tensor, _channels_last) if workspace.channels_last else batch


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
