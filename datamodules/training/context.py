"""The context of a module's loaders, when there may be a Trainer."""

import math
from collections.abc import Mapping, Sized
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from datamodules.loading.config import LoaderConfig
from datamodules.loading.context import Ranks, RunContext, in_process_group
from datamodules.training.callback import DataCallback, Module, Resumable
from datamodules.training.checkpoint import states_at
from datamodules.training.cursor import Cursor, Mark
from datamodules.training.fit_loop import calling_trainer, loaders_of


def data_ranks(trainer: Trainer) -> Ranks:
    given = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    return Ranks(given.get("rank", 0), given.get("num_replicas", 1), in_process_group() and trainer.world_size > 1)


def _epochs_left(trainer: Trainer) -> float:
    """With the one that is under way."""
    epochs = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) - trainer.current_epoch
    if trainer.max_steps == -1 or not 0 < trainer.num_training_batches < math.inf:
        return epochs
    batches_left = (trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches
    return min(epochs, batches_left / trainer.num_training_batches)


class TrainerContext(RunContext):
    def __init__(self) -> None:
        super().__init__()
        self.cursor = Cursor()
        self._trainer: Trainer | None = None
        self._callback: DataCallback | None = None
        self._outer: list[tuple[Trainer, DataCallback | None, Cursor]] = []  # runs whose hooks have started another

    @property
    def trainer(self) -> Trainer | None:
        """While it is running with this module, or with one of its loaders."""
        is_running = self._trainer is not None and self._trainer.state.status == "running"
        return self._trainer if is_running and self._callback and self._callback.is_current else None

    @property
    def has_trainer(self) -> bool:
        return self.trainer is not None

    @property
    def has_module(self) -> bool:
        """Whether the Trainer was given the module, and not just a loader."""
        return self._callback is not None and self._callback.module is not None

    def attach(self, trainer: Trainer, module: Module | None) -> None:
        if self.trainer and self.trainer is not trainer:
            self._outer.append((self.trainer, self._callback, self.cursor))
            self.cursor = Cursor()
        self.cursor.unfollow()
        self._trainer, self._callback = trainer, DataCallback(self, self.cursor, module)
        self._callback.join(trainer)

    @property
    def is_nested(self) -> bool:
        return bool(self._outer)

    def close_loaders(self) -> None:
        if not self._outer:  # or the outer run's would be closed in the middle of their pass
            super().close_loaders()

    def end_run(self) -> None:
        self.close_loaders()
        if self._outer:
            self._trainer, self._callback, self.cursor = self._outer.pop()

    def forget_agreement(self) -> None:
        if not self._outer:
            super().forget_agreement()

    def notice(self, loader: object) -> None:
        if self.trainer and self.has_module:
            return
        if (caller := calling_trainer()) is None or not caller.driving:
            return
        if caller.trainer is not self.trainer:
            self.attach(caller.trainer, None)
            self.close_loaders()  # so that they look at each file anew
            self.forget_agreement()
        elif self._callback and self._callback not in getattr(caller.trainer, "callbacks", ()):
            # A Tuner has swapped the callbacks. Its steps do not count, and it restores any state that there was.
            self._callback.join(caller.trainer)
            self.cursor.restart(Mark(caller.trainer.current_epoch))
        if caller.is_fit and isinstance(loader, Resumable) and self._callback:
            self._callback.follow_without_module(caller.trainer)

    def all_ranks_call(self, loader: object, measuring: bool) -> bool:
        if self.trainer and self.has_module:
            return any(each is loader for each in loaders_of(self.trainer))
        if caller := calling_trainer():
            return caller.driving
        return not measuring and not self.trainer

    def passes_left(self, loader: Sized, config: LoaderConfig, is_habitual: bool) -> float:
        if (trainer := self.trainer) is None:
            return super().passes_left(loader, config, is_habitual)
        if trainer.state.fn != "fit":
            return 0
        epochs, batches = _epochs_left(trainer), trainer.num_training_batches
        if not config.training:
            checks = batches / trainer.val_check_batch if trainer.val_check_batch and batches < math.inf else 1
            return epochs * checks / (trainer.check_val_every_n_epoch or 1) - 1
        # Under limit_train_batches, each epoch has only a share of the samples.
        steps = sized_len(loader) if config.shuffle and not getattr(trainer, "overfit_batches", 0) else None
        return epochs * (min(1, batches / steps) if steps else 1) - 1

    def evaluated_states(self) -> list[Mapping[str, Any]]:
        """Ours, in the checkpoint that the Trainer is validating, testing or predicting with."""
        trainer, callback = self.trainer, self._callback
        if not (trainer and callback and trainer.ckpt_path) or trainer.state.fn == "fit":
            return []
        if callback.states is None:
            callback.states = states_at(trainer.ckpt_path)
        return callback.states

    @property
    def device(self) -> torch.device:
        return torch.device(self.trainer.strategy.root_device) if self.trainer else super().device

    def _own_ranks(self) -> Ranks:
        return data_ranks(self.trainer) if self.trainer else super()._own_ranks()

    def _processes_here(self, config: LoaderConfig) -> int:
        return self.trainer.num_devices if self.trainer else super()._processes_here(config)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_trainer": None, "_callback": None, "_outer": []}
