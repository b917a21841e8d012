"""What the modules whose data has columns share: manifests, shards and Hugging Face's datasets."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datamodules.errors import DataError, OptionError, suggest, summarize
from datamodules.modules.base import DataModule
from datamodules.sources.arrow import columns_behind
from datamodules.sources.naming import split_within
from datamodules.sources.objects.annotations import BOX_FORMATS
from datamodules.sources.objects.records import with_objects
from datamodules.sources.selection import Selection
from datamodules.sources.split_column import with_own_splits
from datamodules.system.storage import File, common_folder
from datamodules.table import Table
from datamodules.table.fields import ID, IMAGE, LABEL
from datamodules.table.split import Role


@dataclass(kw_only=True, eq=False, repr=False)
class Tabular(DataModule):
    """A subclass declares `columns`, at the place that it has among its own arguments."""

    filters: Sequence[Any] | None = None
    split_values: Mapping[Any, str] | None = None
    box_format: str | None = None

    @property
    def reads_boxes(self) -> bool:
        return self.box_format is not None

    def check_options(self) -> None:
        super().check_options()
        if self.box_format not in (None, *BOX_FORMATS):
            raise OptionError(f"box_format cannot be {self.box_format!r}. {suggest(str(self.box_format), BOX_FORMATS)}")
        if "boxes" in (vars(self)["columns"] or {}) and self.box_format is None:
            raise OptionError(f"Boxes need a box_format, which is never guessed: one of {summarize(BOX_FORMATS)}.")

    def selection(self) -> Selection:
        columns = dict(vars(self)["columns"] or {})
        if self.reads_boxes and "labels" in columns:
            columns[LABEL] = columns.pop("labels")
        if self.reads_boxes and isinstance(sides := columns.get("boxes"), list | tuple):
            columns["boxes"] = " ".join(f"{{{side}}}" for side in sides)
        return replace(self.selection_of(columns), pattern=vars(self).get("pattern"), filters=self.filters)

    def check_one_split(self, split: str, given: Any, files: Sequence[File], table: Table) -> None:
        """A folder or a glob for train may take in the files of val and test too."""
        is_found = isinstance(given, str | os.PathLike) and "," not in os.fspath(given)
        if split != Role.TRAIN or not is_found or "split" in (*table.columns, *self.selection().columns):
            return
        shared = len(common_folder(min(each.title for each in files), max(each.title for each in files)))
        named = {split_within(each.title[shared:]): each.title for each in reversed(files)}
        if "train" in named and (held_out := named.get("val") or named.get("test")):
            raise DataError(
                f"train takes in {held_out} beside {named['train']}, so held-out data would be trained on. Give each "
                'split its own, as in train="train-*", val="val-*", or merge them with columns={"split": None}.'
            )

    def finished(self, tables: Mapping[str, Table], others: Collection[str] | None = None) -> dict[str, Table]:
        """With their objects, and the rows of train that a column holds out. `others` have other data than train."""
        columns = self.selection().columns
        if self.box_format is not None:
            used = {name for each in columns.values() for name in columns_behind(str(each)) if name not in columns}
            used |= {LABEL} if columns.get(LABEL, LABEL) is None else set()
            tables = {
                split: with_objects(table, self.box_format, Role.of(split).value, used - {ID, IMAGE}, self.skipped)
                for split, table in tables.items()
            }
        return with_own_splits(
            tables, columns, self.split_values, tables.keys() - {"train"} if others is None else others
        )
