"""Streams of unknown length.

Every rank reads the whole stream and keeps its own slice of each step. That needs no talk between ranks, and gives
equal steps, no duplicates, and a resume on any number of ranks; only a rank's own samples are decoded.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image

from datamodules.errors import DataError, OptionError
from datamodules.loading.batches import Task
from datamodules.loading.context import Job
from datamodules.loading.plans import Pass, Plan, Step
from datamodules.loading.samples import Request, Samples
from datamodules.sampling.steps import Layout, even_steps
from datamodules.system.hashing import digest
from datamodules.system.seeding import reseed
from datamodules.table import Stream, Table
from datamodules.workers.runner import Runner, WorkerConfig
from datamodules.workers.workspace import Workspace

_END = object()


class _Slice(NamedTuple):
    table: Table
    start: int
    reached: int
    last: bool
    checksum: int  # of what the step's first item was


class StreamPlan(Plan):
    def __init__(self, job: Job, batch_size: int, training: bool, stream: Stream) -> None:
        super().__init__(job, batch_size, training)
        self._stream = stream

    def count(self, which: Pass, position: int = 0) -> int | None:
        length = self._stream.length
        return None if length is None else len(even_steps(min(position, length), length, self.layout))

    def signature(self, which: Pass) -> str:
        return f"a stream through a buffer of {self._buffer}"

    @property
    def _buffer(self) -> int:
        return self._stream.shuffle_buffer if self.training and self.job.options.shuffle else 0

    def steps(self, samples: Samples, which: Pass, position: int) -> Iterator[Step]:
        options, ranks = self.job.options, self.job.ranks_in_step
        reader = _Reader(partial(_slices, self._stream, which, position, self._buffer, self.layout, ranks.rank))
        # In a process of its own, the stream neither blocks training nor draws from the caller's generators.
        runner = Runner(reader, WorkerConfig(min(1, self.job.workers), in_processes=True, timeout=options.timeout))
        try:
            for number, part in runner.map(count(), int, lambda number: "the stream's next items"):
                if not number and len(set(ranks.gather(part and part.checksum))) > 1:
                    raise OptionError(
                        "The stream differs between ranks. It must give every rank the same items in the same "
                        "order, so take out its own split by rank, and seed its private shuffling."
                    )
                if part is None:
                    return
                indices = np.arange(len(part.table))
                request = Request(indices, which.seeds(part.start, part.start + len(indices)))
                task = Task(request, np.roll(indices, -1) if self.training else None, part.table)
                yield Step(task, part.reached, part.last)
        finally:
            runner.close()


class _Reader:
    def __init__(self, slices: Callable[[], Iterator[_Slice]]) -> None:
        self._start = slices
        self._slices: Iterator[_Slice] | None = None

    def __call__(self, task: object, workspace: Workspace) -> _Slice | None:
        self._slices = self._slices or self._start()
        return next(self._slices, None)


def _slices(stream: Stream, which: Pass, position: int, buffer: int, layout: Layout, rank: int) -> Iterator[_Slice]:
    epoch = 0 if which.frozen else which.epoch
    key = digest("stream", which.seed, epoch)
    items = islice(_shuffled(_read(stream.items, which.seed, epoch, key), buffer, random.Random(key)), position, None)
    step = layout.ranks * layout.batch_size
    pending: list[tuple[int, Any]] = []
    first = True
    while True:
        # Two steps ahead is enough to see the end coming, and share out the remainder.
        pending += islice(items, 2 * step + 1 - len(pending))
        ended = len(pending) <= 2 * step
        if ended and not pending and not position:
            raise DataError("The stream is empty. A generator is used up after one pass; give a dataset instead.")
        steps = even_steps(0, len(pending) if ended else step, layout)
        for number in range(len(steps)):
            start, end = int(steps.starts[number, rank]), int(steps.ends[number, rank])
            places, values = zip(*pending[start:end], strict=True)
            checksum, first = _checksum(pending[0][1]) if first else 0, False
            reached, last = position + int(steps.ends[number, -1]), ended and number == len(steps) - 1
            yield _Slice(stream.table(list(values), list(places)), position + start, reached, last, checksum)
        if ended:
            return
        del pending[:step]
        position += step


def _read(source: Callable[[int, int], Iterable[Any]], seed: int, epoch: int, key: int) -> Iterator[tuple[int, Any]]:
    """Items with their places. The stream's own random draws are the same on every rank, and after a restart."""
    reseed(key)
    items = iter(source(seed, epoch))
    for place in count():
        reseed(digest(key, place))
        if (item := next(items, _END)) is _END:
            return
        yield place, item


def _shuffled(items: Iterator[Any], size: int, generator: random.Random) -> Iterator[Any]:
    buffer = list(islice(items, size))
    for item in items:
        buffer.append(item)
        at = generator.randrange(len(buffer))
        buffer[at], buffer[-1] = buffer[-1], buffer[at]
        yield buffer.pop()
    generator.shuffle(buffer)
    yield from buffer


def _checksum(item: Any) -> int:
    if isinstance(item, Mapping | tuple | list):
        return digest(*map(_checksum, item.values() if isinstance(item, Mapping) else item))
    if isinstance(item, torch.Tensor | np.ndarray | Image.Image):
        return xxhash.xxh3_64_intdigest(np.asarray(item.double() if isinstance(item, torch.Tensor) else item).tobytes())
    return digest(item) if isinstance(item, str | bytes | int | float) else 0
