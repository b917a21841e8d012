"""Passing objects between processes, with their tensors and arrays laid in shared memory instead of a pipe."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.system.shared_memory import MappedFile
from datamodules.workers.workspace import Allocate

_ALIGNMENT = 64
_WORTH_SHARING = 16 << 10


class Parcel(NamedTuple):
    """A pickle, and the offset and size of each buffer that it left in the shared file."""

    stream: bytes
    spans: list[tuple[int, int]]


def pack(value: Any, shared: MappedFile) -> Parcel:
    spans: list[tuple[int, int]] = []

    def place(buffer: pickle.PickleBuffer) -> bool:
        content = np.frombuffer(buffer.raw(), np.uint8)
        if len(content) < _WORTH_SHARING:
            return True
        start = -(-sum(spans[-1]) // _ALIGNMENT) * _ALIGNMENT if spans else 0
        end = start + len(content)
        if end > shared.size:
            shared.grow(2 * end)
        shared.view(end)[start:end] = content
        spans.append((start, len(content)))
        return False

    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=place).dump(value)
    return Parcel(stream.getvalue(), spans)


def unpack(parcel: Parcel, shared: MappedFile, allocate: Allocate | None) -> Any:
    """With `allocate`, the buffers are copied out and the shared file is free again; without, they are views of it."""
    buffers = []
    for start, size in parcel.spans:
        buffer = shared.view(start + size)[start : start + size]
        if allocate:
            own = allocate((size,), torch.uint8).numpy()
            own[:], buffer = buffer, own
        buffers.append(buffer)
    return pickle.loads(parcel.stream, buffers=buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | Any:
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
            return NotImplemented
        if value.requires_grad or value.is_quantized or value.is_nested or not value.numel():
            return NotImplemented
        axes = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)  # keeps channels last as it is
        dense = value.permute(axes).contiguous().resolve_conj()
        return _tensor, (dense.view(-1).view(torch.uint8).numpy(), value.dtype, tuple(dense.shape), axes)


def _tensor(content: Any, dtype: torch.dtype, shape: Sequence[int], axes: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(content).view(dtype).view(shape).permute(np.argsort(axes).tolist())
