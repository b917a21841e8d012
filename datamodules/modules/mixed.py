"""Several modules as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import OptionError, summarize
from datamodules.labels import sorted_names
from datamodules.loading.mixture import INDEX, PART, MixedSamples
from datamodules.loading.samples import Samples
from datamodules.modules import assembly
from datamodules.modules.base import DataModule
from datamodules.options import Options
from datamodules.sampling.order import Order
from datamodules.splits.catalogue import Catalogue
from datamodules.splits.shared import without_leaks
from datamodules.table import Numbers, Table, Values
from datamodules.table.fields import ID, ITEM, LABEL, TEXT

_PASSED_ON = tuple(
    "image_size train_transform eval_transform mask_values ignore_index prompt_dropout tokenizer label_type on_error "
    "val_split test_split split_seed stratify group_by folds fold subset".split()
)


@dataclass(eq=False, repr=False)
class MixedDataModule(DataModule):
    """Concatenates modules, or with `weights` gives each that share of a training epoch. Classes merge by name.

    Each module keeps its own transforms and splits; those given here go to the modules that set none.
    """

    modules: Sequence[DataModule]
    weights: Sequence[float] | None = None

    read_with: ClassVar[Sequence[str]] = (*DataModule.read_with, *_PASSED_ON)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.modules or not all(isinstance(module, DataModule) for module in self.modules):
            raise OptionError("modules must be a list of this package's DataModules.")
        if self.split_file or any(each.buckets for each in (self, *self.modules)):
            raise OptionError("MixedDataModule takes no buckets, and a split_file only on each of its modules.")
        for module in self.modules:
            if lost := self._lost_in_the_mixture(module):
                raise OptionError(
                    f"A mixture draws and batches the samples itself, so {lost} on one of its modules is lost."
                )
        if self.weights is not None:
            if len(self.weights) != len(self.modules) or min(self.weights) < 0 or not any(self.weights):
                raise OptionError("weights needs a number for each module, none negative and not all zero.")
            if self.sampler is not None or self.sample_weights is not None or not self.shuffle:
                raise OptionError("weights excludes sampler, sample_weights and shuffle=False.")

    def _lost_in_the_mixture(self, module: DataModule) -> str | None:
        names = ("sampler", "sample_weights", "weights", "processor", *["collate_fn"] * (self.collate_fn is None))
        skips_alone = module.on_error == "skip" != self.on_error
        return next((name for name in names if getattr(module, name, None) is not None), "on_error" * skips_alone)

    @cached_property
    def _parts(self) -> list[DataModule]:
        return [self._part(module) for module in self.modules]

    def _option_changed(self, name: str) -> None:
        super()._option_changed(name)
        if self._catalogue is None:
            vars(self).pop("_parts", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_parts"}

    def prepare_data(self) -> None:
        for part in self._parts:
            part.prepare_data()

    def _part(self, module: DataModule) -> DataModule:
        unset = (name for name in _PASSED_ON if getattr(module, name) == getattr(Options, name))
        part = module.with_options(as_tuple=None, rename=None, **{name: getattr(self, name) for name in unset})
        part.skipped.quiet = True  # the mixture reports them, under its own ids
        return part

    def _read_catalogue(self) -> Catalogue:
        for number, part in enumerate(self._parts):
            part._trained_classes = None
            part._adopt(part._read_catalogue())
            for id, message in part.skipped.items():
                self.skipped.reject(f"{number}/{id}", message)
            if part.streams:
                raise OptionError("MixedDataModule cannot mix a stream, whose length is unknown.")
        agreed = without_leaks([(part.tables, part.group_by) for part in self._parts], self.group_by)
        for part, tables in zip(self._parts, agreed, strict=True):
            if part.tables["predict"] is part.tables.get("test"):
                tables["predict"] = tables["test"]
            part._adopt(Catalogue(tables))
        lists = [list(part.classes) for part in self._parts if part.classes is not None]
        if lists and any(part.classes is None and ITEM in part.tables["predict"].columns for part in self._parts):
            raise OptionError("Classes merge by name, but a dataset has none. List them in its module's classes=.")
        merged = next(iter(lists), None) if all(each == lists[0] for each in lists) else sorted_names(chain(*lists))
        if self._given_classes and (unlisted := set(merged or ()) - set(self._given_classes)):
            raise OptionError(
                f"classes= lacks {summarize(sorted(unlisted))}. To leave classes out, set it on the modules."
            )
        return Catalogue(self._merged(self._given_classes or merged))

    def _merged(self, classes: Sequence[str] | None) -> dict[str, Table]:
        by_split: dict[str, dict[int, Table]] = {}
        for number, part in enumerate(self._parts):
            part._use_classes(classes)
            for split, table in part.tables.items():
                by_split.setdefault(split, {})[number] = table
        return {split: _concatenated(tables, classes) for split, tables in by_split.items()}

    def _samples(self, split: str, table: Table) -> Samples:
        for part in self._parts:
            part._use_classes(table.classes)
        parts = {number: part.dataset(split) for number, part in enumerate(self._parts) if split in part.tables}
        # The modules have dealt with the text already.
        shaping = assembly.shaping(self, table.with_column(TEXT, table.columns[ID]), split, None)
        return MixedSamples(table, replace(shaping, prompt_dropout=0.0, tokenizer=None), parts)

    def _order(self, split: str, dataset: Samples) -> Order:
        order = super()._order(split, dataset)
        if self.weights is None or split != "train":
            return order
        numbers = dataset.table.take(PART)
        return replace(order, weights=np.array(self.weights, float)[numbers] / np.bincount(numbers)[numbers])

    def _image_tables(self) -> list[Table]:
        return [table for part in self._parts for table in part._image_tables()]


def _concatenated(tables: Mapping[int, Table], classes: Sequence[str] | None) -> Table:
    sizes = [len(table) for table in tables.values()]
    ids = [pc.binary_join_element_wise(str(number), pa.array(table.take(ID)), "/") for number, table in tables.items()]
    columns: dict[str, Any] = {
        ID: Values(pa.concat_arrays(ids)),
        PART: Numbers(np.repeat(list(tables), sizes)),
        INDEX: Numbers(np.concatenate([np.arange(size) for size in sizes])),
    }
    labels = [each for table in tables.values() if (each := table.class_indices) is not None]
    if len(labels) == len(tables):
        columns[LABEL] = Numbers(np.concatenate(labels))
    return Table(columns, classes)
