"""Samples that the user's own code makes: the items of a torch dataset, or what a `loader=` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image
from torchvision.transforms import v2
from torchvision.tv_tensors import TVTensor

from datamodules.errors import OptionError
from datamodules.kernel.passes import Form
from datamodules.loading.images import Problems
from datamodules.loading.samples import Request, Samples
from datamodules.sources.naming import conventional
from datamodules.system.seeding import random_states_kept, reseed
from datamodules.table import Items, Table
from datamodules.table.fields import FIELDS, IMAGE, LABEL
from datamodules.transforms.pairs import changes_only_colour
from datamodules.transforms.pipeline import Pipeline
from datamodules.transforms.recognise import flatten
from datamodules.workers.workspace import Workspace


@dataclass(frozen=True, eq=False, repr=False)
class ItemSamples(Samples):
    """`relabel` gives our index for each of the items' own class indices, where the two differ."""

    transform: Any
    relabel: Sequence[int] | None = None

    @property
    def user_code(self) -> list[str]:
        return [self._items[1].title, *super().user_code]

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        """For PIL images, and for anything else."""
        forms = () if self.transform is None else (Form.PIL, Form.BYTES)
        return tuple(Pipeline.of(self.transform, (), takes=form) for form in forms)

    def warm_up(self) -> None:
        for pipeline in self.pipelines:
            pipeline.recipes[IMAGE].warm_up()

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
                samples[slot] = self._transformed(self._relabelled(items.source[row]), seed)
            except OptionError:
                raise
            except Exception as error:
                problems[slot] = items.name(row), error
        if name == FIELDS:
            known = self._fields(request, {}, without=(FIELDS,))
            samples = [{**values, **(item or {})} for values, item in zip(known, samples, strict=True)]
        return samples, problems

    def _relabelled(self, item: Any) -> Any:
        key = None if self.relabel is None else _key_of(item, LABEL)
        return item if key is None or self.relabel is None else _with(item, key, self.relabel[item[key]])

    def _transformed(self, item: Any, seed: int) -> Any:
        """With the transform applied to a dict's image, a tuple's first member, or else the item itself."""
        if self.transform is None:
            return item
        if not isinstance(item, Mapping | tuple | list):
            return self._image(item, seed)
        if (key := _key_of(item, IMAGE)) is None:
            raise OptionError(f"The transform finds no image among {list(item)}. Use sample_transform.")
        others = [item[each] for each in (item if isinstance(item, Mapping) else range(len(item))) if each != key]
        steps = list(flatten(self.transform))
        if any(_is_partner(each, item[key]) for each in others) and not all(map(changes_only_colour, steps)):
            typed = all(isinstance(each, TVTensor) for each in others if _is_partner(each, item[key]))
            if not typed or not all(isinstance(step, v2.Transform) for step in steps):
                raise OptionError(
                    "The transform would move the image but not its mask, boxes or second image. Use sample_transform, "
                    "or give those as torchvision's tv_tensors, with v2 transforms."
                )
            return v2.Compose(steps)(item)
        return _with(item, key, self._image(item[key], seed))

    def _image(self, image: Any, seed: int) -> Any:
        pipeline = self.pipelines[0 if isinstance(image, Image.Image) else 1]
        return pipeline.go_on({IMAGE: pipeline.recipes[IMAGE].head(image, seed)}, seed)[IMAGE]


def _key_of(item: Any, field: str) -> Any:
    if isinstance(item, Mapping):
        return next((key for key in item if isinstance(key, str) and conventional(key) == field), None)
    place = (IMAGE, LABEL).index(field)
    return place if isinstance(item, tuple | list) and place < len(item) else None


def _with(item: Any, key: Any, value: Any) -> Any:
    if isinstance(item, Mapping):
        return {**item, key: value}
    members = [*item[:key], value, *item[key + 1 :]]
    return item._make(members) if hasattr(item, "_make") else type(item)(members)


def _is_partner(value: Any, image: Any) -> bool:
    """Whether a value lies on the image's own pixels."""
    if isinstance(value, Mapping):
        return any(_is_partner(each, image) for each in value.values())
    return isinstance(value, TVTensor) or bool(_planes(value) & _planes(image))


def _planes(value: Any) -> set[tuple[int, ...]]:
    """The height and width that a value may have, with its channels first or last."""
    shape = tuple(value.size[::-1] if isinstance(value, Image.Image) else getattr(value, "shape", ()))
    return {shape[-2:], shape[:2]} if len(shape) in (2, 3) else set()


def gives_pil_images(table: Table) -> bool:
    """Whether the usual recipes suit what the user's code makes of the table's first row."""
    column = table.columns.get(FIELDS)
    with random_states_kept():
        return isinstance(column, Items) and isinstance(column.source[0].get(IMAGE), Image.Image)
