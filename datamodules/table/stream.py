"""Data of unknown length, which can only be read from start to end."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from datamodules.table.table import Table


@dataclass(frozen=True)
class Stream:
    """Data of unknown length, which can only be read from start to end.

    Args:
        items: Gives the items, for a seed and an epoch.
        table: Makes a table of some items, given their places in the stream.
        shuffle_buffer: How many items training mixes at a time.
        template: The columns and classes, with no rows.
        length: How many items there are, if the stream says.

    Examples:
        >>> Stream(lambda seed, epoch: read_records(), to_table, 1000, to_table([], []))
    """

    items: Callable[[int, int], Iterable[Any]]
    table: Callable[[list[Any], list[int]], Table]
    shuffle_buffer: int
    template: Table
    length: int | None = None

    def mapped(self, convert: Callable[[Table], Table]) -> "Stream":
        """With `convert` applied to each of its tables."""
        return replace(self, table=partial(_chained, self.table, convert), template=convert(self.template))


def _chained(make: Callable[..., Table], convert: Callable[[Table], Table], *items: Any) -> Table:
    return convert(make(*items))
