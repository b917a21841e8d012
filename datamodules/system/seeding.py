"""The global random generators of torch, NumPy and Python, which users' transforms and samplers draw from."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from datamodules.errors import OptionError
from datamodules.system.hashing import digest


def reseed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed >> 32)
    random.seed(seed)


@contextmanager
def random_states_kept() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


class MustNotDraw:
    """A function of the user's that evaluation shares with training. It raises if the function turns out random.

    Every call watches the global generators. The first `trials` are made twice, which also shows a private generator.
    """

    def __init__(self, function: Callable[[Any], Any], name: str, remedy: str, trials: int = 8) -> None:
        self.function, self.__name__, self._remedy, self._trials = function, name, remedy, trials
        self._seeds_itself = False

    def __call__(self, value: Any) -> Any:
        if self._trials:
            self._trials -= 1
            return self._twice(value)
        if self._seeds_itself:
            return self.function(value)
        before = _states()
        result = self.function(value)
        if _states() != before:
            raise self._error()
        return result

    def _twice(self, value: Any) -> Any:
        outcomes = []
        for seed, given in enumerate((copy.deepcopy(value), value), start=1):  # it may work in place
            reseed(seed << 32)
            before = _states()
            result = self.function(given)
            outcomes.append(
                (checksum(result), [now for now, then in zip(_states(), before, strict=True) if now != then])
            )
        if outcomes[0] != outcomes[1]:
            raise self._error()
        self._seeds_itself |= bool(outcomes[0][1])  # it left the generators in one state, wherever they began
        return result

    def _error(self) -> OptionError:
        return OptionError(f"Evaluation would be augmented: {self.__name__} draws random numbers. {self._remedy}")


def _states() -> tuple[object, ...]:
    numpy: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), (numpy[1].tobytes(), *numpy[2:]), random.getstate()


def checksum(value: Any) -> int:
    """Of the pixels, numbers and text in a sample or batch. Other objects count for nothing."""
    if isinstance(value, Mapping | tuple | list):
        return digest(*map(checksum, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray | Image.Image):
        array = np.asarray(value)
        return checksum(array.tolist()) if array.dtype == object else xxhash.xxh3_64_intdigest(array.tobytes())
    return digest(value) if isinstance(value, str | bytes | int | float | np.generic) else 0
