"""How a module takes its options: checked by name, from Hydra too, and open to change after setup."""

import copy
import inspect
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.parsing import collect_init_args, save_hyperparameters
from omegaconf import OmegaConf

from datamodules.errors import OptionError, suggest
from datamodules.modules.hparams import NOT_PLAIN, as_plain
from datamodules.options import OPTIONS, Options

_FROM_THE_DATA = ("train_dataset", "val_dataset", "test_dataset", "predict_dataset", "num_classes")


@dataclass(eq=False, repr=False)
class Configured(Options, LightningDataModule):
    _given = frozenset[str]()  # the options that the user has named
    _set_by_fabric = frozenset[str]()
    _unsaved = frozenset[str]()  # the arguments that are not plain enough for `hparams`
    _is_configured = False

    def __init_subclass__(cls) -> None:
        """A class's docstring lists its own arguments; `help` and LightningCLI should show all the options too."""
        before, found, after = inspect.cleandoc(cls.__doc__ or "").partition("\n\nExample")
        if found and "\nArgs:\n" in before:
            lines = (
                f"{name}: {each.metadata['meaning']}" for name, each in OPTIONS.items() if f" {name}: " not in before
            )
            indents: Any = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
            cls.__doc__ = "\n".join([before, *(textwrap.fill(line, 116, **indents) for line in lines)]) + found + after

    def __new__(cls, *args: Any, **options: Any) -> Self:
        parameters = inspect.signature(cls.__init__).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            cls._check_names(options, list(parameters)[1:])
        module = super().__new__(cls)
        vars(module)["_given"] = frozenset(options)
        return module

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        for each in fields(self):
            if OmegaConf.is_config(value := vars(self).get(each.name)):
                setattr(self, each.name, OmegaConf.to_container(value, resolve=True))
        self.check_options()
        self._is_configured = True
        self._saved: dict[str, Any] = {}  # what we last put in `hparams`
        for name in self._saved_arguments():
            self._save_argument(name)

    def with_options(self, **options: Any) -> Self:
        """A copy with other values for some options, which reads the data anew.

        Args:
            **options: Any of the module's arguments.

        Examples:
            >>> small = data.with_options(image_size=64, batch_size=256)
        """
        self._check_names(options, self.__dataclass_fields__)
        twin = copy.copy(self)
        for name, value in options.items():
            setattr(twin, name, value)
        twin.check_options()
        return twin

    def is_given(self, name: str) -> bool:
        """Whether the user has set this option, if only to its default. None is no value."""
        return vars(self)[name] is not None and (name in self._given or not self.is_default(name))

    def save_hyperparameters(self, *args: Any, ignore: Any = None, frame: Any = None, logger: bool = True) -> None:
        """For a subclass's own `__init__`. Lightning would save a dataclass's fields, transforms and all, instead."""
        frame = frame or inspect.stack(0)[1].frame
        levels = collect_init_args(frame, [], classes=(Configured,))
        given = {name: value for level in levels for name, value in level.items()}
        self._log_hyperparams = logger
        if given:
            save_hyperparameters(self, *args, ignore=ignore, frame=frame, given_hparams=given)
        else:
            self._log_hyperparams = False  # the plain options are in `hparams` already, and are logged

    def hparams_to_log(self) -> Mapping[str, Any]:
        """Called when training starts. What a subclass has saved itself is Lightning's to log."""
        return {name: self.hparams[name] for name in self._saved_arguments() if self.hparams.get(name) is not None}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._set_by_fabric:
            self._set_by_fabric -= {name}
            return
        if name in _FROM_THE_DATA:
            raise OptionError(f"{name} comes from the data. Set subset= or classes=, or use DatasetDataModule.")
        super().__setattr__(name, value)
        if name in self.__dataclass_fields__ and self._is_configured:
            self._given |= {name}
            if name in self._saved_arguments():
                self._save_argument(name)
            self._option_changed(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Fabric copies a dataclass before it loads into it, keeps every field, and sets each. It must get this one."""
        names = [each.name for each in fields(self) if each.init]
        if all(id(vars(self)[name]) in memo for name in names if name != "classes"):
            self._set_by_fabric = frozenset(names)
            return self
        twin = memo[id(self)] = Configured.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def _option_changed(self, name: str) -> None:
        """Drop what was made with the old value."""

    def _saved_arguments(self) -> Collection[str]:
        """None for a subclass with an `__init__` of its own, which `load_from_checkpoint` could not give them to."""
        return _dataclass_arguments(type(self))

    def _take_edited_hparams(self) -> None:
        """Lightning's users set `hparams.batch_size` as readily as `batch_size`."""
        for name, saved in self._saved.items():
            if name in self.hparams and self.hparams[name] != saved:
                setattr(self, name, self.hparams[name])

    def _save_argument(self, name: str) -> None:
        value = as_plain(name, vars(self)[name])
        if value is NOT_PLAIN:
            self.hparams.pop(name, None)
            self._unsaved |= {name}
        else:
            self.hparams[name], self._saved = value, {**self._saved, name: copy.deepcopy(value)}
            self._unsaved -= {name}

    @classmethod
    def _check_names(cls, given: Collection[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                raise OptionError(f"{cls.__name__} has no option {name!r}. {suggest(name, known)}")


def _dataclass_arguments(kind: type[Configured]) -> list[str]:
    names = list(inspect.signature(kind.__init__).parameters)[1:]
    return names if set(names) == {each.name for each in fields(kind) if each.init} else []
