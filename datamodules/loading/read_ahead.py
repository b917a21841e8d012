"""Fetches the remote blocks that a rank's next steps need, and lets each go after its last use."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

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
_TYPICAL_IMAGE_BYTES = 256 << 10


class _Wanted(NamedTuple):
    part: str
    field: str
    row: int
    block: Future[Any]


def blocks_of(table: Table) -> Blocks | None:
    column = table.images.get(IMAGE)
    if not isinstance(column, RemoteColumn):
        return None
    # A window over all the blocks of a small data set would need them all before the first step.
    window = min(WINDOW_BYTES // column.block_bytes, (int(column.block_of.max()) + 1) // 4)
    return Blocks(table.selected(column.block_of), max(2, window))


def remote_columns(table: Table) -> dict[tuple[str, str], RemoteColumn]:
    """By part and field."""
    return {
        (prefix, field): column
        for prefix, leaf in table.leaves.items()
        for field, column in leaf.images.items()
        if isinstance(column, RemoteColumn)
    }


class ReadAhead:
    """Step `s` has the samples `indices[starts[s] : ends[s]]`. A table with nothing remote costs nothing here.

    An order that does not go block by block, as a mixture's does not, has its images fetched one by one.
    """

    def __init__(self, samples: Samples, indices: Rows, starts: Rows, ends: Rows) -> None:
        self._columns = remote_columns(samples.table)
        self._by_block = isinstance(samples.table.images.get(IMAGE), RemoteColumn)
        self._samples, self._indices, self._starts, self._ends = samples, indices, starts, ends
        self._pool = ThreadPool(_CONNECTIONS) if self._columns else None
        self._blocks: dict[tuple[str, int], Future[Any]] = {}
        self._planned: dict[int, tuple[list[_Wanted], int]] = {}  # by step, with the bytes first asked for then
        self._next = 0
        self._last_use = self._last_uses() if self._by_block else {}

    def reserve(self, step: int) -> Callable[[], dict[str, Fetched]] | None:
        """What to call, on any thread, for the step's images. Steps must be reserved in order."""
        if not self._columns:
            return None
        while self._next < min(len(self._starts), step + _MOST_STEPS_AHEAD) and (
            self._next <= step or sum(size for _, size in self._planned.values()) < AHEAD_BYTES
        ):
            self._planned[self._next] = self._plan(self._next)
            self._next += 1
        self._blocks = {key: block for key, block in self._blocks.items() if self._last_use[key[0]][key[1]] > step}
        return partial(_collect, self._columns if self._by_block else None, self._planned.pop(step)[0])

    def close(self) -> None:
        """After the last step the threads finish their fetches; in a pass that is broken off, they drop them."""
        for wanted, _ in self._planned.values():
            for each in wanted:
                each.block.cancel()
        if self._pool:
            self._pool.retire()

    def _indices_of(self, step: int) -> Rows:
        return self._indices[self._starts[step] : self._ends[step]]

    def _last_uses(self) -> dict[str, Rows]:
        """For each field, the last step that needs each block."""
        last_use = {field: np.zeros(each.block_of.max() + 1, np.int64) for (_, field), each in self._columns.items()}
        for step in range(len(self._starts)):
            rows = self._samples.table.rows_at(self._indices_of(step))
            for (_, field), column in self._columns.items():
                last_use[field][column.block_of[rows]] = step
        return last_use

    def _plan(self, step: int) -> tuple[list[_Wanted], int]:
        assert self._pool
        wanted: list[_Wanted] = []
        size = 0
        for piece in self._samples.table.pieces(self._indices_of(step)):
            for field, reader in self._samples.parts[piece.prefix].readers[0].items():
                if not isinstance(column := reader.column, RemoteColumn):
                    continue
                for row in filterfalse(reader.is_cached, piece.table.rows_at(piece.indices).tolist()):
                    key = field, int(column.block_of[row])
                    if not self._by_block:
                        block, size = self._pool.submit(partial(column.read, row)), size + _TYPICAL_IMAGE_BYTES
                    elif key in self._blocks:
                        block = self._blocks[key]
                    else:
                        block = self._blocks[key] = self._pool.submit(partial(column.fetch, key[1]))
                        size += column.block_bytes
                    wanted.append(_Wanted(piece.prefix, field, row, block))
        return wanted, size


def _collect(in_blocks: dict[tuple[str, str], RemoteColumn] | None, wanted: list[_Wanted]) -> dict[str, Fetched]:
    fetched: dict[str, Any] = {}
    for part, field, row, block in wanted:
        data = in_blocks[part, field].extract(block.result(), row) if in_blocks else block.result()
        fetched.setdefault(part, {})[field, row] = data
    return fetched
