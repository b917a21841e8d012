"""Data that is in Python already."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from datamodules import assembly
from datamodules.base import DataModule, given_splits
from datamodules.fields import ID, ITEM
from datamodules.images.passes import Form
from datamodules.images.recognise import flatten, known_name
from datamodules.images.usual import Usual, is_followable
from datamodules.loading.samples import Samples
from datamodules.sources.objects import read_object, tuple_fields
from datamodules.table import Stream, Table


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

    def read(self) -> dict[str, Table | Stream]:
        transformed = any(each is not None for each in (self.train_transform, self.eval_transform, self.image_size))
        return {
            split: read_object(given, split, transformed, self.shuffle_buffer)
            for split, given in given_splits(self).items()
        }

    def usual(self, table: Table) -> Usual | None:
        return Usual() if self.image_size is not None else None

    def _samples(self, split: str, table: Table) -> Samples:
        given = given_splits(self)
        structure = None if ITEM in table.columns else tuple_fields(given.get(split, next(iter(given.values()))))
        shaping = replace(assembly.shaping(self, table, split, structure), with_id=ID in (self.as_tuple or ()))
        transform = self._transform(split, table)
        if transform is None and split != "train" and is_followable(self.train_transform):
            transform = Usual().without_chance(self.train_transform)
        wants_pil = any(known_name(step) in ("ToTensor", "PILToTensor") for step in flatten(transform))
        starts_with_pil = wants_pil and known_name(next(flatten(transform))) != "ToPILImage"
        return assembly.samples(
            self, table, shaping, transform, self._usual_size(table), Form.PIL if starts_with_pil else Form.BYTES
        )
