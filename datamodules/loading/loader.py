"""The loader: a plain iterable, which Lightning neither shards nor rebuilds."""

import logging
import math
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from datamodules.collate import BytesList, Collate
from datamodules.errors import DataError, OptionError, summarize
from datamodules.loading.batches import BatchMaker, Result
from datamodules.loading.context import Ranks, RunContext
from datamodules.loading.kept import Progress
from datamodules.loading.on_device import finished
from datamodules.loading.plans import EpochKey, Plan, Planned, TablePlan
from datamodules.loading.samples import Samples, Task
from datamodules.system.settings import settings_of
from datamodules.table.fields import ID
from datamodules.table.skipped import MOST_IN_A_ROW
from datamodules.table.split import Role
from datamodules.workers.processes import can_fork
from datamodules.workers.runner import Runner, WorkerConfig

log = logging.getLogger(__name__)


_WORTH_PROCESSES = 256  # samples; fewer are loaded in the time that forking takes


class _Started(NamedTuple):
    ranks: Ranks
    samples: Samples  # with the cache
    runner: Runner
    on_threads: Runner | None  # if the runner has processes, and no user's code needs them
    has_loaded: bool = False


class Loader:
    """Goes through a split once for each `iter`, giving this rank's batches."""

    def __init__(self, name: str, plan: Plan, maker: BatchMaker, context: RunContext) -> None:
        self.name, self.config, self.announces = name, plan.config, True
        self._plan, self._maker, self._context = plan, maker, context
        self._running: _Started | None = None
        self._probed = False
        self.planned_passes: float | None = None  # for a loop that knows, so that the cache fills only if it pays
        self._settings: list[object] | None = None
        context.loaders.add(self)

    @property
    def dataset(self) -> Samples:
        return self._maker.samples

    @property
    def batch_size(self) -> int:
        return self.config.batch_size

    @property
    def world_size(self) -> int:
        return self._context.ranks(self.config).size

    @property
    def path(self) -> str:
        """Which path runs, and why."""
        config = self._running.runner.config if self._running else self._worker_config()
        place = f"in {config.workers} worker processes" if config.start_method else f"on {config.workers} threads"
        if not config.workers:
            place = "in the caller"
        user_code = list(dict.fromkeys(self._maker.user_code))
        if not user_code:
            return f"fused, {place}"
        return f"{'fused, ' if user_code == ['text_transform'] else ''}{place}, to run {', '.join(user_code)}"

    def __len__(self) -> int:
        self._context.notice(self)
        steps = self._plan.count(self._key(measuring=True))
        if steps is None:
            raise TypeError("This stream has no length.")
        return steps

    def __iter__(self) -> Iterator[Any]:
        """Lightning calls this and drops the result, so the work starts with the first batch."""
        self._context.notice(self)
        return (batch for batch, _ in self._iterate())

    def marking_the_last(self) -> Iterator[tuple[Any, bool]]:
        """A pass in which each batch comes with whether it is the last."""
        return self._iterate()

    def sizes(self) -> Iterator[int]:
        """Make a pass's batches, and give only how many samples each has. It fills the cache."""
        self.planned_passes = math.inf
        tasks = self._plan.tasks(self.start().samples, self._key(), 0)
        return (result.size for _, result in self._results(tasks))

    def start(self) -> _Started:
        """Open the cache and compile. A loader may be made before its ranks are known."""
        context, config = self._context, self.config
        running = self._running
        if running is None or running.ranks != context.ranks(config):
            samples = self._maker.samples.with_cache(context.cache(config), context.shared_name(self.name))
            for part in samples.parts.values():
                part.warm_up()
            maker, workers = replace(self._maker, samples=samples), self._worker_config()
            runner = Runner(maker, workers, context.shared_workers(workers.start_method))
            is_forked = workers.start_method and workers.workers and not maker.user_code
            on_threads = Runner(maker, replace(workers, start_method=None)) if is_forked else None
            running = self._running = _Started(context.ranks(config), samples, runner, on_threads)
            log.log(logging.INFO if self.announces else logging.DEBUG, "Loading %s: %s.", self.name, self.path)
        return running

    def close(self) -> None:
        """End the workers. Another pass starts them again, and takes a new look at each file."""
        running, self._running = self._running, None
        if running:
            running.runner.close()
        if running and running.on_threads:
            running.on_threads.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_running": None}

    def _worker_config(self) -> WorkerConfig:
        config, samples = self.config, self.dataset
        is_stream = not isinstance(self._plan, TablePlan)
        method = None
        if self._maker.user_code:
            method = multiprocessing.get_start_method()
        elif samples.suits_processes and (is_stream or len(samples) >= _WORTH_PROCESSES) and can_fork():
            method = "fork"
        workers = self._context.workers(config, config.batch_size * samples.sample_bytes if method else None)
        if method and config.num_workers == "auto" and not is_stream:
            workers = min(workers, max(2, len(samples) // config.batch_size))
        return WorkerConfig(
            workers,
            method,
            config.prefetch_factor,
            config.batch_size,
            config.timeout,
            config.channels_last,
            self._context.pinned(config),
            self._maker.keeps_nothing,
        )

    def _iterate(self) -> Iterator[tuple[Any, bool]]:
        for planned, batch in self._batches(self._key(), 0):
            yield batch, planned.last

    def _ranks(self, measuring: bool = False) -> Ranks:
        """Not connected where one rank alone may be taking a look."""
        ranks = self._context.ranks(self.config)
        in_step = ranks.connected and self._context.all_ranks_call(self, measuring)
        return replace(ranks, connected=in_step)

    def _key(self, measuring: bool = False) -> EpochKey:
        key = EpochKey(self._ranks(measuring), self._context.seed(self.config))
        may_empty_a_batch = self.config.skip and not self.config.training and key.ranks.size > 1
        is_needed = may_empty_a_batch and not self._probed and (not measuring or self._context.has_trainer)
        if is_needed and isinstance(self._plan, TablePlan):
            self._leave_no_batch_empty(self._plan, key)
            self._probed = True
        return key

    def _results(self, tasks: Iterator[Planned]) -> Iterator[tuple[Planned, Result]]:
        task_of = partial(
            _finished_task, is_first_pass=not self._context.passes[self._purpose], left=self._passes_left()
        )
        samples, runner = self.start().samples, self._runner()
        for planned, result in chain(self._piloted(tasks, task_of), runner.map(tasks, task_of, self._describe)):
            for failure in result.failures:
                self._context.skipped.add(failure)
            if planned.last:
                self._context.passes[self._purpose] += 1
                if samples.cache:
                    samples.cache.note_a_pass(len(self.dataset))
            yield planned, result

    def _runner(self) -> Runner:
        """To send a batch to a process takes as long as to make one that needs a single call of the kernel."""
        _, samples, runner, on_threads, _ = self.start()
        if on_threads and type(self._maker.collate) is Collate and samples.takes_one_call(self.batch_size):
            return on_threads
        return runner

    def _piloted(self, tasks: Iterator[Planned], task_of: Callable[[Planned], Task]) -> list[tuple[Planned, Result]]:
        """The very first batch is made on threads, so that processes are forked with their kernels compiled."""
        running = self.start()
        if running.on_threads is None or running.has_loaded:
            return []
        self._running = running._replace(has_loaded=True)
        with closing(running.on_threads):
            return list(running.on_threads.map(islice(tasks, 1), task_of, self._describe))

    @property
    def _purpose(self) -> tuple[str, bool]:
        return self.name, self.config.training

    def _passes_left(self) -> float:
        """About how often each sample will be loaded again, after the pass that begins now."""
        passes = self._context.passes[self._purpose]
        if self.planned_passes is not None:
            return self.planned_passes - passes - 1
        is_habitual = self.config.training or Role.of(self.name) is Role.VAL
        return self._context.passes_left(self, self.config, is_habitual or passes > 0)

    def _describe(self, planned: Planned) -> str:
        return summarize((planned.task.table or self.dataset.table).take(ID, planned.task.indices))

    def _batches(self, key: EpochKey, position: int) -> Iterator[tuple[Planned, Any]]:
        self._follow_changes()
        keep_in_step = key.ranks.size > 1
        in_a_row, latest, any_good, last_failure = 0, None, False, None
        owed: list[Planned] = []
        for planned, result in self._results(self._plan.tasks(self.start().samples, key, position)):
            if result.size:
                batch = finished(result.batch, self._context.device) if self._maker.unfinished else result.batch
                in_a_row, any_good, latest = 0, True, batch if keep_in_step and self.config.skip else None
            else:
                in_a_row, last_failure = in_a_row + len({each.id for each in result.failures}), result.failures[-1]
                if in_a_row >= MOST_IN_A_ROW:
                    raise last_failure.too_many()
                if keep_in_step:
                    owed.append(planned)
            # Other ranks are taking these steps, and would wait for ever: training repeats a batch, and
            # evaluation gives one of no rows.
            while owed and latest is not None:
                yield owed.pop(0), latest if self.config.training else _without_rows(latest)
            if result.size:
                yield planned, batch
        if last_failure and not any_good:
            raise DataError(f"Every sample of {self.name} has failed, the last being {last_failure.message}.")

    def _follow_changes(self) -> None:
        """A transform or dataset that was changed in place must not go on as it was."""
        if self.dataset.is_outdated:
            raise OptionError(
                f"A transform was changed in place after the {self.name} loader was made from it. Ask the module for "
                "a new loader; a Trainer does so under reload_dataloaders_every_n_epochs=1."
            )
        if self._maker.user_code:
            objects = [each for part in self.dataset.parts.values() for each in part.user_objects]
            before, self._settings = self._settings, list(map(settings_of, (*objects, self._maker.collate)))
            if self._running and before not in (None, self._settings):
                self._running.runner.close()  # the workers start again, with new copies

    def _leave_no_batch_empty(self, plan: TablePlan, key: EpochKey) -> None:
        """Take out bad samples until every rank's every batch starts with a good one. An empty one spoils means."""
        ranks = key.ranks
        good: set[int] = set()
        while True:
            trials = (
                Planned(task)
                for rank in ([ranks.rank] if ranks.connected else range(ranks.size))
                for task in plan.first_samples(self.dataset, key, rank)
                if task.indices[0] not in good
            )
            outcomes = {int(planned.task.indices[0]): result.size for planned, result in self._results(trials)}
            outcomes = {index: size for each in ranks.gather(outcomes) for index, size in each.items()}
            good |= {index for index, size in outcomes.items() if size}
            if all(outcomes.values()):
                return
            if not good and len(outcomes) == len(plan.epoch(key).indices):
                raise DataError(
                    f"Every sample of {self.name} has failed: {summarize(self._context.skipped.values(), 1)}."
                )
            plan.leave_out(key, np.array([index for index, size in outcomes.items() if not size]))


def _finished_task(planned: Planned, is_first_pass: bool, left: float) -> Task:
    progress = Progress(planned.task.progress.epoch, is_first_pass, left)
    return planned.task._replace(fetched=planned.fetch() if planned.fetch else None, progress=progress)


def _without_rows(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _without_rows(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_without_rows(value) for value in batch)
    return batch[:0] if isinstance(batch, list | BytesList) or getattr(batch, "ndim", 0) > 0 else batch
