"""Data of unknown length, which can only be read from start to end."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from datamodules.table.table import Table


@dataclass(frozen=True)
class Stream:
    items: Callable[[int, int], Iterable[Any]]  # given the seed and the epoch
    table: Callable[[list[Any], list[int]], Table]  # of some items, given their places in the stream
    shuffle_buffer: int
    template: Table  # the columns and classes, with no rows
    length: int | None = None  # if the stream says
