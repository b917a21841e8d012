"""The one file that touches Lightning's internals, which is why pyproject.toml bounds its version.

Lightning keeps its own count of epochs and batches. After a resume that count can disagree with the data: a checkpoint
from an epoch's last batch, from an exception or from a run stopped in mid-epoch, or another global batch size. The
cursor is right in all these cases, and `FitLoop` brings the count into line with it.
"""

import inspect
import math
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.fetchers import _DataFetcher, _DataLoaderIterDataFetcher
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage

_COUNTERS = ("ready", "started", "processed", "completed")
_HOOK_CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")


def within_a_hook() -> bool:
    """Whether Lightning is waiting for a hook or step of the user's model or callbacks."""
    return any(frame.f_code.co_name in _HOOK_CALLERS for frame, _ in traceback.walk_stack(inspect.currentframe()))


def within_evaluation() -> bool:
    return any(isinstance(owner, _EvaluationLoop) for owner in _lightnings_callers())


def evaluated_checkpoint() -> Any:
    """The path of the checkpoint that a calling Trainer is validating, testing or predicting with."""
    trainer = next((owner for owner in _lightnings_callers() if isinstance(owner, Trainer)), None)
    return trainer.ckpt_path if trainer and trainer.state.fn != "fit" else None


def _lightnings_callers() -> Iterator[Any]:
    """Lightning's objects whose methods are on the stack, the innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if "lightning" in frame.f_code.co_filename:
            yield frame.f_locals.get("self")


class Lockstep(NamedTuple):
    """An epoch of so many steps, in which a loader that runs out either `cycles` or gives None."""

    steps: int
    cycles: bool


class FitLoop:
    """The loop that is driving a loader."""

    def __init__(self, loop: _FitLoop) -> None:
        self._reference = weakref.ref(loop)
        self._processed_before = 0
        self.start_counting()

    @classmethod
    def calling(cls, directly: bool = False) -> "FitLoop | None":
        """The fit loop that is fetching from the caller, or that called it `directly`.

        Only the stack can tell: `fit(model, loader)` gives a loader no Trainer, and a callback that takes a look at
        the training batches must not move the cursor.
        """
        fetcher = None
        for owner in _lightnings_callers():
            if isinstance(owner, _EvaluationLoop):
                return None
            if isinstance(owner, _DataFetcher):
                fetcher = fetcher or owner
            elif isinstance(owner, _FitLoop):
                return cls(owner) if directly or (fetcher and fetcher is owner._data_fetcher) else None
        return None

    @property
    def _loop(self) -> Any:
        return self._reference()

    @property
    def running(self) -> bool:
        return self._loop is not None and bool(self._loop.trainer.state.status == "running")

    @property
    def epoch(self) -> int:
        return int(self._loop.epoch_progress.current.processed)

    @property
    def overfitting(self) -> bool:
        return bool(self._loop.trainer.overfit_batches)

    @property
    def has_one_loader(self) -> bool:
        return len(self._loop._combined_loader.flattened) == 1

    @property
    def can_conform(self) -> bool:
        """Several loaders have a place in the epoch in common only if it has a known length."""
        return self.has_one_loader or all(sized_len(each) is not None for each in self._loop._combined_loader.flattened)

    def lockstep(self, loader: object) -> Lockstep | None:
        """How the loop goes through several loaders at once, if this is one of them and not within one."""
        if self.has_one_loader or not self.can_conform or loader not in self._loop._combined_loader.flattened:
            return None
        return Lockstep(int(self._loop.max_batches), self._loop._combined_loader._mode == "max_size_cycle")

    def belongs_to(self, trainer: Any) -> bool:
        return self._loop is trainer.fit_loop

    def is_same(self, other: "FitLoop | None") -> bool:
        return other is not None and other._loop is self._loop

    def start_counting(self) -> None:
        self._processed_before = self._loop.epoch_loop.batch_progress.total.processed

    @property
    def processed(self) -> int | None:
        """Batches trained on since `start_counting`: fewer than were fetched, after an exception or a look ahead."""
        if self._loop is None or isinstance(self._loop._data_fetcher, _DataLoaderIterDataFetcher):
            return None  # a step that fetches for itself may take several
        return int(self._loop.epoch_loop.batch_progress.total.processed - self._processed_before)

    @property
    def epoch_is_spent(self) -> bool:
        """Whether Lightning wants no more batches of this epoch, though there may be more, as under a limit."""
        if self._loop is None:
            return False
        batches = self._loop.epoch_loop.batch_progress
        return bool(batches.is_last_batch and batches.current.processed == batches.current.ready)

    def hand_over_states(self) -> None:
        """Give the loaders their states from the checkpoint, which Lightning often neglects to do."""
        states, self._loop._combined_loader_states_to_load = self._loop._combined_loader_states_to_load, []
        self._loop._combined_loader._load_state_dicts(states)

    @property
    def in_mid_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.current
        return bool(epochs.started > epochs.processed)

    def reopen_epoch(self) -> None:
        """Undo the closing of an epoch that `max_steps`, `max_time` or a callback cut short."""
        if not self.in_mid_epoch:
            self._set_epochs(max(self.epoch - 1, 0), begun=True)
            self._loop.restarting = True
            self._loop.update_restart_stage()

    def start_afresh(self) -> None:
        """Begin an epoch as if there had been no restart."""
        self._settle_batches()
        self._set_epochs(self.epoch, begun=False)
        self._loop.reset_restart_stage()
        self._loop.epoch_loop.restarting = False

    def go_on_from(self, taken: int | None) -> bool:
        """Go on with the epoch after so many batches; None trusts Lightning. False if a limit allows no more."""
        batches = self._loop.epoch_loop.batch_progress
        taken = batches.current.processed if taken is None else taken
        if taken >= self._loop.max_batches:
            return False
        self._settle_batches(taken)
        batches.is_last_batch = False
        return True

    def only_close_epoch(self) -> None:
        """Let the epoch run its validation and its closing hooks, but fetch nothing."""
        self._settle_batches(None if math.isinf(self._loop.max_batches) else self._loop.max_batches)
        self._loop.epoch_loop.batch_progress.is_last_batch = True
        self._loop._data_fetcher.done = True
        getattr(self._loop._data_fetcher, "batches", []).clear()

    def set_length(self, length: int) -> None:
        """Follow a loader whose length changes between epochs, which Lightning measures only once."""
        loop, trainer = self._loop, self._loop.trainer
        batches = _parse_num_batches(RunningStage.TRAINING, length, trainer.limit_train_batches)
        if batches != loop.max_batches:
            loop._combined_loader.limits, loop.max_batches = [batches], batches
            iter(loop._data_fetcher)
            if isinstance(trainer.val_check_interval, float):
                trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))

    def _set_epochs(self, finished: int, begun: bool) -> None:
        for tracker in (self._loop.epoch_progress.current, self._loop.epoch_progress.total):
            tracker.ready = tracker.started = finished + begun
            tracker.processed = tracker.completed = finished

    def _settle_batches(self, taken: int | None = None) -> None:
        """Leave no batch half counted."""
        inner = self._loop.epoch_loop
        batches = inner.batch_progress
        if batches.total.processed > batches.total.completed and not inner._should_accumulate():
            inner._batches_that_stepped += 1  # the step that loggers show, which the checkpoint came too early for
        taken = batches.current.processed if taken is None else taken
        for tracker, count in ((batches.total, batches.total.processed), (batches.current, taken)):
            for name in _COUNTERS:
                setattr(tracker, name, count)
        inner.update_restart_stage()
