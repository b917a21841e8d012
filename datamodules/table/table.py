"""A table of samples. Splits of one table share its columns and differ only in `rows`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.system.hashing import Hashes, has_repeats
from datamodules.table.columns import Arrow, Column, Numbers, Rows, Values, as_text
from datamodules.table.fields import ID, IMAGE, IMAGE_FIELDS, LABEL
from datamodules.table.images import ImageColumn


@dataclass(frozen=True, eq=False)
class Table:
    """`columns` always has "id". `classes` is the source's own order, which whole-number labels then index."""

    columns: Mapping[str, Column]
    classes: Sequence[str] | None = None
    rows: Rows | None = None
    originals: ImageColumn | None = None  # the stored images, where the user's code loads them

    def __len__(self) -> int:
        return len(self.columns[ID] if self.rows is None else self.rows)

    def rows_at(self, indices: Rows) -> Rows:
        return indices if self.rows is None else self.rows[indices]

    def select(self, indices: Rows) -> "Table":
        return replace(self, rows=self.rows_at(indices))

    def with_column(self, name: str, column: Column | None) -> "Table":
        columns = {**self.columns, name: column}
        return replace(self, columns={key: value for key, value in columns.items() if value is not None})

    def take(self, name: str, indices: Rows | None = None) -> Any:
        return self.columns[name].take(self.rows_at(np.arange(len(self)) if indices is None else indices))

    def id(self, index: int) -> str:
        return str(self.take(ID, np.array([index]))[0])

    def where(self, index: int) -> str:
        """Where a sample lies, for a message."""
        image = self.images.get(IMAGE)
        return f"sample {self.id(index)}" if image is None else image.name(int(self.rows_at(np.array([index]))[0]))

    def hashes(self, name: str) -> Hashes:
        return self.selected(self.columns[name].hashes)

    def selected(self, values: npt.NDArray[Any]) -> npt.NDArray[Any]:
        """This table's part of an array that has a value for each row of the columns."""
        return values if self.rows is None else values[self.rows]

    @property
    def images(self) -> dict[str, ImageColumn]:
        found = ((field, self.columns.get(field)) for field in IMAGE_FIELDS)
        return {field: column for field, column in found if isinstance(column, ImageColumn)}

    @property
    def stored_images(self) -> ImageColumn | None:
        return self.images.get(IMAGE, self.originals)

    @property
    def image_hashes(self) -> Hashes:
        """Equal for rows that have one stored image."""
        return self.selected((self.stored_images or self.columns[ID]).hashes)

    @property
    def class_indices(self) -> Rows | None:
        """The labels, if each is one class."""
        column = self.columns.get(LABEL)
        if isinstance(column, Numbers) and column.array.ndim == 1 and column.array.dtype.kind in "iu":
            return self.selected(column.array)
        return None


def numbered(prefix: str, count: int, start: int = 0) -> Values:
    """Ids for rows that have no name."""
    return Values(pc.binary_join_element_wise(prefix, pa.array(np.arange(start, start + count)).cast(pa.string()), ""))


def unique_ids(names: Arrow) -> Values:
    """The names, with "#1", "#2" and so on after the second and later uses of one."""
    ids = Values(as_text(names))
    if not has_repeats(ids.hashes):
        return ids
    order = np.argsort(ids.hashes, kind="stable")
    ordered = ids.hashes[order]
    uses = np.empty(len(order), np.int64)
    uses[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    kind = ids.array.type
    suffixes = pa.array(uses, mask=uses == 0).cast(kind)
    return unique_ids(pc.binary_join_element_wise(ids.array, suffixes, pa.scalar("#", kind), null_handling="skip"))
