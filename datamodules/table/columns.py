"""Columns of plain values."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from datamodules.system.hashing import Hashes, hash_strings, keyed

Rows = npt.NDArray[np.int64]
Arrow: TypeAlias = pa.Array | pa.ChunkedArray

_PART = 1 << 18
_COUNTING = np.arange(500)  # NumPy copies so many without letting go


def in_parts(count: int) -> Iterator[slice]:
    """Working in parts spares large tables their temporary arrays."""
    return (slice(start, min(start + _PART, count)) for start in range(0, count, _PART))


def first_rows(count: int) -> Rows:
    """As `np.arange`, which lets go of the GIL however few it makes. A batch would then wait to get that back."""
    return _COUNTING[:count].copy() if count <= len(_COUNTING) else np.arange(count)


def compact(rows: Rows) -> Rows:
    """In half the memory, for indices that are kept. Those of a batch are made 64 bits wide again."""
    narrow: Any = rows.astype(np.int32) if rows.max(initial=0) < 1 << 31 else rows
    return cast(Rows, narrow)


class Column(ABC):
    """A value for each row. A subclass says how many there are, and gives those of a batch.

    Examples:
        >>> Numbers(np.arange(5)).take(np.array([3, 1]))
        array([3, 1])
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Rows) -> Sequence[Any] | npt.NDArray[Any]:
        """The values of a batch."""

    def gather(self, rows: Rows) -> "Column":
        """A column of these rows."""
        raise NotImplementedError

    @cached_property
    def hashes(self) -> Hashes:
        """A hash for each row, equal where the values are, and the same on every machine."""
        return hash_strings(pa.array([repr(value) for value in self.take(np.arange(len(self)))], pa.large_string()))


@dataclass(eq=False)
class Numbers(Column):
    """Numbers, or arrays of one shape, which become a tensor with no work for each sample.

    Args:
        array: A NumPy array whose first axis is the rows.

    Examples:
        >>> Numbers(np.zeros((100, 4), np.float32))
    """

    array: npt.NDArray[Any]

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Rows) -> npt.NDArray[Any]:
        return self.array[rows]

    def gather(self, rows: Rows) -> "Numbers":
        return Numbers(self.array[rows])

    @cached_property
    def hashes(self) -> Hashes:
        if self.array.ndim == 1 and self.array.dtype.kind in "biu":
            return keyed(self.array, 0)
        content = np.ascontiguousarray(self.array)
        kind = pa.binary(content.nbytes // max(1, len(content)))
        return hash_strings(pa.Array.from_buffers(kind, len(content), [None, pa.py_buffer(content)]))


class ClassIndices(Numbers):
    """Kept compact, and given as int64."""

    def take(self, rows: Rows) -> Rows:
        return self.array[rows].astype(np.int64)


@dataclass(eq=False)
class Values(Column):
    """Text, numbers or lists. As the label column, they are encoded for you.

    Args:
        array: An Arrow array, or a list or NumPy array to make one of.

    Examples:
        >>> Values(["ant", "bee"])
    """

    array: Arrow

    def __post_init__(self) -> None:
        if not isinstance(self.array, Arrow):
            self.array = pa.array(self.array)
        if isinstance(self.array, pa.ChunkedArray) and self.array.num_chunks == 1:
            self.array = self.array.chunk(0)

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Rows) -> list[Any]:
        if isinstance(self.array, pa.ChunkedArray):
            # Arrow's own take would first join all the chunks.
            return [self.array[row].as_py() for row in rows.tolist()]
        values: list[Any] = self.array.take(rows).to_pylist()
        return values

    def gather(self, rows: Rows) -> "Values":
        return type(self)(self.array.take(rows))

    @cached_property
    def hashes(self) -> Hashes:
        return super().hashes if pa.types.is_nested(self.array.type) else hash_strings(as_text(self.array))


class JsonValues(Values):
    """Values of no one type or shape, kept as JSON text.

    Args:
        array: An Arrow array of JSON documents.

    Examples:
        >>> JsonValues(pa.array(['{"site": 3}', "[1, 2]"]))
    """

    def take(self, rows: Rows) -> list[Any]:
        return [text and json.loads(text) for text in super().take(rows)]


class Tensors(Values):
    """Nested lists of numbers, which are given as arrays."""

    def take(self, rows: Rows) -> list[Any]:
        return [self._array(self.array[row : row + 1]) for row in rows.tolist()]

    @staticmethod
    def _array(row: Arrow) -> npt.NDArray[Any]:
        values, sizes = pa.chunked_array(row).combine_chunks(), [1]
        values = getattr(values, "storage", values)
        while pa.types.is_nested(values.type):
            values = values.flatten()
            sizes.append(len(values))
        return np.array(values).reshape([inner // max(outer, 1) for outer, inner in pairwise(sizes)])


@dataclass(eq=False)
class Conversations(Column):
    """Each row's turns, as they are written."""

    written: Values

    def __len__(self) -> int:
        return len(self.written)

    def take(self, rows: Rows) -> list[Any]:
        return self.written.take(rows)

    def gather(self, rows: Rows) -> "Conversations":
        return Conversations(self.written.gather(rows))

    @cached_property
    def hashes(self) -> Hashes:
        return self.written.hashes


@dataclass(eq=False)
class MultiHot(Column):
    """Several classes to a row, which become a row of zeros and ones.

    Args:
        bounds: Row `i` has the classes `indices[bounds[i] : bounds[i + 1]]`.
        indices: The classes of all rows, end to end.
        width: The number of classes.

    Examples:
        >>> MultiHot(np.array([0, 2, 3]), np.array([0, 2, 1]), 3)
    """

    bounds: Rows
    indices: Rows
    width: int

    @classmethod
    def of_flags(cls, flags: npt.NDArray[Any]) -> "MultiHot":
        return cls(np.append(0, np.count_nonzero(flags, axis=1).cumsum()), flags.nonzero()[1], flags.shape[1])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def take(self, rows: Rows) -> npt.NDArray[np.float32]:
        hot = np.zeros((len(rows), self.width), np.float32)
        for out, row in zip(hot, rows.tolist(), strict=True):
            out[self.indices[self.bounds[row] : self.bounds[row + 1]]] = 1
        return hot

    @cached_property
    def hashes(self) -> Hashes:
        sums = np.append(np.uint64(0), keyed(self.indices, 0).cumsum())
        return sums[self.bounds[1:]] - sums[self.bounds[:-1]]


@dataclass(eq=False)
class Items(Column):
    """What the user's code makes when it is asked for `source[row]`: a column that yields fields.

    Args:
        source: Anything with a length and items, such as a torch dataset.
        title: What to call it in messages.
        namer: Says where a row's item comes from.
        classes: The names that the labels within the items index.
        whole: Whether an item is the whole sample. If not, it is a dict of fields that join the table's own.
        function: The user's function that makes them, if other splits may have the same one.

    Examples:
        >>> Table({"id": numbered("train/", len(dataset)), "the item": Items(dataset, "my dataset", whole=True)})
    """

    source: Any
    title: str
    namer: Callable[[int], str] | None = None
    classes: Sequence[str] | None = None
    whole: bool = False
    function: Callable[..., Any] | None = None

    def __len__(self) -> int:
        return len(self.source)

    def take(self, rows: Rows) -> list[Any]:
        return [self.source[row] for row in rows.tolist()]

    def name(self, row: int) -> str:
        return self.namer(row) if self.namer else f"{self.title}, item {row}"


def is_text(array: Arrow) -> bool:
    return array.type in (pa.string(), pa.large_string(), pa.string_view())


def without_dictionary(array: Arrow) -> Arrow:
    """The values themselves, of a column that pandas wrote as categories."""
    return array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array


def as_text(array: Arrow) -> Arrow:
    return array if array.type in (pa.string(), pa.binary(), pa.large_binary()) else array.cast(pa.large_string())
