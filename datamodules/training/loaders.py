"""The loaders that a module gives: for training, with a cursor, and for evaluation, with an eye on the checkpoint."""

from collections.abc import Iterator, Mapping
from itertools import count, repeat
from typing import Any, NamedTuple

from datamodules.errors import OptionError, ResumeError, summarize
from datamodules.loading.batches import BatchMaker
from datamodules.loading.loader import Loader
from datamodules.loading.plans import EpochKey, Plan, TablePlan
from datamodules.sampling.steps import Batching
from datamodules.splits.catalogue import Catalogue
from datamodules.system.hashing import digest
from datamodules.table.fields import LABEL
from datamodules.table.split import Role, Split
from datamodules.training.callback import Resumable
from datamodules.training.checkpoint import check_not_trained_on
from datamodules.training.context import TrainerContext
from datamodules.training.cursor import Mark, is_our_state
from datamodules.training.fit_loop import FitLoop, Lockstep


class _BatchSampler(NamedTuple):
    batch_size: int


class SplitLoader(Loader):
    """Every pass is the same."""

    _context: TrainerContext

    def __init__(
        self, split: Split, catalogue: Catalogue, plan: Plan, maker: BatchMaker, context: TrainerContext
    ) -> None:
        super().__init__(split.name, plan, maker, context)
        self._split, self._catalogue = split, catalogue

    def _iterate(self) -> Iterator[tuple[Any, bool]]:
        if not self._context.has_module:
            for state in self._context.evaluated_states():
                self._check_against(state)
        yield from super()._iterate()

    def _check_against(self, state: Mapping[str, Any]) -> None:
        """A module takes a checkpoint's class map, but a loader that is given to the Trainer in its place cannot."""
        ours, trained = self.dataset.classes, state["classes"]
        if ours and trained and LABEL in self.dataset.table.columns and trained[: len(ours)] != ours:
            raise ResumeError(
                f"The checkpoint was trained on the classes {summarize(trained)}, but this loader has "
                f"{summarize(ours)}. Give the Trainer the module instead of its loader."
            )
        is_scored = Role.of(self._split.name) in (Role.VAL, Role.TEST)
        if is_scored and not self.config.allow_trained_samples:
            check_not_trained_on(self._split, self._catalogue, state)


class TrainLoader(SplitLoader, Resumable):
    """A new order in each epoch, and a place in it that survives a restart."""

    @property
    def batch_sampler(self) -> _BatchSampler:
        """DeepSpeed reads the batch size here."""
        return _BatchSampler(self.batch_size)

    def state_dict(self) -> dict[str, Any]:
        return self._context.cursor.state_dict(self._catalogue)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._context.notice(self)
        cursor = self._context.cursor
        if is_our_state(state) and not (cursor.just_loaded and state.items() <= (cursor.saved or {}).items()):
            cursor.load_state_dict(state)
            # This may be the last call before Lightning decides that the fit has no epoch left to run.
            if cursor.loop and cursor.mark.in_mid_epoch:
                cursor.loop.reopen_epoch()

    def set_epoch(self, epoch: int) -> None:
        """For a loop of your own. A state that was loaded keeps its place in that epoch."""
        cursor = self._context.cursor
        if cursor.loop is None and not (cursor.just_loaded and cursor.mark.upcoming.epoch == epoch):
            cursor.restart(Mark(epoch, seed=cursor.mark.seed))

    def skip_to(self, step: int) -> None:
        """Have the next pass begin after so many batches, unless a state that was loaded says where it does."""
        cursor = self._context.cursor
        if cursor.just_loaded or not step:
            return
        if not isinstance(self._plan, TablePlan):
            raise OptionError("A stream cannot skip batches. Load its state instead.")
        self._key()  # the ranks agree on their seed
        key, mark = self._checked_key(None, cursor.mark.next_epoch if cursor.mark.position else cursor.mark)
        cursor.restart(mark._replace(position=int(self._plan.epoch(key).steps.ends[step - 1, -1])))

    def before_training(self, loop: FitLoop) -> None:
        cursor = self._context.cursor
        steps = self._steps_after(loop, self._key(), 0)
        cursor.regrouped = (
            not loop.iterates(self) and len(loop.loaders) == 1 and (loop.length or steps or 0) < (steps or 0)
        )
        if cursor.begin_training(self if loop.iterates(self) else None):
            loop.fetch_anew()
        self.before_epoch(loop)
        if cursor.just_loaded:
            self._conform(loop, steps)

    def is_from(self, state: Mapping[str, Any]) -> bool:
        return bool(state["data"] == self._catalogue.fingerprint)

    def before_epoch(self, loop: FitLoop) -> None:
        if loop.iterates(self) and len(loop.loaders) == 1 and (steps := self._plan.count(self._key())) is not None:
            loop.set_length(steps)

    def _conform(self, loop: FitLoop, steps: int | None) -> None:
        """Bring Lightning's counters into line with a loaded cursor."""
        cursor = self._context.cursor
        mark = cursor.mark
        if mark.in_mid_epoch:
            loop.reopen_epoch()
        if not loop.in_mid_epoch:
            loop.start_afresh()
            return
        loop.resume_epoch()
        if self._lockstep(loop) or (len(loop.loaders) == 1 and (loop.iterates(self) or loop.length == steps)):
            is_over = mark.done
            left = None if is_over else self._steps_after(loop, self._checked_key(loop, mark)[0], mark.position)
            taken = None if steps is None or left is None else max(0, steps - left)
        else:  # Lightning's epoch is not ours, as with a wrapper that cycles, so its own count stands
            is_over, taken = mark.done and loop.epoch_is_spent, None if mark.position or mark.done else 0
        if is_over or not loop.go_on_from(taken):
            cursor.restart(mark._replace(done=True))
            loop.only_close_epoch()

    def _iterate(self) -> Iterator[tuple[Any, bool]]:
        key, cursor = self._key(), self._context.cursor
        loop = cursor.loop
        if self._context.trainer and not (loop and self._feeds(loop)):  # someone is taking a look
            for planned, batch in self._batches(key, 0):
                yield batch, planned.last
            return
        may_cycle = bool(loop and loop.loaders and not loop.iterates(self) and loop.length != self._plan.count(key))
        trail, step, start = cursor.begin_pass(self, may_cycle)
        key, start = self._checked_key(loop, start)
        if start.position and self._steps_after(loop, key, start.position) == 0:
            key, start = self._checked_key(loop, start.next_epoch)
        for position, last, batch in self._from(loop, key, start.position):
            step += 1
            # First, because the consumer may never ask again.
            cursor.hand_over(trail, step, start._replace(position=position, done=last, exact=True))
            yield batch, last

    def _from(self, loop: FitLoop | None, key: EpochKey, position: int) -> Iterator[tuple[int, bool, Any]]:
        """The position after each batch, whether it is the last, and the batch. In lockstep, positions are steps."""
        if lockstep := self._lockstep(loop):
            laps = self._laps(key, position, lockstep.cycles)
            for taken, batch in zip(range(position + 1, lockstep.steps + 1), laps, strict=False):
                yield taken, taken == lockstep.steps, batch
        else:
            for planned, batch in self._batches(key, position):
                yield planned.reached, planned.last, batch

    def _laps(self, key: EpochKey, taken: int, cycles: bool) -> Iterator[Any]:
        """Batches without end, after the first so many. Each lap has an order of its own."""
        assert isinstance(self._plan, TablePlan)
        for lap in count() if cycles else [0]:
            this = key._replace(seed=digest(key.seed, lap) >> 33) if lap else key
            ends = self._plan.epoch(this).steps.ends[:, -1]
            if taken < len(ends):
                yield from (batch for _, batch in self._batches(this, int(ends[taken - 1]) if taken else 0))
            taken = max(0, taken - len(ends))
        yield from repeat(None)

    def _feeds(self, loop: FitLoop) -> bool:
        """Directly, or from within a wrapper."""
        ours = [each for each in self._context.loaders if isinstance(each, TrainLoader)]
        return loop.iterates(self) or not any(map(loop.iterates, ours))

    def _lockstep(self, loop: FitLoop | None) -> Lockstep | None:
        return loop.lockstep(self) if loop and isinstance(self._plan, TablePlan) else None

    def _steps_after(self, loop: FitLoop | None, key: EpochKey, position: int) -> int | None:
        lockstep = self._lockstep(loop)
        return lockstep.steps - position if lockstep else self._plan.count(key, position)

    def _key(self, measuring: bool = False) -> EpochKey:
        """Of the epoch that is under way, or else the next."""
        context = self._context
        if self._ranks(measuring).connected and not (context.trainer and context.has_module):  # else its Callback does
            context.agree(self.config, self._catalogue.fingerprint)
        context.cursor.check(self._catalogue.fingerprint, self.config.restart_epoch)
        return self._key_at(context.cursor.mark.upcoming, measuring)

    def _key_at(self, mark: Mark, measuring: bool = False) -> EpochKey:
        context = self._context
        # An epoch ends under the seed that it began with; later ones keep a checkpoint's unless given another.
        keeps_seed = mark.position or (context.cursor.saved and self.config.seed is None)
        seed = mark.seed if keeps_seed and mark.seed is not None else context.seed(self.config)
        frozen = bool(getattr(context.trainer, "overfit_batches", 0))
        return EpochKey(self._ranks(measuring), seed, mark.epoch, frozen)

    def _checked_key(self, loop: FitLoop | None, mark: Mark) -> tuple[EpochKey, Mark]:
        """The key at a mark, and the mark with that epoch's seed and order."""
        key, mark = self._with_stints(self._key_at(mark), mark)
        order = self._plan.signature(key)
        if lockstep := self._lockstep(loop):
            order += f" in {lockstep.steps} steps of {key.ranks.size} × {self.batch_size}"
        if mark.position and order != mark.order:
            raise ResumeError(
                "The checkpoint is from the middle of an epoch whose order these options do not give. Keep shuffle, "
                "sampler, sample_weights, repeats and buckets as they were, and with a batch sampler or several "
                "loaders the batch size and ranks too; or resume from the end of an epoch."
            )
        return key, mark._replace(seed=key.seed, order=order)

    def _with_stints(self, key: EpochKey, mark: Mark) -> tuple[EpochKey, Mark]:
        """If other ranks or another batch size would change the order, the unseen samples are arranged anew."""
        now = self._plan.batching(key)
        stint = [now.ranks, now.batch_size, int(now.drop_last), mark.position]
        if not (mark.position and mark.stints and isinstance(self._plan, TablePlan)):
            return key, mark._replace(stints=[[*stint[:3], 0]])
        *before, then = (Batching(ranks, size, True, bool(drops)) for ranks, size, drops, _ in mark.stints)
        key = key._replace(earlier=tuple(zip(before, (each[3] for each in mark.stints[1:]), strict=True)))
        if self._plan.signature(key) == mark.order or self._plan.signature_under(key, then) != mark.order:
            return key, mark
        key = key._replace(earlier=(*key.earlier, (then, mark.position)))
        return key, mark._replace(stints=[*mark.stints, stint], order=self._plan.signature(key))
