"""What happens to a caption before it is tokenised: choosing one of several, editing it, dropping it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import OptionError
from datamodules.options import Options
from datamodules.system.hashing import Hashes, keyed
from datamodules.system.seeding import reseed
from datamodules.table import Table, Values
from datamodules.table.columns import Rows
from datamodules.table.fields import ID, TEXT
from datamodules.tags import TagTransform

_DROPOUT, _CHOICE, _EDIT = 1, 4, 5  # keys that part these draws from the images', and from each other


def with_default_text(table: Table, default: str) -> Table:
    """Where there is no text, or a blank one."""
    if table.items is not None and table.items.whole:
        raise OptionError("default_text cannot see into a dataset's items. Add the text in sample_transform.")
    column = table.columns.get(TEXT)
    if not isinstance(column, Values):
        return table.with_column(TEXT, Values(pa.repeat(default, len(table.columns[ID]))))
    is_blank = pc.equal(pc.utf8_trim_whitespace(column.array), "").fill_null(True)
    return table.with_column(TEXT, Values(pc.if_else(is_blank, default, column.array)))


@dataclass(frozen=True)
class Alternatives:
    """A table's rows in groups that have the same images. `firsts` indexes the first sample of each in the table."""

    firsts: Rows
    group_of: Rows  # by row of the columns
    members: Rows  # rows, group after group
    bounds: Rows

    @classmethod
    def of(cls, table: Table) -> Self:
        keys = table.image_hashes if table.image_lists is None else table.selected(table.image_lists.hashes)
        for name in list(table.stored)[1:]:
            keys = keyed(keys, 0) ^ table.hashes(name)
        _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        rows, group_of = table.rows_at(np.arange(len(table))), np.zeros(len(table.columns[ID]), np.int64)
        group_of[rows] = groups
        return cls(np.sort(firsts), group_of, rows[np.argsort(groups, kind="stable")], np.append(0, sizes.cumsum()))

    def chosen(self, rows: Rows, seeds: Hashes) -> Rows:
        starts, ends = self.bounds[self.group_of[rows]], self.bounds[self.group_of[rows] + 1]
        return self.members[starts + (keyed(seeds, _CHOICE) >> 1).astype(np.int64) % (ends - starts)]


@dataclass(frozen=True)
class CaptionSteps:
    transforms: Sequence[Callable[..., str]] = ()
    dropout: float = 0.0

    @classmethod
    def of(cls, options: Options) -> Self:
        given = options.text_transform
        return cls([] if given is None else [given] if callable(given) else list(given), options.prompt_dropout)

    @property
    def runs_user_code(self) -> bool:
        return any(type(each).__module__ != TagTransform.__module__ for each in self.transforms)

    def __bool__(self) -> bool:
        return bool(self.transforms or self.dropout)

    def __call__(self, text: str, seed: int) -> str:
        if self.dropout and keyed(seed, _DROPOUT)[0] / 2.0**64 < self.dropout:
            return ""
        if not self.transforms:
            return text
        own_seed = int(keyed(seed, _EDIT)[0])
        generator = random.Random(own_seed)
        if self.runs_user_code:
            reseed(own_seed)
        for transform in self.transforms:
            edited: Any = transform(text, generator) if isinstance(transform, TagTransform) else transform(text)
            if not isinstance(edited, str):
                raise OptionError(f"text_transform must return a string, not {edited!r:.60}.")
            text = edited
        return text
