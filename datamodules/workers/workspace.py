"""What the making of a batch may use: memory for its tensors, and threads to spread its samples over."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

Work = Callable[[], None]
Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]

_WORTH_RECYCLING = 128 << 10  # below this, malloc reuses memory by itself
_ALIGNMENT = 64


def fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype)


def one_by_one(jobs: Sequence[Work]) -> None:
    for job in jobs:
        job()


@dataclass(frozen=True)
class Workspace:
    allocate: Allocate = fresh
    spread: Callable[[Sequence[Work]], None] = one_by_one
    channels_last: bool = False

    def images(self, count: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Room for a batch of tensors of one shape."""
        if self.channels_last and len(shape) == 3:
            return self.allocate((count, *shape[1:], shape[0]), dtype).permute(0, 3, 1, 2)
        return self.allocate((count, *shape), dtype)


class Recycler:
    """Reuses the memory of dead tensors, because first touching new memory takes longer than the kernel's work.

    Memory comes back only when the last tensor or array that views it is gone, so no batch is ever overwritten.
    """

    def __init__(self, keep: int) -> None:
        self._free: deque[npt.NDArray[np.uint8]] = deque(maxlen=keep)  # deques need no lock

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_RECYCLING:
            return fresh(shape, dtype)
        block = self._take(size + _ALIGNMENT)
        start = -block.ctypes.data % _ALIGNMENT
        lease = block[start : start + size]  # the tensor's storage is the only owner of this view
        weakref.finalize(lease, self._free.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(tuple(shape))

    def _take(self, size: int) -> npt.NDArray[np.uint8]:
        for _ in range(len(self._free)):
            try:
                block = self._free.pop()  # the latest is the likeliest to be in the CPU's cache
            except IndexError:
                break
            if size <= len(block) <= 2 * size:
                return block
            self._free.appendleft(block)
        return np.empty(size, np.uint8)


class Pinned:
    """Pinned memory from torch, which recycles it too, and only after any copy out of it has finished."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        # A new thread starts on device 0, where every rank would then open a context.
        with torch.cuda.device(self._device):
            return torch.empty(tuple(shape), dtype=dtype, pin_memory=True)

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self._device):
            return tensor.pin_memory() if tensor.is_cpu and not tensor.is_sparse else tensor
