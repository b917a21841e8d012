"""The one file that touches Lightning's internals, which is why pyproject.toml bounds its version.

Lightning keeps its own count of epochs and batches. After a resume that count can disagree with the data: a checkpoint
from an epoch's last batch, from an exception or from a run stopped in mid-epoch, or another global batch size. The
cursor is right in all these cases, and `FitLoop` brings the count into line with it.
"""

import inspect
import math
import traceback
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.tuner.lr_finder import _LRCallback

_COUNTERS = ("ready", "started", "processed", "completed")
_HOOK_CALLERS = (
    "_call_callback_hooks",
    "_call_lightning_module_hook",
    "_call_lightning_datamodule_hook",
    "_call_strategy_hook",
)


class Caller(NamedTuple):
    """A Trainer that is waiting for this call.

    It is `driving` when a loop of its run made the call, as the same loop then does on every rank. A hook of the
    user's, or the teardown after an exception, may run on one rank alone.
    """

    trainer: Trainer
    driving: bool
    is_fit: bool


def calling_trainer() -> Caller | None:
    """For a loader that a Trainer got in place of its module. Lightning tells it nothing, so the stack must."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("lightning.pytorch."):
            if frame.f_code.co_name in _HOOK_CALLERS:
                return Caller(frame.f_locals["trainer"], driving=False, is_fit=False)
            if isinstance(loop := frame.f_locals.get("self"), _Loop):
                fit, running = loop.trainer.fit_loop, loop.trainer.state.status == "running"
                return Caller(loop.trainer, driving=running, is_fit=loop is fit or loop is fit.epoch_loop)
    return None


def loaders_of(trainer: Trainer) -> list[Any]:
    """All that the Trainer iterates itself."""
    fit = trainer.fit_loop
    loops: list[Any] = [fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
    return [each for loop in loops if loop._combined_loader is not None for each in loop._combined_loader.flattened]


def checkpoint_in_hand(trainer: Trainer) -> dict[str, Any]:
    """The checkpoint whose loops the Trainer has yet to restore, or else an empty one."""
    return trainer._checkpoint_connector._loaded_checkpoint


def leading_callbacks(trainer: Any) -> int:
    """The learning-rate search reads its results from the first callback."""
    return int(bool(trainer.callbacks) and isinstance(trainer.callbacks[0], _LRCallback))


def loader_states(checkpoint: Mapping[str, Any]) -> list[Any]:
    return list(checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", []))


def reopen_epoch_in(checkpoint: Mapping[str, Any]) -> None:
    """Undo the closing of an epoch that `max_steps`, `max_time` or a callback cut short."""
    if progress := checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_progress"):
        _reopen(progress)


def _reopen(progress: MutableMapping[str, Any]) -> bool:
    finished = progress["current"]["processed"]
    if progress["current"]["started"] > finished:
        return False
    for tracker in ("current", "total"):
        progress[tracker] = _epoch_counters(max(finished - 1, 0), begun=True)
    return True


def _epoch_counters(finished: int, begun: bool) -> dict[str, int]:
    return {"ready": finished + begun, "started": finished + begun, "processed": finished, "completed": finished}


class Lockstep(NamedTuple):
    """An epoch of so many steps, in which a loader that runs out either `cycles` or gives None."""

    steps: int
    cycles: bool


class FitLoop:
    """The loop that is driving a loader."""

    def __init__(self, trainer: Trainer) -> None:
        self._reference = weakref.ref(trainer.fit_loop)

    @property
    def _loop(self) -> Any:
        return self._reference()

    @property
    def epoch(self) -> int:
        return int(self._loop.epoch_progress.current.processed)

    @property
    def loaders(self) -> list[Any]:
        return [] if self._loop._combined_loader is None else list(self._loop._combined_loader.flattened)

    def iterates(self, loader: object) -> bool:
        """Whether this is one of its loaders, and not within one."""
        return any(each is loader for each in self.loaders)

    @property
    def length(self) -> int | None:
        """Of its loaders together, before any limit."""
        lengths = [sized_len(each) for each in self.loaders]
        return None if None in lengths else max(filter(None, lengths), default=0)

    def lockstep(self, loader: object) -> Lockstep | None:
        """How the loop goes through several loaders of known lengths at once, if this is one and not within one."""
        if len(self.loaders) < 2 or not self.iterates(loader) or self.length is None:
            return None
        return Lockstep(int(self._loop.max_batches), self._loop._combined_loader._mode == "max_size_cycle")

    def is_same(self, other: "FitLoop | None") -> bool:
        return other is not None and other._loop is self._loop

    @property
    def finished_steps(self) -> int:
        """Counts up by one for each batch that was trained on."""
        fetcher = self._loop._data_fetcher
        if isinstance(fetcher, _DataLoaderIterDataFetcher):  # a step that fetches for itself may take several
            return int(fetcher.fetched)
        return int(self._loop.epoch_loop.batch_progress.total.processed)

    @property
    def epoch_is_spent(self) -> bool:
        """Whether Lightning wants no more batches of this epoch, though there may be more, as under a limit."""
        batches = self._loop.epoch_loop.batch_progress
        return bool(batches.is_last_batch and batches.current.processed == batches.current.ready)

    def hand_over_states(self) -> None:
        """Give the loaders their states from the checkpoint, which Lightning often neglects to do."""
        if self.loaders and (states := self._loop._combined_loader_states_to_load):
            self._loop._combined_loader_states_to_load = []
            self._loop._combined_loader._load_state_dicts(states)

    def drop_loaders(self) -> None:
        """Have them made again. `estimated_stepping_batches` may have made them before a checkpoint was loaded."""
        self._loop._combined_loader = None

    def fetch_anew(self) -> None:
        iter(self._loop._data_fetcher)

    @property
    def in_mid_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.current
        return bool(epochs.started > epochs.processed)

    def reopen_epoch(self) -> None:
        """As `reopen_epoch_in`, once the loop has been restored."""
        if _reopen(progress := self._loop.epoch_progress.state_dict()):
            self._loop.epoch_progress.load_state_dict(progress)
            self.resume_epoch()

    def resume_epoch(self) -> None:
        """Enter the epoch that is open without starting it again, also after an exception in the same Trainer."""
        self._loop.restarting = True
        self._loop.update_restart_stage()

    def start_afresh(self) -> None:
        """Begin an epoch as if there had been no restart."""
        self._settle_batches()
        counters = _epoch_counters(self.epoch, begun=False)
        self._loop.epoch_progress.load_state_dict({"current": counters, "total": counters})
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
            self.fetch_anew()
            if isinstance(trainer.val_check_interval, float):
                trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))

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
