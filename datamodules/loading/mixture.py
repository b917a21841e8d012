"""Several datasets as one, each keeping its own transforms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from datamodules.errors import DataError
from datamodules.fields import IMAGE, LABEL
from datamodules.images.cache import PixelCache
from datamodules.loading.images import Problems
from datamodules.loading.samples import Request, Samples
from datamodules.loading.workspace import Workspace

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

    def _load(self, request: Request, workspace: Workspace) -> tuple[list[Any], Problems]:
        numbers, indices = self.table.take(PART, request.indices), self.table.take(INDEX, request.indices)
        samples = list(self._fields(request, {}, without=(INDEX, LABEL)))
        problems: Problems = {}
        for number in np.unique(numbers).tolist():
            slots = np.flatnonzero(numbers == number)
            loaded = self.parts[number].load(Request(indices[slots], request.seeds[slots]), workspace)
            for at, (slot, sample) in enumerate(zip(slots.tolist(), loaded.samples, strict=True)):
                if failure := loaded.failures.get(at):
                    problems[slot] = f"module {number}", DataError(failure.message)
                else:
                    samples[slot] = {**as_fields(sample), **samples[slot]}
        return samples, problems


def as_fields(sample: Any) -> Mapping[str, Any]:
    if isinstance(sample, Mapping):
        return sample
    return dict(zip((IMAGE, LABEL), sample, strict=False)) if isinstance(sample, tuple | list) else {IMAGE: sample}
