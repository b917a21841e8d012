"""The loader: a plain iterable, which Lightning neither shards nor rebuilds."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from datamodules.cache.pixels import PixelCache
from datamodules.errors import ResumeError, summarize
from datamodules.loading.batches import BatchMaker, Result, Task
from datamodules.loading.context import Ranks
from datamodules.loading.plans import Pass, Plan, Step, TablePlan
from datamodules.loading.samples import Samples
from datamodules.table.fields import ID, LABEL
from datamodules.table.skipped import MOST_IN_A_ROW
from datamodules.training.checkpoint import state_in_checkpoint
from datamodules.training.fit_loop import evaluated_checkpoint
from datamodules.workers.runner import Runner, WorkerConfig

log = logging.getLogger(__name__)


class Loader:
    """Goes through a split once for each `iter`, giving this rank's batches.

    `finish` has the last word on each batch, in the consumer's thread.
    """

    def __init__(
        self,
        name: str,
        plan: Plan,
        maker: BatchMaker,
        cache: Callable[[], PixelCache | None],
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        self._name, self._plan, self._maker, self._cache, self._finish = name, plan, maker, cache, finish
        self._runner: tuple[Ranks, Samples, Runner] | None = None
        self._probed = False
        self.announces = True

    @property
    def dataset(self) -> Samples:
        return self._maker.samples

    @property
    def batch_size(self) -> int:
        return self._plan.batch_size

    @property
    def path(self) -> str:
        """Which path runs, and why."""
        workers, user_code = self._plan.job.workers, ", ".join(dict.fromkeys(self._maker.user_code))
        if not user_code:
            return f"fused, on {workers} threads" if workers else "fused, in the caller"
        place = f"in {workers} worker processes" if workers else "in the caller"
        return f"{place}, to run {user_code}"

    def __len__(self) -> int:
        # Without a Trainer, one rank alone may be asking.
        steps = self._plan.count(self._pass(in_step=self._plan.job.trainer is not None))
        if steps is None:
            raise TypeError("This stream has no length.")
        return steps

    def __iter__(self) -> Iterator[Any]:
        self._check_classes()
        for _, batch in self._batches(self._pass(), 0):
            yield batch

    def sizes(self) -> Iterator[int]:
        """Make a pass's batches, and give only how many samples each has."""
        steps = self._plan.steps(self._started()[0], self._pass(), 0)
        return (result.size for _, result in self._results(steps))

    def close(self) -> None:
        """End the workers. They start again if there is another pass."""
        if self._runner:
            self._runner[2].close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_runner": None}

    def _pass(self, in_step: bool = True) -> Pass:
        which = Pass(self._plan.job.seed)
        may_empty_a_batch = self._maker.skip and not self._plan.training and self._plan.job.ranks.size > 1
        if in_step and may_empty_a_batch and not self._probed and isinstance(self._plan, TablePlan):
            self._leave_no_batch_empty(self._plan, which)
            self._probed = True
        return which

    def _check_classes(self) -> None:
        """A module takes a checkpoint's class map, but a loader that is given to the Trainer in its place cannot."""
        ours = self.dataset.classes
        if (
            ours
            and LABEL in self.dataset.table.columns
            and not self._plan.job.trainer
            and (path := evaluated_checkpoint())
        ):
            trained = state_in_checkpoint(path).get("classes")
            if trained and trained[: len(ours)] != ours:
                raise ResumeError(
                    f"The checkpoint was trained on the classes {summarize(trained)}, but this loader has "
                    f"{summarize(ours)}. Give the Trainer the module instead of its loader."
                )

    def _started(self) -> tuple[Samples, Runner]:
        """The dataset with its cache, and the workers. A loader may be made before its ranks are known."""
        job, options = self._plan.job, self._plan.job.options
        if self._runner is None or self._runner[0] != job.ranks:
            maker = replace(self._maker, samples=self._maker.samples.using(self._cache()))
            maker.samples.warm_up()
            config = WorkerConfig(
                job.workers,
                bool(maker.user_code),
                options.prefetch_factor,
                self.batch_size,
                options.timeout,
                options.channels_last,
                job.pinned,
            )
            self._runner = job.ranks, maker.samples, Runner(maker, config)
            log.log(logging.INFO if self.announces else logging.DEBUG, "Loading %s: %s.", self._name, self.path)
        return self._runner[1:]

    def _results(self, steps: Iterator[Step]) -> Iterator[tuple[Step, Result]]:
        for step, result in self._started()[1].map(steps, _task_of, self._describe):
            for failure in result.failures:
                self._plan.job.skipped.add(failure)
            yield step, result

    def _describe(self, step: Step) -> str:
        return summarize((step.task.table or self.dataset.table).take(ID, step.task.request.indices))

    def _batches(self, which: Pass, position: int) -> Iterator[tuple[Step, Any]]:
        keep_in_step = self._plan.job.ranks.size > 1
        in_a_row, latest = 0, None
        owed: list[Step] = []
        for step, result in self._results(self._plan.steps(self._started()[0], which, position)):
            in_a_row = 0 if result.size else in_a_row + len({failure.id for failure in result.failures})
            if in_a_row >= MOST_IN_A_ROW:
                raise result.failures[-1].too_many()
            if result.size:
                batch = self._finish(result.batch) if self._finish else result.batch
                latest = batch if keep_in_step and self._maker.skip else None
            elif keep_in_step:
                owed.append(step)
            # Other ranks are taking these steps, and would wait for ever: training repeats a batch, and
            # evaluation gives one of no rows.
            while owed and latest is not None:
                yield owed.pop(0), latest if self._plan.training else _without_rows(latest)
            if result.size:
                yield step, batch
        if owed:
            raise result.failures[-1].error()

    def _leave_no_batch_empty(self, plan: TablePlan, which: Pass) -> None:
        """Take out bad samples until every rank's every batch starts with a good one. An empty one spoils means."""
        ranks = plan.job.ranks_in_step
        good: set[int] = set()
        while True:
            trials = (
                Step(Task(request))
                for rank in ([ranks.rank] if ranks.connected else range(ranks.size))
                for request in plan.first_samples(which, rank)
                if request.indices[0] not in good
            )
            outcomes = {int(step.task.request.indices[0]): result.size for step, result in self._results(trials)}
            outcomes = {index: size for each in ranks.gather(outcomes) for index, size in each.items()}
            good |= {index for index, size in outcomes.items() if size}
            if all(outcomes.values()):
                return
            plan.leave_out(which, np.array([index for index, size in outcomes.items() if not size]))


def _task_of(step: Step) -> Task:
    return step.task._replace(request=step.task.request._replace(fetched=step.fetch())) if step.fetch else step.task


def _without_rows(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _without_rows(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_without_rows(value) for value in batch)
    return batch[:0] if isinstance(batch, list) or getattr(batch, "ndim", 0) > 0 else batch
