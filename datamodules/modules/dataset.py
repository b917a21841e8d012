"""Data that is in Python already."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from datamodules.modules.base import DataModule
from datamodules.sources.python import is_array_like, read_object, tuple_fields
from datamodules.table import Stream, Table
from datamodules.table.split import Split
from datamodules.transforms.default_recipes import DefaultRecipe


@dataclass(eq=False, repr=False)
class DatasetDataModule(DataModule):
    """Any torch dataset, map-style or iterable; or tensors, a list, or a dict keyed 0…n-1.

    Samples keep their structure. A transform gets a dict's image, a tuple's first member, or else the whole sample.
    There is no default recipe unless `image_size` or `buckets` is given.

    Args:
        train: The data for training.
        val: For validation, or a dict of datasets by name.
        test: For testing, or a dict of datasets by name.
        predict: For prediction.
        shuffle_buffer: How many samples of an iterable dataset are mixed at a time.

    Examples:
        >>> data = DatasetDataModule((pixels, labels), image_size=32, batch_size=256)
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    _: KW_ONLY
    shuffle_buffer: int = 1000

    read_with: ClassVar[Sequence[str]] = ("train_transform", "eval_transform", "image_size", "buckets")
    shows_ids: ClassVar[bool] = False

    def read(self) -> dict[str, Table | Stream]:
        transform = self.eval_transform if self.train_transform is None else self.train_transform
        if transform is None and (self.image_size is not None or self.buckets):
            transform = []
        return {
            split: read_object(data, split, transform, self.shuffle_buffer, self.given_classes)
            for split, data in self.given_splits().items()
        }

    def is_named_sets(self, given: Any) -> bool:
        is_by_name = isinstance(given, Mapping) and all(isinstance(key, str) for key in given)
        # A dict of tensors has a field in each, unless training has no dicts.
        has_no_dicts = isinstance(self.train, tuple | torch.Tensor | np.ndarray)
        return is_by_name and (has_no_dicts or not any(map(is_array_like, given.values())))

    def default_recipe(self, table: Table) -> DefaultRecipe | None:
        return DefaultRecipe() if self.image_size is not None or self.buckets else None

    def default_tuple(self, split: Split) -> tuple[str, ...] | str | None:
        if split.table.items is not None:
            return None
        given = self.given_splits()
        return tuple_fields(given.get(split.borrowed_from or split.name, self.train))
