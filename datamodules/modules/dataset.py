"""Data that is in Python already."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from datamodules.kernel.passes import Form
from datamodules.loading.items import ItemSamples
from datamodules.loading.samples import Samples
from datamodules.modules import assembly
from datamodules.modules.base import DataModule, given_splits
from datamodules.sources.python import read_object, tuple_fields
from datamodules.table import Items, Stream, Table
from datamodules.table.fields import ID, ITEM
from datamodules.transforms.albumentations import is_albumentations
from datamodules.transforms.default_recipes import DefaultRecipe
from datamodules.transforms.derive import Given
from datamodules.transforms.recognise import flatten, known_name
from datamodules.transforms.unaugmented import without_augmentation


@dataclass(eq=False, repr=False)
class DatasetDataModule(DataModule):
    """Each split is a map-style or iterable dataset, tensors, a list, or a dict keyed 0…n-1.

    Samples keep their structure. A transform gets a dict's image, a tuple's first member, or else the whole sample.
    There is no usual recipe unless `image_size` is given.
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    _: KW_ONLY
    shuffle_buffer: int = 1000

    read_with: ClassVar[Sequence[str]] = (*DataModule.read_with, "train_transform", "eval_transform", "image_size")

    def read(self) -> dict[str, Table | Stream]:
        given = (each for each in (self.train_transform, self.eval_transform) if each is not None)
        transform: Any = next(given, None if self.image_size is None else [])
        return {
            split: read_object(data, split, transform, self.shuffle_buffer)
            for split, data in given_splits(self).items()
        }

    def usual(self, table: Table) -> DefaultRecipe | None:
        return DefaultRecipe() if self.image_size is not None else None

    def _transform(self, split: str, table: Table) -> Any:
        transform = super()._transform(split, table)
        # A training dataset may have transforms of its own, but bare pixels have none.
        other = self.train_transform if split != "train" else self.eval_transform if table.images else None
        if transform is not None or other is None:
            return transform
        given = Given.of(other)
        given.warn_of_unknown_steps()
        return given.without_chance(DefaultRecipe.centre)

    def _samples(self, split: str, table: Table) -> Samples:
        given, items = given_splits(self), table.columns.get(ITEM)
        structure = None if items is not None else tuple_fields(given.get(split, next(iter(given.values()))))
        shaping = replace(assembly.shaping(self, table, split, structure), with_id=ID in (self.as_tuple or ()))
        if isinstance(items, Items) and split != "train" and items.source is self.train:
            table = table.with_column(ITEM, replace(items, source=without_augmentation(self.train)))
        transform = self._transform(split, table)
        samples = assembly.samples(self, table, shaping, transform, self._usual_size(table), _form_for(transform))
        return replace(samples, relabel=self._relabel(items, table)) if isinstance(samples, ItemSamples) else samples

    def _relabel(self, items: Any, table: Table) -> list[int] | None:
        own, given = items.classes, self._given_classes
        own = given if given and (own is None or not set(own) & set(given)) else own  # `classes` names bare numbers
        if own is None or table.classes is None or list(table.classes[: len(own)]) == list(own):
            return None
        index = {name: number for number, name in enumerate(table.classes)}
        return [index.get(name, -1) for name in own]


def _form_for(transform: Any) -> Form:
    """The form in which a transform expects to get pixels."""
    steps = list(flatten(transform))
    names = [known_name(step) for step in steps]
    wants_pil = {"ToTensor", "PILToTensor"} & set(names) and names[0] != "ToPILImage"
    return Form.PIL if wants_pil or any(map(is_albumentations, steps)) else Form.BYTES
