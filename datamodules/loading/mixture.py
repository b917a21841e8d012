"""Several datasets as one, each keeping its own transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from datamodules.cache.pixels import PixelCache
from datamodules.errors import DataError
from datamodules.loading.images import Canvas, Formats, Problems
from datamodules.loading.samples import Request, Samples
from datamodules.loading.shaping import Columns
from datamodules.table.fields import IMAGE, LABEL
from datamodules.workers.workspace import Workspace

PART, INDEX = "module", "index in module"


@dataclass(frozen=True, eq=False, repr=False)
class MixedSamples(Samples):
    """The table says which of the `parts` each row comes from, and its index there. Its ids are the ones that count."""

    parts: Mapping[int, Samples]

    @property
    def user_code(self) -> list[str]:
        return [*(name for part in self.parts.values() for name in part.user_code), *super().user_code]

    def using(self, cache: PixelCache | None) -> Self:
        return replace(self, parts={number: part.using(cache) for number, part in self.parts.items()})

    def warm_up(self) -> None:
        for part in self.parts.values():
            part.warm_up()

    @cached_property
    def _shared_formats(self) -> Formats | None:
        """Parts whose samples are alike draw into one tensor, which replacements a copy."""
        first, *others = ((part.formats, set(part.table.columns)) for part in self.parts.values())
        return first[0] if all(each == first for each in others) else None

    def _load(self, request: Request, workspace: Workspace) -> tuple[Columns | list[Any], Problems]:
        numbers, indices = self.table.take(PART, request.indices), self.table.take(INDEX, request.indices)
        own = self._fields(request, {}, without=(INDEX, LABEL))
        canvas = Canvas.blank(self._shared_formats, len(own), workspace) if self._shared_formats else None
        problems: Problems = {}
        shares: list[Any] = []
        for number in np.unique(numbers).tolist():
            slots = np.flatnonzero(numbers == number)
            asked = Request(indices[slots], request.seeds[slots], canvas=canvas and canvas._replace(places=slots))
            share, failures = self.parts[number].load(asked, workspace)
            shares.append(share)
            for at, failure in failures.items():
                problems[int(slots[at])] = f"module {number}", DataError(failure.message)
        order = np.argsort(np.argsort(numbers, kind="stable"))
        if canvas:
            return Columns({**canvas.values, **Columns.joined(shares, order).fields, **own.fields}, len(own)), problems
        samples = list(chain(*shares))
        return [{**as_fields(samples[at]), **fields} for at, fields in zip(order, own, strict=True)], problems


def as_fields(sample: Any) -> Mapping[str, Any]:
    if isinstance(sample, Mapping):
        return sample
    if not isinstance(sample, tuple | list):
        return {IMAGE: sample}
    return dict(zip((IMAGE, LABEL, *map(str, range(2, len(sample)))), sample, strict=False))
