"""The Callback that a module adds to its Trainer. It sees the checkpoint, and each epoch and step."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from datamodules.loading.context import RunContext
from datamodules.training.checkpoint import WRAPPED_STATES, states_at, states_in
from datamodules.training.cursor import Cursor, is_our_state
from datamodules.training.fit_loop import FitLoop, checkpoint_in_hand, leading_callbacks, loader_states, reopen_epoch_in


class Module(Protocol):
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...

    def agree_with_ranks(self, anew: bool) -> None: ...

    def hparams_to_log(self) -> Mapping[str, Any]: ...


class Resumable(ABC):
    """A training loader, as the Callback sees it."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def is_from(self, state: Mapping[str, Any]) -> bool: ...

    @abstractmethod
    def before_training(self, loop: FitLoop) -> None: ...

    @abstractmethod
    def before_epoch(self, loop: FitLoop) -> None: ...


class DataCallback(Callback):
    """It stands first, so that a checkpoint from any other callback's hook has the cursor of that moment.

    A loader that is given to the Trainer without its `module` adds one too, which leaves when the run ends.
    """

    def __init__(self, context: RunContext, cursor: Cursor, module: Module | None) -> None:
        self._context, self._cursor, self.module = weakref.ref(context), cursor, module
        self.states: list[Mapping[str, Any]] | None = None  # in this run's checkpoint, once it has been seen
        self.is_current, self._is_training = True, False

    def join(self, trainer: Any) -> None:
        """Another module's leaves. The list is a new one, because Lightning may be going through the old."""
        for other in list(trainer.callbacks):
            if isinstance(other, DataCallback) and self.module is not None:
                other.leave(trainer)
        place = leading_callbacks(trainer)
        trainer.callbacks = [*trainer.callbacks[:place], self, *trainer.callbacks[place:]]

    def leave(self, trainer: Any) -> None:
        self.is_current = False
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]

    def follow_without_module(self, trainer: Trainer) -> None:
        """Catch up with the hooks that came before the Trainer first touched the loader."""
        loop = FitLoop(trainer)
        if self._cursor.loop is None:
            self._cursor.follow(loop)
            self._reopen_if_cut_short(checkpoint_in_hand(trainer))
        loop.hand_over_states()

    def setup(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        self.states, self._is_training = None, False
        module = self.module
        if module is None or module is not cast(Any, trainer).datamodule:
            self.leave(trainer)
            return
        module.agree_with_ranks(anew=True)
        if stage == "fit":
            self._cursor.follow(FitLoop(trainer))

    def on_load_checkpoint(self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.states = states_in(checkpoint)
        if trainer.state.fn != "fit" or self._is_training:  # a LearningRateFinder restores within a fit
            return
        # Lightning hands a module only the state that one of its very class saved.
        if self.module is not None and len(self.states) == 1 and type(self.module).__qualname__ not in checkpoint:
            self.module.load_state_dict(self.states[0])
        self._reopen_if_cut_short(checkpoint)
        FitLoop(trainer).drop_loaders()

    def on_save_checkpoint(self, trainer: Trainer, model: LightningModule, checkpoint: dict[str, Any]) -> None:
        loop = FitLoop(trainer)
        if (end := self._cursor.end_of(loop)) is not None and self.module is not None:
            for state in (*states_in(checkpoint), *filter(is_our_state, loader_states(checkpoint))):
                cast(dict[str, Any], state).update(end._asdict())
        elif self._cursor.loop and (loader := self._loader(loop)) is not None and self._is_hidden(loader, loop):
            checkpoint.setdefault(WRAPPED_STATES, []).append(loader.state_dict())

    def on_train_start(self, trainer: Trainer, model: LightningModule) -> None:
        self._is_training = True
        if context := self._context():
            context.has_trained = True
        self._log_hparams(trainer, model)
        if (loop := self._cursor.loop) and (loader := self._loader(loop)) is not None:
            loop.hand_over_states()
            if trainer.ckpt_path and not self._cursor.just_loaded and self._is_hidden(loader, loop):
                states = states_at(trainer.ckpt_path) if self.states is None else self.states
                for state in (states if len(states) == 1 else list(filter(loader.is_from, states)))[:1]:
                    loader.load_state_dict(state)
            loader.before_training(loop)

    def on_train_epoch_start(self, trainer: Trainer, model: LightningModule) -> None:
        if self.module is not None:
            self.module.agree_with_ranks(anew=False)  # its seed or its data may have been changed
        if loop := self._cursor.loop:
            self._cursor.begin_epoch()
            if (loader := self._loader(loop)) is not None:
                loader.before_epoch(loop)

    def on_train_batch_start(self, trainer: Trainer, model: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._cursor.loop:
            self._cursor.begin_step()

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        if self._cursor.loop:
            self._cursor.end_epoch()

    def on_exception(self, trainer: Trainer, model: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, model, "")

    def teardown(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        self._cursor.unfollow()
        if context := self._context():
            context.end_run()
        if self.module is None:
            self.leave(trainer)

    def _loader(self, loop: FitLoop) -> Resumable | None:
        """One of ours that feeds the fit, or else one that may do so from within a wrapper."""
        context = self._context()
        ours = [each for each in (context.loaders if context else ()) if isinstance(each, Resumable)]
        return next(filter(loop.iterates, ours), ours[0] if ours else None)

    def _is_hidden(self, loader: Resumable, loop: FitLoop) -> bool:
        """Whether neither a module nor Lightning keeps its state."""
        return self.module is None and not loop.iterates(loader)

    def _reopen_if_cut_short(self, checkpoint: Mapping[str, Any]) -> None:
        if any(state["position"] and not state["done"] for state in states_in(checkpoint)):
            reopen_epoch_in(checkpoint)

    def _log_hparams(self, trainer: Trainer, model: LightningModule) -> None:
        """Lightning would raise where the model has a hyperparameter of the same name."""
        options = self.module.hparams_to_log() if self.module and trainer.enable_autolog_hparams else {}
        if options:
            for logger in trainer.loggers:
                logger.log_hyperparams(
                    {f"data/{name}" if name in model.hparams else name: each for name, each in options.items()}
                )
                logger.save()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a Trainer gets a new one when it is given its module."""
        return {**self.__dict__, "_context": type(None), "module": None, "is_current": False}
