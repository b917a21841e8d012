"""Our state in a checkpoint file, for when Lightning does not hand it over."""

import logging
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import fsspec

from datamodules.system.files import PathLike
from datamodules.system.storage import without_secrets
from datamodules.training.cursor import is_our_state

log = logging.getLogger(__name__)


def state_in_checkpoint(path: PathLike) -> Mapping[str, Any]:
    """The state of whichever of our modules saved it, or else an empty one. No weights are read, and no code is run."""
    try:
        with fsspec.open(os.fspath(path), expand=False) as file, zipfile.ZipFile(file) as archive:
            pickled = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            checkpoint = _PlainValues(archive.open(pickled)).load()
    except (OSError, zipfile.BadZipFile, StopIteration, pickle.UnpicklingError):  # a sharded one is a folder
        log.warning("Cannot look up the classes that %s was trained on.", without_secrets(os.fspath(path)))
        return {}
    return next((each for each in checkpoint.values() if isinstance(each, Mapping) and is_our_state(each)), {})


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # how a nested class is named
            return lambda *_: _Ignored
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Ignored

    def persistent_load(self, storage: object) -> None:
        """Stands for a tensor's data."""


class _Ignored:
    """Takes the place of every object, however its pickle builds it."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__
