"""Passing objects between processes. Their tensors and arrays lie in shared memory, which the other side maps."""

import errno
import io
import os
import pickle
import select
import socket
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torchvision.tv_tensors import TVTensor

from datamodules.system.shared_memory import MappedFile, mapped
from datamodules.workers.workspace import (
    ALIGNMENT,
    NUMPY_TYPES,
    Allocate,
    Gone,
    append_when_gone,
    fresh,
    size_of,
    tensor_in,
)

Block = npt.NDArray[np.uint8]

_WORTH_SHARING = 16 << 10


class Parcel(NamedTuple):
    """A pickle, and the block, offset and size of each buffer that it left in shared memory.

    The descriptors of the `new` blocks, given as their number and size, follow it. So do those of so many `files`.
    """

    stream: bytes
    spans: list[tuple[int, int, int]]
    new: list[tuple[int, int]]
    files: int


class Returned(NamedTuple):
    block: int
    reusable: bool


class Channel:
    """One end of a pipe that also carries descriptors."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self._socket = socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.setblocking(True)
        self._poll = select.poll()  # the pipe's own `poll` makes a selector for each call
        self._poll.register(pipe, select.POLLIN)

    def has_message(self, seconds: float) -> bool:
        return bool(self._poll.poll(1000 * seconds))

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        self.pipe.send_bytes(pickle.dumps(message, 5))
        for descriptor in descriptors:
            socket.send_fds(self._socket, [b"."], [descriptor])

    def descriptor(self) -> int:
        mark, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not mark:
            raise EOFError
        if not descriptors:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return descriptors[0]

    def close(self) -> None:
        self.pipe.close()
        self._socket.close()


class Lender:
    """Makes parcels. What was made with `allocate` is in shared memory already, and is not copied."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._numbers = count()
        self._free: list[int] = []
        self._taken: list[int] = []  # since the last parcel
        self._unsent: dict[int, MappedFile] = {}

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """The tensor must be gone, or in the parcel, once the next is made."""
        if (size := size_of(shape, dtype)) < _WORTH_SHARING:
            return fresh(shape, dtype)
        return tensor_in(self._blocks[self._take(size)][:size], shape, dtype)

    def pack(self, value: Any) -> tuple[Parcel, list[MappedFile]]:
        """The parcel, and the files to send after it."""
        buffers: list[Block] = []

        def stays_in_the_stream(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _WORTH_SHARING:
                buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return not is_large

        pickler = _Pickler(stream := io.BytesIO(), stays_in_the_stream)
        pickler.dump(value)
        spans = self._placed(buffers)
        lent = {block for block, _, _ in spans}
        self._taken = [block for block in self._taken if block not in lent]
        new = {block: self._unsent.pop(block) for block in lent if block in self._unsent}
        sizes = [(block, len(self._blocks[block])) for block in new]
        return Parcel(stream.getvalue(), spans, sizes, len(pickler.files)), [*new.values(), *pickler.files]

    def take_back(self, returned: Sequence[Returned]) -> None:
        """Also takes back what was allocated, but never packed."""
        self._free += [*self._taken, *(block for block, reusable in returned if reusable)]
        self._taken = []
        for block in (block for block, reusable in returned if not reusable):
            del self._blocks[block]

    def _placed(self, buffers: list[Block]) -> list[tuple[int, int, int]]:
        """Those that lie in no block are copied into one."""
        found = list(map(self._span_of, buffers))
        rooms = [
            0 if span else -(-len(each) // ALIGNMENT) * ALIGNMENT for each, span in zip(buffers, found, strict=True)
        ]
        block, start, spans = self._take(sum(rooms)) if any(rooms) else 0, 0, []
        for buffer, span, room in zip(buffers, found, rooms, strict=True):
            if span is None:
                self._blocks[block][start : start + len(buffer)] = buffer
            spans.append(span or (block, start, len(buffer)))
            start += room
        return spans

    def _span_of(self, buffer: Block) -> tuple[int, int, int] | None:
        address = buffer.ctypes.data
        for block in self._taken:
            if 0 <= (start := address - self._blocks[block].ctypes.data) < len(self._blocks[block]):
                return block, start, len(buffer)
        return None

    def _take(self, size: int) -> int:
        capacity = 1 << (size - 1).bit_length()  # few sizes are easy to reuse, and untouched pages cost nothing
        block = next((each for each in reversed(self._free) if len(self._blocks[each]) == capacity), None)
        if block is None:
            block = next(self._numbers)
            file = self._unsent[block] = MappedFile.anonymous()
            file.grow(capacity)
            self._blocks[block] = mapped(file.descriptor, capacity)
        else:
            self._free.remove(block)
        self._taken.append(block)
        return block


class Borrower:
    """Opens one lender's parcels. A block goes back when the last tensor or array that views it is gone.

    Past `most` parcels, the consumer is hoarding them, and gets copies.
    """

    def __init__(self, most: int) -> None:
        _count_forks()
        self._most = most
        self._blocks: dict[int, Block] = {}
        self._on_loan: set[int] = set()
        self._gone: deque[Gone[tuple[int, int]]] = deque()  # each block, with the count of forks when it was lent

    def unpack(self, parcel: Parcel, channel: Channel, allocate: Allocate = fresh) -> Any:
        for block, size in parcel.new:
            file = MappedFile(channel.descriptor())
            self._blocks[block] = mapped(file.descriptor, size)
        files = [MappedFile(channel.descriptor()) for _ in range(parcel.files)]
        blocks = {block for block, _, _ in parcel.spans}
        is_hoarded = len(self._on_loan) >= self._most * len(blocks)
        leases = {block: self._lease(block) for block in blocks}
        buffers: list[Any] = [leases[block][start : start + size] for block, start, size in parcel.spans]
        if is_hoarded:
            buffers = [_copied(each, allocate) for each in buffers]
        return _Unpickler(parcel.stream, buffers, files).load()

    def returned(self) -> list[Returned]:
        """For the lender to take back."""
        gone = [self._gone.popleft().value for _ in range(len(self._gone))]
        # A child that was forked meanwhile may still have the batch, which must not change under it.
        returned = [Returned(block, reusable=forks == _forks) for block, forks in gone]
        for block, reusable in returned:
            self._on_loan.discard(block)
            if not reusable:
                del self._blocks[block]
        return returned

    def _lease(self, block: int) -> memoryview:
        lease = self._blocks[block][:]
        self._on_loan.add(block)
        append_when_gone(lease, self._gone, (block, _forks))
        return lease.data


_forks = 0


@cache
def _count_forks() -> None:
    def count_one() -> None:
        global _forks
        _forks += 1

    os.register_at_fork(before=count_one, after_in_parent=count_one)


def _copied(buffer: memoryview, allocate: Allocate) -> Block:
    own: Block = allocate((len(buffer),), torch.uint8).numpy()
    own[:] = np.frombuffer(buffer, np.uint8)
    return own


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, buffer_callback: Callable[[pickle.PickleBuffer], bool]) -> None:
        super().__init__(stream, protocol=5, buffer_callback=buffer_callback)
        self.files: list[MappedFile] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not MappedFile:
            return None
        if value not in self.files:
            self.files.append(value)
        return self.files.index(value)

    def reducer_override(self, value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | Any:
        if isinstance(value, TVTensor):
            return _typed, (value.as_subclass(torch.Tensor), type(value), vars(value))
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout is not torch.strided:
            return NotImplemented
        if value.requires_grad or value.is_quantized or value.is_nested:
            return NotImplemented
        if not value.numel():
            return fresh, (tuple(value.shape), value.dtype)
        if value.dtype in NUMPY_TYPES and value.is_contiguous():
            return _from_numpy, (value.numpy(),)
        axes = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)  # keeps channels last as it is
        dense = value.permute(axes).contiguous().resolve_conj()
        return _tensor, (dense.view(-1).view(torch.uint8).numpy(), value.dtype, tuple(dense.shape), axes)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, buffers: list[Any], files: list[MappedFile]) -> None:
        super().__init__(io.BytesIO(stream), buffers=buffers)
        self._files = files

    def persistent_load(self, number: int) -> MappedFile:
        return self._files[number]


def _from_numpy(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def _typed(tensor: torch.Tensor, kind: type[TVTensor], attributes: dict[str, Any]) -> torch.Tensor:
    typed: torch.Tensor = tensor.as_subclass(kind)
    vars(typed).update(attributes)
    return typed


def _tensor(content: Any, dtype: torch.dtype, shape: Sequence[int], axes: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(content).view(dtype).view(shape).permute(np.argsort(axes).tolist())
