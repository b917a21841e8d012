"""Some samples, held field by field, and the structure that makes a sample of each row again."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from datamodules.table.columns import Rows
from datamodules.table.fields import IMAGE, LABEL


class Structure(NamedTuple):
    """What holds a sample's fields: a dict, a kind of tuple with so many members, or None for a bare value."""

    container: type | None = dict
    length: int = 0

    @classmethod
    def of(cls, samples: Sequence[Any]) -> "Structure":
        first = samples[0]
        if all(isinstance(each, Mapping) for each in samples):
            return cls()
        is_vector = isinstance(first, list) and all(isinstance(each, Number) for each in first)
        if equally_long(samples) and not is_vector:
            return cls(type(first) if hasattr(first, "_make") else tuple, len(first))
        return cls(None, 1)

    def build(self, fields: dict[Any, Any]) -> Any:
        """A batch in this structure. Fields that collation has added come last."""
        if self.container is dict:
            return fields
        members = tuple(fields.values())
        if self.container is tuple or len(members) > self.length:
            return members
        return members[0] if self.container is None else self.container(*members)


def member_names(count: int) -> tuple[str, ...]:
    """The fields that a tuple's members stand for."""
    return (IMAGE, LABEL, *map(str, range(2, count)))[:count]


def as_fields(sample: Any) -> Mapping[Any, Any]:
    if isinstance(sample, Mapping):
        return sample
    members = sample if isinstance(sample, tuple | list) else (sample,)
    return dict(zip(member_names(len(members)), members, strict=True))


def equally_long(values: Sequence[Any]) -> bool:
    return all(isinstance(each, tuple | list) and len(each) == len(values[0]) > 0 for each in values)


class SampleViews(list[Any]):
    """One sample's views of a field, which are collated view by view."""


class SampleImages(list[Any]):
    """The images of a sample that may have any number. They stay a list, however many the others have."""


class ViewColumn:
    """A field that is held as a batch's tensor for each view. A sample's value is the list of its own views."""

    def __init__(self, views: list[torch.Tensor]) -> None:
        self.views = views

    def __len__(self) -> int:
        return len(self.views[0])

    def __getitem__(self, slot: int) -> SampleViews:
        return SampleViews(view[slot] for view in self.views)


class Columns:
    """Made of fields or of samples, it gives the other when asked. So a batch needs no object for each sample."""

    def __init__(self, count: int) -> None:
        self._count = count

    @classmethod
    def of_fields(cls, fields: dict[Any, Any], count: int) -> "Columns":
        columns = cls(count)
        columns.fields, columns.structure = fields, Structure()
        return columns

    @classmethod
    def of_samples(cls, samples: Sequence[Any]) -> "Columns":
        columns = cls(len(samples))
        columns.samples = list(samples)
        return columns

    @classmethod
    def joined(cls, parts: Sequence["Columns"], slots: Sequence[Rows]) -> "Columns":
        """The samples of all the parts, in the order of their slots."""
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(slots))
        if any(part.has_samples or part.fields.keys() != parts[0].fields.keys() for part in parts):
            samples = [sample for part in parts for sample in part.samples]
            return cls.of_samples([samples[at] for at in order.tolist()])
        fields = {name: _joined(name, [part.fields[name] for part in parts], order) for name in parts[0].fields}
        return cls.of_fields(fields, len(order))

    def __len__(self) -> int:
        return self._count

    @property
    def has_samples(self) -> bool:
        return "samples" in vars(self)

    @cached_property
    def structure(self) -> Structure:
        return Structure.of(self.samples)

    @cached_property
    def fields(self) -> dict[Any, Any]:
        if self.structure.container is None:
            return {IMAGE: self.samples}
        if self.structure.container is not dict:
            return dict(zip(member_names(self.structure.length), zip(*self.samples, strict=True), strict=True))
        keys = dict.fromkeys(key for sample in self.samples for key in sample)
        return {key: [sample.get(key) for sample in self.samples] for key in keys}

    @cached_property
    def samples(self) -> list[Any]:
        fields = {name: _per_sample(name, values) for name, values in self.fields.items()}
        return [{name: values[slot] for name, values in fields.items()} for slot in range(self._count)]

    def take(self, slots: Rows) -> "Columns":
        return self if len(slots) == self._count else Columns.of_samples([self.samples[at] for at in slots.tolist()])

    def with_fields(self, fields: dict[Any, Any]) -> "Columns":
        """As dicts, with these fields added, or in place of their own."""
        if not self.has_samples:
            return Columns.of_fields(self.fields | fields, self._count)
        added = Columns.of_fields(fields, self._count).samples
        return Columns.of_samples([{**as_fields(own), **more} for own, more in zip(self.samples, added, strict=True)])


def _joined(name: str, pieces: list[Any], order: Rows) -> Any:
    first = pieces[0]
    if all(
        isinstance(each, np.ndarray) and (each.dtype, each.shape[1:]) == (first.dtype, first.shape[1:])
        for each in pieces
    ):
        return np.concatenate(pieces)[order]
    values = [value for each in pieces for value in _per_sample(name, each)]
    return [values[at] for at in order.tolist()]


def _per_sample(name: str, values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    is_class = name == LABEL and values.ndim == 1 and values.dtype == np.int64
    return values.tolist() if is_class else torch.from_numpy(values)
