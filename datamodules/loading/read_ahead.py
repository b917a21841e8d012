"""Fetches the remote blocks that a rank's next steps need, and lets each go after its last use."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from datamodules.loading.images import Fetched
from datamodules.loading.samples import Samples
from datamodules.sampling.blocks import Blocks
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE
from datamodules.table.remote import RemoteColumn
from datamodules.workers.threads import ThreadPool

WINDOW_BYTES = 256 << 20  # of blocks whose samples are shuffled together
AHEAD_BYTES = 128 << 20  # of blocks that are fetched before any step needs them
_CONNECTIONS = 8
_MOST_STEPS_AHEAD = 64

_Wanted = list[tuple[str, int, Future[Any]]]  # field, row, block


def blocks_of(table: Table) -> Blocks | None:
    column = table.images.get(IMAGE)
    if not isinstance(column, RemoteColumn):
        return None
    # A window over all the blocks of a small data set would need them all before the first step.
    window = min(WINDOW_BYTES // column.block_bytes, (int(column.block_of.max()) + 1) // 4)
    return Blocks(table.selected(column.block_of), max(2, window))


class ReadAhead:
    """Step `s` has the samples `indices[starts[s] : ends[s]]`. A table with nothing remote costs nothing here."""

    def __init__(self, samples: Samples, indices: Rows, starts: Rows, ends: Rows) -> None:
        images = samples.table.images.items()
        self._columns = {field: column for field, column in images if isinstance(column, RemoteColumn)}
        self._samples, self._indices, self._starts, self._ends = samples, indices, starts, ends
        self._pool = ThreadPool(_CONNECTIONS) if self._columns else None
        self._blocks: dict[tuple[str, int], Future[Any]] = {}
        self._planned: dict[int, tuple[_Wanted, int]] = {}  # by step: what it wants, and the bytes first asked for then
        self._next = 0
        self._last_use = {
            field: np.zeros(column.block_of.max() + 1, np.int64) for field, column in self._columns.items()
        }
        for step in range(len(starts)) if self._columns else ():
            for field, column in self._columns.items():
                self._last_use[field][column.block_of[self._rows(step)]] = step

    def reserve(self, step: int) -> Callable[[], Fetched] | None:
        """What to call, on any thread, for the step's images. Steps must be reserved in order."""
        if not self._columns:
            return None
        while self._next < min(len(self._starts), step + _MOST_STEPS_AHEAD) and (
            self._next <= step or sum(size for _, size in self._planned.values()) < AHEAD_BYTES
        ):
            self._planned[self._next] = self._plan(self._next)
            self._next += 1
        self._blocks = {key: block for key, block in self._blocks.items() if self._last_use[key[0]][key[1]] > step}
        return partial(self._collect, self._planned.pop(step)[0])

    def close(self) -> None:
        """After the last step the threads finish their fetches; in a pass that is broken off, they drop them."""
        for wanted, _ in self._planned.values():
            for _, _, block in wanted:
                block.cancel()
        if self._pool:
            self._pool.retire()

    def _rows(self, step: int) -> Rows:
        return self._samples.table.rows_at(self._indices[self._starts[step] : self._ends[step]])

    def _plan(self, step: int) -> tuple[_Wanted, int]:
        assert self._pool
        wanted: _Wanted = []
        size = 0
        for field, column in self._columns.items():
            for row in self._rows(step).tolist():
                if not self._samples.readers()[field].is_cached(row):
                    key = field, int(column.block_of[row])
                    if key not in self._blocks:
                        self._blocks[key] = self._pool.submit(partial(column.fetch, key[1]))
                        size += column.block_bytes
                    wanted.append((field, row, self._blocks[key]))
        return wanted, size

    def _collect(self, wanted: _Wanted) -> Fetched:
        return {(field, row): self._columns[field].extract(block.result(), row) for field, row, block in wanted}
