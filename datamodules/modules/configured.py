"""How a module takes its options: checked by name, from Hydra too, and open to change after setup."""

import copy
import inspect
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Self

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.parsing import collect_init_args, save_hyperparameters
from omegaconf import OmegaConf

from datamodules.errors import OptionError, suggest, summarize
from datamodules.options import Options

_FROM_THE_DATA = ("train_dataset", "val_dataset", "test_dataset", "predict_dataset", "num_classes")


@dataclass(eq=False, repr=False)
class Configured(Options, LightningDataModule):
    def __new__(cls, *args: Any, **options: Any) -> Self:
        parameters = inspect.signature(cls.__init__).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            cls._check_names(options, list(parameters)[1:])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        for field in fields(self):
            if OmegaConf.is_config(value := getattr(self, field.name)):
                setattr(self, field.name, OmegaConf.to_container(value, resolve=True))
        self.check_options()
        self._given_classes = self.classes = None if self.classes is None else [str(name) for name in self.classes]
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise OptionError(f"classes names a class twice: {summarize(self.classes, 20)}.")
        self._configured = True

    def with_options(self, **options: Any) -> Self:
        """A copy with other values for some options, which reads the data anew."""
        self._check_names(options, self.__dataclass_fields__)
        twin = copy.copy(self)
        for name, value in options.items():
            setattr(twin, name, value)
        twin.check_options()
        return twin

    def save_hyperparameters(self, *args: Any, ignore: Any = None, frame: Any = None, logger: bool = True) -> None:
        """For a subclass's own `__init__`. Lightning would save a dataclass's fields, transforms and all, instead."""
        frame = frame or inspect.stack(0)[1].frame
        levels = collect_init_args(frame, [], classes=(Configured,))
        given = {name: value for level in levels for name, value in level.items()}
        self._log_hyperparams = logger
        save_hyperparameters(self, *args, ignore=ignore, frame=frame, given_hparams=given or None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainer" and type(value).__module__.startswith("pytorch_lightning"):
            raise OptionError(
                "This Trainer is from the pytorch_lightning package, which cannot be mixed with lightning's modules. "
                "Replace `import pytorch_lightning as pl` with `import lightning.pytorch as pl`."
            )
        if name in _FROM_THE_DATA:
            raise OptionError(f"{name} comes from the data. Set subset= or classes=, or use DatasetDataModule.")
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and "_configured" in vars(self):
            if name == "classes":
                self._given_classes = value
            self._option_changed(name)

    def _option_changed(self, name: str) -> None:
        """Drop what was made with the old value."""

    @classmethod
    def _check_names(cls, given: Collection[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                raise OptionError(f"{cls.__name__} has no option {name!r}. {suggest(name, known)}")
