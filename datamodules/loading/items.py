"""Samples that the user's own code makes: the items of a torch dataset, or what a `loader=` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from datamodules.fields import FIELDS, IMAGE, IMAGE_FIELDS, conventional
from datamodules.images.pipeline import Pipeline
from datamodules.loading.images import Problems
from datamodules.loading.samples import Request, Samples
from datamodules.loading.workspace import Workspace
from datamodules.seeding import random_states_kept, reseed
from datamodules.table import Items, Table


@dataclass(frozen=True, eq=False, repr=False)
class ItemSamples(Samples):
    """There are `pipelines` for PIL images and for anything else; without them, items stay as they are."""

    pipelines: tuple[Pipeline, ...] | None

    @property
    def user_code(self) -> list[str]:
        return [self._items[1].title, *super().user_code]

    def warm_up(self) -> None:
        if self.pipelines:
            self.pipelines[0].recipes[IMAGE].warm_up()

    @property
    def _items(self) -> tuple[str, Items]:
        return next((name, column) for name, column in self.table.columns.items() if isinstance(column, Items))

    def _load(self, request: Request, workspace: Workspace) -> tuple[list[Any], Problems]:
        name, items = self._items
        samples: list[Any] = [None] * len(request.indices)
        problems: Problems = {}
        rows = self.table.rows_at(request.indices).tolist()
        for slot, (row, seed) in enumerate(zip(rows, request.seeds.tolist(), strict=True)):
            try:
                reseed(seed)
                samples[slot] = items.source[row]
                if self.pipelines:
                    samples[slot] = self._transform(samples[slot], seed, whole=True)
            except Exception as error:
                problems[slot] = items.name(row), error
        if name == FIELDS:
            known = self._fields(request, {}, without=(FIELDS,))
            samples = [{**values, **(item or {})} for values, item in zip(known, samples, strict=True)]
        return samples, problems

    def _transform(self, item: Any, seed: int, whole: bool) -> Any:
        """Transform the image in an item: a dict's by its key, a tuple's first member, or else the item itself."""
        if whole and isinstance(item, Mapping):
            keys = {conventional(key): key for key in reversed(list(item)) if isinstance(key, str)}
            if IMAGE not in keys:
                raise KeyError(f"the transform finds no image among {list(item)}; use sample_transform")
            if any(field in keys for field in IMAGE_FIELDS[1:]):
                raise KeyError("the transform would leave the image's partner behind; use sample_transform")
            return {**item, keys[IMAGE]: self._transform(item[keys[IMAGE]], seed, False)}
        if whole and isinstance(item, tuple | list):
            members = [self._transform(item[0], seed, False), *item[1:]]
            return item._make(members) if hasattr(item, "_make") else type(item)(members)
        assert self.pipelines
        pipeline = self.pipelines[0 if isinstance(item, Image.Image) else 1]
        return pipeline.go_on({IMAGE: pipeline.recipes[IMAGE].head(item, seed)}, seed)[IMAGE]


def gives_pil_images(table: Table) -> bool:
    """Whether the usual recipes suit what the user's code makes of the table's first row."""
    column = table.columns.get(FIELDS)
    with random_states_kept():
        return isinstance(column, Items) and isinstance(column.source[0].get(IMAGE), Image.Image)
