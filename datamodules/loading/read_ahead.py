"""Fetches the remote blocks that a rank's next steps need, and lets each go after its last use."""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from datamodules.loading.images import Fetched
from datamodules.loading.samples import Samples
from datamodules.sampling.blocks import Blocks
from datamodules.system.retry import unless_abandoned
from datamodules.table import Table
from datamodules.table.columns import Rows
from datamodules.table.remote import RemoteColumn
from datamodules.workers.threads import ThreadPool

Flags = npt.NDArray[np.bool_]

WINDOW_BYTES = 256 << 20  # of blocks whose samples are shuffled together
AHEAD_BYTES = 128 << 20  # of blocks that are fetched before any step needs them
_CONNECTIONS = 8
_MOST_STEPS_AHEAD = 64
_TYPICAL_IMAGE_BYTES = 256 << 10


class _Wanted(NamedTuple):
    """The `future` gives the `column`'s block that has this row, or without a column, the row's own bytes."""

    part: str
    field: str
    row: int
    future: Future[Any]
    column: RemoteColumn | None


def blocks_of(table: Table) -> Blocks | None:
    column = table.stored_images if table.image_lists is None else table.image_lists.images
    if not isinstance(column, RemoteColumn) or not len(column) or table.items is not None:
        return None
    block_of = column.block_of
    if table.image_lists is not None:  # a sample without images goes with the next
        block_of = block_of.take(table.image_lists.starts, mode="clip")
    # A window over all the blocks of a small data set would need them all before the first step.
    window = min(WINDOW_BYTES // column.block_bytes, (int(column.block_of.max()) + 1) // 4)
    return Blocks(table.selected(block_of), max(2, window))


def remote_columns(table: Table) -> dict[tuple[str, str], RemoteColumn]:
    """Of images and arrays, by part and field."""
    return {
        (prefix, field): column
        for prefix, leaf in table.leaves.items()
        for field, column in (leaf.decoded | leaf.arrays).items()
        if isinstance(column, RemoteColumn) and len(column)
    }


class ReadAhead:
    """Step `s` has the samples `indices[starts[s] : ends[s]]`. A table with nothing remote costs nothing here.

    An order that does not go block by block, as a mixture's does not, has its images fetched one by one. So
    do the positions that are `strays`.
    """

    def __init__(self, samples: Samples, indices: Rows, starts: Rows, ends: Rows, strays: Flags | None) -> None:
        self._columns = remote_columns(samples.table)
        self._by_block = bool(self._columns) and not samples.table.parts
        self._samples, self._indices, self._starts, self._ends, self._strays = samples, indices, starts, ends, strays
        self._pool = ThreadPool(_CONNECTIONS) if self._columns else None
        self._blocks: dict[tuple[str, int], Future[Any]] = {}
        self._planned: dict[int, tuple[list[_Wanted], int]] = {}  # by step, with the bytes first asked for then
        self._next, self._abandoned = 0, threading.Event()
        weakref.finalize(self, self._abandoned.set)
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
        return partial(self._collect, self._planned.pop(step)[0])

    def close(self) -> None:
        """After the last step the threads finish their fetches; in a pass that is broken off, they drop them."""
        for wanted, _ in self._planned.values():
            for each in wanted:
                each.future.cancel()
        if self._pool:
            self._pool.retire()

    def _submit(self, fetch: Callable[[], Any]) -> Future[Any]:
        assert self._pool
        return self._pool.submit(partial(unless_abandoned, self._abandoned, fetch))

    def _collect(self, wanted: list[_Wanted]) -> dict[str, Fetched]:
        """A method, so that fetches go on retrying for as long as a step may ask for them."""
        fetched: dict[str, Any] = {}
        for part, field, row, future, column in wanted:
            data = future.result() if column is None else column.extract(future.result(), row)
            fetched.setdefault(part, {})[field, row] = data
        return fetched

    def _indices_of(self, step: int, in_blocks: bool) -> Rows:
        """Those that come in blocks, or the others."""
        positions = slice(self._starts[step], self._ends[step])
        indices = self._indices[positions]
        if self._strays is None:
            return indices if in_blocks == self._by_block else indices[:0]
        chosen: Rows = indices[self._strays[positions] != in_blocks]
        return chosen

    def _last_uses(self) -> dict[str, Rows]:
        """For each field, the last step that needs each block."""
        table = self._samples.table
        last_use = {field: np.zeros(each.block_of.max() + 1, np.int64) for (_, field), each in self._columns.items()}
        for step in range(len(self._starts)):
            rows = table.rows_at(self._indices_of(step, in_blocks=True))
            for (_, field), column in self._columns.items():
                last_use[field][column.block_of[table.stored_rows(field, rows)]] = step
        return last_use

    def _plan(self, step: int) -> tuple[list[_Wanted], int]:
        wanted: list[_Wanted] = []
        size = 0
        for prefix, field, row in self._missing(self._indices_of(step, in_blocks=False)):
            wanted.append(
                _Wanted(prefix, field, row, self._submit(partial(self._columns[prefix, field].read, row)), None)
            )
            size += _TYPICAL_IMAGE_BYTES
        for prefix, field, row in self._missing(self._indices_of(step, in_blocks=True)):
            column = self._columns[prefix, field]
            if (key := (field, int(column.block_of[row]))) not in self._blocks:
                self._blocks[key] = self._submit(partial(column.fetch, key[1]))
                size += column.block_bytes
            wanted.append(_Wanted(prefix, field, row, self._blocks[key], column))
        return wanted, size

    def _missing(self, indices: Rows) -> Iterator[tuple[str, str, int]]:
        """The part, field and row of all that these samples have far away, and not in the cache."""
        for piece in self._samples.table.pieces(indices):
            readers = self._samples.parts[piece.prefix].readers[0]
            for field in (field for prefix, field in self._columns if prefix == piece.prefix):
                for row in piece.table.stored_rows(field, piece.table.rows_at(piece.indices)).tolist():
                    if field not in readers or not readers[field].is_cached(row):
                        yield piece.prefix, field, row
