"""The training loader: a new order at each pass, and a cursor that survives a restart."""

from collections.abc import Iterator, Mapping
from itertools import count, repeat
from typing import Any

from datamodules.errors import ResumeError
from datamodules.loading.loader import Loader
from datamodules.loading.plans import Pass, TablePlan
from datamodules.splits.fingerprint import Fingerprint
from datamodules.system.hashing import digest
from datamodules.training.cursor import Cursor, is_our_state
from datamodules.training.fit_loop import FitLoop, Lockstep, within_a_hook, within_evaluation


class TrainLoader(Loader):
    def __init__(self, cursor: Cursor, data: Fingerprint, *args: Any) -> None:
        super().__init__(*args)
        self._cursor, self._data = cursor, data
        self._lockstep: Lockstep | None = None  # beside other loaders, the cursor counts the loop's steps

    def __iter__(self) -> Iterator[Any]:
        # This is the last call before Lightning decides that a fit has no epoch left to run.
        if self._cursor.just_loaded and (loop := FitLoop.calling()) and loop.can_conform:
            self._reopen_if_cut_short(loop)
        return self._iterate()

    def state_dict(self) -> dict[str, Any]:
        return self._cursor.state_dict(self._data, self.dataset.classes)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if is_our_state(state) and not (self._cursor.just_loaded and state == self._cursor.saved):
            self._cursor.load_state_dict(state)

    @property
    def batch_sampler(self) -> "_EpochHook":
        """Lightning calls `batch_sampler.sampler.set_epoch` before each epoch, and offers loaders no other hook."""
        return _EpochHook(self)

    def before_epoch(self, loop: FitLoop) -> None:
        cursor, alone = self._cursor, loop.has_one_loader
        loop.hand_over_states()
        self._follow(loop)
        steps = self._left(self._pass(), 0)
        if alone and steps is not None:
            loop.set_length(steps)
        if loop.can_conform and cursor.just_loaded and not self._conform(loop, steps):
            cursor.loop = loop
        elif steps is not None:
            cursor.open(loop)  # now, so that a checkpoint from the epoch's first hooks has the new epoch
            if alone:
                loop.set_length(len(self))
        cursor.just_loaded = False

    def _conform(self, loop: FitLoop, steps: int | None) -> bool:
        """Bring Lightning's counters into line with a loaded cursor. False if the coming epoch has no batches."""
        cursor = self._cursor
        if cursor.loop:
            cursor.loop.start_counting()  # a stream may have been opened before Lightning restored its counters
        self._reopen_if_cut_short(loop)
        if not loop.in_mid_epoch:
            loop.start_afresh()
            return True
        if cursor.saved and not cursor.saved["done"]:
            left = self._left(self._checked_pass(cursor), cursor.mark.position)
            if loop.go_on_from(None if steps is None or left is None else max(0, steps - left)):
                return True
            cursor.end_epoch()
        loop.only_close_epoch()
        return False

    def _reopen_if_cut_short(self, loop: FitLoop) -> None:
        if (saved := self._cursor.saved) and saved["position"] and not saved["done"]:
            loop.reopen_epoch()

    def _iterate(self) -> Iterator[Any]:
        loop, cursor = FitLoop.calling(), self._cursor
        self._pass()
        if loop is None and (within_a_hook() or within_evaluation() or (cursor.loop and cursor.loop.running)):
            cursor = Cursor()  # someone is taking a look during a fit
        else:
            self._follow(loop)
        cursor.open(loop)
        which = self._checked_pass(cursor)
        if cursor.mark.position and self._left(which, cursor.mark.position) == 0:
            cursor.end_epoch()
            cursor.open(loop)
            which = self._checked_pass(cursor)
        start = cursor.mark.position
        if loop and self._lockstep:
            steps, cycles = self._lockstep
            for taken, batch in zip(range(start + 1, steps + 1), self._laps(which, start, cycles), strict=False):
                cursor.hand_over(taken, taken == steps)
                yield batch
            return
        for step, batch in self._batches(which, start):
            cursor.hand_over(step.reached, step.last)  # first, because the consumer may never ask again
            yield batch

    def _follow(self, loop: FitLoop | None) -> None:
        self._lockstep = loop.lockstep(self) if loop and isinstance(self._plan, TablePlan) else None

    def _laps(self, which: Pass, taken: int, cycles: bool) -> Iterator[Any]:
        """Batches without end, after the first so many. Each lap has an order of its own."""
        assert isinstance(self._plan, TablePlan)
        for lap in count() if cycles else [0]:
            this = which._replace(seed=digest(which.seed, lap) >> 33) if lap else which
            ends = self._plan.epoch(this).steps.ends[:, -1]
            if taken < len(ends):
                yield from (batch for _, batch in self._batches(this, int(ends[taken - 1]) if taken else 0))
            taken = max(0, taken - len(ends))
        yield from repeat(None)

    def _left(self, which: Pass, position: int) -> int | None:
        """The steps after a position."""
        return self._lockstep.steps - position if self._lockstep else self._plan.count(which, position)

    def _pass(self, in_step: bool = True) -> Pass:
        """The pass that is under way, or else the next."""
        job = self._plan.job
        if in_step:
            job.agree(self._data)
        self._cursor.check(self._data, job.options.on_data_change == "restart_epoch")
        return self._pass_of(self._cursor)

    def _pass_of(self, cursor: Cursor) -> Pass:
        job, mark = self._plan.job, cursor.mark
        # An epoch ends under the seed that it began with; later ones keep a checkpoint's unless given another.
        keeps_seed = (mark.position and not mark.done) or (cursor.saved and job.options.seed is None)
        seed = cursor.seed if keeps_seed and cursor.seed is not None else job.seed
        frozen = cursor.loop.overfitting if cursor.loop and cursor.loop.running else job.overfitting
        return Pass(seed, cursor.epoch + mark.done, frozen)

    def _checked_pass(self, cursor: Cursor) -> Pass:
        which = self._pass_of(cursor)
        order = self._plan.signature(which)
        if self._lockstep:
            order += f" in {self._lockstep.steps} steps of {self._plan.layout.ranks} × {self.batch_size}"
        if cursor.mark.position and order != cursor.order:
            raise ResumeError(
                "The checkpoint is from the middle of an epoch whose order these options do not give. Keep shuffle, "
                "sampler and sample_weights as they were, and with buckets, a batch sampler, remote data or several "
                "loaders the batch size and ranks too; or resume from the end of an epoch."
            )
        cursor.seed, cursor.order = which.seed, order
        return which


class _EpochHook:
    def __init__(self, loader: TrainLoader) -> None:
        self._loader = loader

    @property
    def sampler(self) -> "_EpochHook":
        return self

    def set_epoch(self, epoch: int) -> None:
        if loop := FitLoop.calling(directly=True):
            self._loader.before_epoch(loop)
