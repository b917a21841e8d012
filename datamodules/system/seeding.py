"""The global random generators of torch, NumPy and Python, which users' transforms and samplers draw from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch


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


def draws_at_random(work: Callable[[], object]) -> bool:
    with random_states_kept():
        reseed(0)
        untouched = _draw()
        reseed(0)
        with suppress(Exception):  # loading will report it
            work()
        return _draw() != untouched


def _draw() -> tuple[float, ...]:
    return torch.rand(1).item(), np.random.random(), random.random()
