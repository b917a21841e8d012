"""Streams of unknown length.

Every rank reads the whole stream and keeps its own slice of each step. That needs no talk between ranks, and gives
equal steps, no duplicates, and a resume on any number of ranks; only a rank's own samples are decoded.
"""

import multiprocessing
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError, OptionError
from datamodules.loading.config import LoaderConfig
from datamodules.loading.plans import EpochKey, Plan, Planned
from datamodules.loading.samples import Samples, Task
from datamodules.sampling.steps import Batching, even_steps
from datamodules.system.hashing import digest
from datamodules.system.seeding import checksum, reseed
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
    def __init__(self, config: LoaderConfig, stream: Stream) -> None:
        super().__init__(config)
        self._stream = stream
        self._buffer = stream.shuffle_buffer if config.shuffle else 0
        self._compared = False

    def count(self, key: EpochKey, position: int = 0) -> int | None:
        length = self._stream.length
        return None if length is None else len(even_steps(min(position, length), length, self.batching(key)))

    def signature(self, key: EpochKey) -> str:
        return f"a stream through a buffer of {self._buffer}"

    def tasks(self, samples: Samples, key: EpochKey, position: int) -> Iterator[Planned]:
        reader = _Reader(partial(_slices, self._stream, key, position, self._buffer, self.batching(key)))
        # In a process of its own, the stream neither blocks training nor draws from the caller's generators.
        workers = 0 if self.config.num_workers == 0 else 1
        config = WorkerConfig(workers, multiprocessing.get_start_method(), timeout=self.config.timeout, depth=1)
        runner = Runner(reader, config)
        try:
            for _, part in runner.map(count(), int, lambda number: "the stream's next items"):
                if not self._compared and len(set(key.ranks.gather(part and part.checksum))) > 1:
                    raise OptionError(
                        "The stream differs between ranks. It must give every rank the same items in the same "
                        "order, so take out its own split by rank, and seed its private shuffling."
                    )
                self._compared |= key.ranks.connected
                if part is None:
                    return
                indices = np.arange(len(part.table))
                replacements = np.roll(indices, -1)[None] if self.config.training else None
                task = Task(indices, key.seeds(part.start, part.start + len(indices)), 0, replacements, part.table)
                yield Planned(task, part.reached, part.last)
        finally:
            runner.close()


class _Reader:
    def __init__(self, slices: Callable[[], Iterator[_Slice]]) -> None:
        self._start = slices
        self._slices: Iterator[_Slice] | None = None

    def __call__(self, task: object, workspace: Workspace) -> _Slice | None:
        self._slices = self._slices or self._start()
        return next(self._slices, None)


def _slices(stream: Stream, key: EpochKey, position: int, buffer: int, batching: Batching) -> Iterator[_Slice]:
    epoch, rank = 0 if key.frozen else key.epoch, key.ranks.rank
    salt = digest("stream", key.seed, epoch)
    items = islice(_shuffled(_read(stream.items, key.seed, epoch, salt), buffer, random.Random(salt)), position, None)
    step = batching.ranks * batching.batch_size
    pending: list[tuple[int, Any]] = []
    first = True
    while True:
        # Two steps ahead is enough to see the end coming, and share out the remainder.
        pending += islice(items, 2 * step + 1 - len(pending))
        ended = len(pending) <= 2 * step
        if ended and not pending and not position:
            raise DataError("The stream is empty. A generator is used up after one pass; give a dataset instead.")
        steps = even_steps(0, len(pending) if ended else step, batching)
        for number in range(len(steps)):
            start, end = int(steps.starts[number, rank]), int(steps.ends[number, rank])
            places, values = zip(*pending[start:end], strict=True)
            of_first, first = checksum(pending[0][1]) if first else 0, False
            reached, last = position + int(steps.ends[number, -1]), ended and number == len(steps) - 1
            yield _Slice(stream.table(list(values), list(places)), position + start, reached, last, of_first)
        if ended:
            return
        del pending[:step]
        position += step


def _read(source: Callable[[int, int], Iterable[Any]], seed: int, epoch: int, salt: int) -> Iterator[tuple[int, Any]]:
    """Items with their places. The stream's own random draws are the same on every rank, and after a restart."""
    reseed(salt)
    items = iter(source(seed, epoch))
    for place in count():
        reseed(digest(salt, place))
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
