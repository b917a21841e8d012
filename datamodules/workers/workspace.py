"""What the making of a batch may use: memory for its tensors, and threads to spread its samples over."""

import math
import weakref
from abc import ABC
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from lightning_utilities import apply_to_collection
from torchvision import tv_tensors

T = TypeVar("T")
Work = Callable[[], None]
Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]

_WORTH_RECYCLING = 128 << 10  # below this, malloc reuses memory by itself
ALIGNMENT = 64
NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("uint8", "int32", "int64", "float16", "float32", "float64", "bool")
}


def size_of(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize


def fresh(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype)


def tensor_in(block: npt.NDArray[np.uint8], shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """It keeps this very `block` alive. NumPy shapes it if it can, since each of torch's views lets go of the GIL."""
    if dtype in NUMPY_TYPES:
        return torch.from_numpy(np.frombuffer(block.data, NUMPY_TYPES[dtype]).reshape(shape))
    return torch.from_numpy(block).view(dtype).view(tuple(shape))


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


class Gone(weakref.ref[Any], Generic[T]):
    """A note that an object is gone. It is known by its identity, as arrays have no hash."""

    value: T
    __hash__ = object.__hash__


_watched: dict[Gone[Any], Gone[Any]] = {}


def append_when_gone(target: object, queue: deque[Gone[T]], value: T) -> None:
    """No Python code runs then, where that of `weakref.finalize` would now and then swallow a Ctrl-C."""
    note: Gone[T] = Gone(target, queue.append)
    note.value = value
    _watched[Gone(target, _watched.pop)] = note


class Recycler:
    """Reuses the memory of dead tensors, because first touching new memory takes longer than the kernel's work.

    Memory comes back only when the last tensor or array that views it is gone, so no batch is ever overwritten.
    """

    def __init__(self, keep: int) -> None:
        self._free: deque[Gone[npt.NDArray[np.uint8]]] = deque(maxlen=keep)  # deques need no lock

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = size_of(shape, dtype)
        if size < _WORTH_RECYCLING:
            return fresh(shape, dtype)
        block = self._take(size)
        lease = block[:size]  # the tensor's storage is the only owner of this view
        append_when_gone(lease, self._free, block)
        return tensor_in(lease, shape, dtype)

    def _take(self, size: int) -> npt.NDArray[np.uint8]:
        for _ in range(len(self._free)):
            try:
                gone = self._free.pop()  # the latest is the likeliest to be in the CPU's cache
            except IndexError:
                break
            if size <= len(gone.value) <= 2 * size:
                return gone.value
            self._free.appendleft(gone)
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return memory[-memory.ctypes.data % ALIGNMENT :]


class Pinned:
    """Pinned memory from torch, which recycles it too, and only after any copy out of it has finished."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        # A new thread starts on device 0, where every rank would then open a context.
        with torch.cuda.device(self._device):
            return torch.empty(tuple(shape), dtype=dtype, pin_memory=True)

    def pin(self, batch: Any) -> Any:
        """As a DataLoader does: tensors at any depth, and types of the user's that have a `pin_memory` method."""
        with torch.cuda.device(self._device):
            return apply_to_collection(batch, _Pinnable, _pin, allow_frozen=True)


class _Pinnable(ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return hasattr(kind, "pin_memory")


def _pin(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and (not value.is_cpu or value.is_sparse):
        return value
    pinned = value.pin_memory()
    return tv_tensors.wrap(pinned, like=value) if isinstance(value, tv_tensors.TVTensor) else pinned
