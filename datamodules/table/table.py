"""A table of samples. Splits of one table share its columns and differ only in `rows`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.system.hashing import Hashes, has_repeats
from datamodules.table.columns import (
    Arrow,
    ClassIndices,
    Column,
    Conversations,
    Items,
    Numbers,
    Rows,
    Values,
    as_text,
    compact,
    first_rows,
)
from datamodules.table.fields import ID, IMAGE, IMAGES, ITEM, KIND_BY_NAME, LABEL, OBJECTS, PART, Field, Kind
from datamodules.table.image_lists import ImageLists
from datamodules.table.images import ImageColumn
from datamodules.table.objects import Objects

_KIND_BY_TYPE = {Objects: Kind.OBJECTS, ImageLists: Kind.IMAGES, Conversations: Kind.MESSAGES}


class Piece(NamedTuple):
    """Some samples that lie in one part of a table: their `slots` among those asked for, and their `indices` in it."""

    prefix: str
    table: "Table"
    slots: Rows
    indices: Rows


@dataclass(frozen=True, eq=False)
class Table:
    """The samples of one split, column by column.

    Args:
        columns: By the names of their fields. "id" must be among them.
        classes: The source's own order of class names, which whole-number labels then index.
        rows: The rows of the columns that are in this table; None is all. Splits of one table differ only in this.
        originals: The stored images, where it is the user's code that loads them.
        kinds: The kind of each field whose name does not tell it.
        parts: The tables that `concatenate` joined into this one, by the prefix of their ids.

    Examples:
        >>> Table({"id": unique_ids(paths), "image": Files("photos", paths), "label": Values(labels)})
    """

    columns: Mapping[str, Column]
    classes: Sequence[str] | None = None
    rows: Rows | None = None
    originals: ImageColumn | None = None
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    parts: Mapping[str, "Table"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[ID] if self.rows is None else self.rows)

    def rows_at(self, indices: Rows) -> Rows:
        return np.asarray(indices if self.rows is None else self.rows[indices], np.int64)

    def select(self, indices: Rows) -> "Table":
        return replace(self, rows=compact(self.rows_at(indices)))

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

    @cached_property
    def fields(self) -> dict[str, Field]:
        fields = {}
        for name, column in self.columns.items():
            kind = _KIND_BY_TYPE.get(type(column)) or self.kinds.get(name) or KIND_BY_NAME.get(name, Kind.VALUE)
            # Tensors that are given as they are may have any name.
            fields[name] = Field(column, Kind.VALUE if kind.is_stored and not isinstance(column, ImageColumn) else kind)
        return fields

    @cached_property
    def images(self) -> dict[str, ImageColumn]:
        """The columns that we decode, the image's own first."""
        names = sorted((name for name, each in self.fields.items() if each.kind.is_pixels), key=IMAGE.__ne__)
        return {name: column for name in names if isinstance(column := self.columns[name], ImageColumn)}

    @cached_property
    def stored(self) -> dict[str, ImageColumn]:
        """The images, and the other columns of files that we read, such as maps and arrays."""
        names = (name for name, each in self.fields.items() if each.kind.is_stored)
        return self.images | {name: column for name in names if isinstance(column := self.columns[name], ImageColumn)}

    @property
    def arrays(self) -> dict[str, ImageColumn]:
        """Those of the `stored` columns that pass through."""
        return {name: column for name, column in self.stored.items() if self.fields[name].kind is Kind.ARRAY}

    @property
    def image_lists(self) -> ImageLists | None:
        column = self.columns.get(IMAGES)
        return column if isinstance(column, ImageLists) else None

    @property
    def decoded(self) -> dict[str, ImageColumn]:
        """The images, or else all those of the lists, as the one image field of a longer table."""
        return self.images if self.image_lists is None else {IMAGE: self.image_lists.images}

    def stored_rows(self, name: str, rows: Rows) -> Rows:
        """What these rows have of a column that is `decoded` or `stored`."""
        return self.image_lists.image_rows(rows) if self.image_lists is not None and name == IMAGE else rows

    @property
    def objects(self) -> Objects | None:
        column = self.columns.get(OBJECTS)
        return column if isinstance(column, Objects) else None

    @property
    def has_objects(self) -> bool:
        return any(leaf.objects is not None for leaf in self.leaves.values())

    @property
    def strata(self) -> Rows | None:
        """The class that each sample counts for: its own, or the rarest among its objects."""
        return self.class_indices if self.objects is None else self.selected(self.objects.rarest_classes)

    @property
    def items(self) -> Items | None:
        """The column that the user's code makes, if there is one."""
        column = self.columns.get(ITEM)
        return column if isinstance(column, Items) else None

    @property
    def leaves(self) -> Mapping[str, "Table"]:
        """The tables that hold the samples: its parts, or else this one."""
        return self.parts or {"": self}

    def pieces(self, indices: Rows) -> list[Piece]:
        """Where the samples lie."""
        if not self.parts:
            return [Piece("", self, first_rows(len(indices)), indices)]
        rows, pieces, start = self.rows_at(indices), [], 0
        for prefix, part in self.parts.items():
            if len(slots := np.flatnonzero((start <= rows) & (rows < start + len(part)))):
                pieces.append(Piece(prefix, part, slots, rows[slots] - start))
            start += len(part)
        return pieces

    @property
    def stored_images(self) -> ImageColumn | None:
        """Without images, it is the first array that tells samples apart."""
        return next(iter(self.stored.values()), None) if self.originals is None else self.originals

    @property
    def image_hashes(self) -> Hashes:
        """Equal for rows that have one stored image."""
        if self.image_lists is not None:
            return self.selected(self.image_lists.linked(self.columns[ID].hashes))
        return self.selected((self.stored_images or self.columns[ID]).hashes)

    @property
    def class_indices(self) -> Rows | None:
        """The labels, if each is one class."""
        column = self.columns.get(LABEL)
        if isinstance(column, Numbers) and column.array.ndim == 1 and column.array.dtype.kind in "iu":
            return self.selected(column.array)
        return None


def concatenate(parts: Mapping[int, Table]) -> Table:
    """Tables with one class map as one, whose ids start with the number of their part.

    Args:
        parts: The tables, by number. Each keeps its own columns, and may get transforms of its own.

    Examples:
        >>> concatenate({0: photos, 1: drawings}).id(0)
        '0/ant/1.jpg'
    """
    ids = [pc.binary_join_element_wise(str(number), pa.array(part.take(ID)), "/") for number, part in parts.items()]
    columns: dict[str, Column] = {
        ID: Values(pa.concat_arrays(ids)),
        PART: Numbers(np.repeat(list(parts), [len(part) for part in parts.values()])),
    }
    labels = [each for part in parts.values() if (each := part.class_indices) is not None]
    if len(labels) == len(parts):
        columns[LABEL] = ClassIndices(np.concatenate(labels))
    leaves = {f"{number}/{prefix}": leaf for number, part in parts.items() for prefix, leaf in part.leaves.items()}
    return Table(columns, next(iter(parts.values())).classes, parts=leaves)


def numbered(prefix: str, count: int, start: int = 0) -> Values:
    """Ids for rows that have no name.

    Args:
        prefix: What each id starts with.
        count: How many to make.
        start: The first number.

    Examples:
        >>> numbered("train/", 2).array.to_pylist()
        ['train/0', 'train/1']
    """
    return Values(pc.binary_join_element_wise(prefix, pa.array(np.arange(start, start + count)).cast(pa.string()), ""))


def unique_ids(names: Arrow) -> Values:
    """The names, with "#1", "#2" and so on after the second and later uses of one.

    Args:
        names: An Arrow array of text or numbers.

    Examples:
        >>> unique_ids(pa.array(["a", "b", "a"])).array.to_pylist()
        ['a', 'b', 'a#1']
    """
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
