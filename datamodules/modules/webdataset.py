"""Tar shards, local or remote."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datamodules.modules.tabular import Tabular
from datamodules.sources.naming import ColumnMap
from datamodules.sources.tar.shards import SUFFIXES, index_shards, is_packed, read_shards
from datamodules.system.storage import Found, Locations, find_files
from datamodules.table import Table
from datamodules.table.split import Role


@dataclass(eq=False, repr=False)
class WebDatasetDataModule(Tabular):
    """Tar shards, local or remote. Each is indexed once, so the data has a length, shuffles freely and resumes.

    Args:
        train: The shards for training: a path or URL, a list, a glob or a brace pattern.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction.
        columns: The suffix of each field's members, or "json.<key>", where the suffix does not tell.
        filters: Conditions that a row must meet, in pyarrow's form, such as [("score", ">", 0.3)].
        box_format: Of the boxes, if there are any: "xyxy", "xywh", "cxcywh" or "yolo".
        split_values: The split that each value of the split column means, if its name does not tell.
        pattern: Where fields are in the name of each image, as in "{label}/*".
        storage_options: For fsspec.

    Examples:
        >>> data = WebDatasetDataModule("shards/train-{000..127}.tar", "shards/val-*.tar")
    """

    train: Locations | None = None
    val: Mapping[str, Locations] | Locations | None = None
    test: Mapping[str, Locations] | Locations | None = None
    predict: Locations | None = None
    columns: ColumnMap | None = None
    _: KW_ONLY
    pattern: str | None = None
    storage_options: Mapping[str, Any] | None = None

    def prepare_data(self) -> None:
        """Index the shards, unless several ranks are about to share that work."""
        if not self.is_set_up and not self.has_several_ranks:
            for shards in self._shards().values():
                index_shards(shards.files, self.selection())

    def read(self) -> dict[str, Table]:
        shards = self._shards()
        tables = {
            split: read_shards(files, folder, Role.of(split).value, self.selection(), self.skipped)
            for split, (files, folder) in shards.items()
        }
        for split, given in self.given_splits().items():
            self.check_one_split(split, given, shards[split].files, tables[split])
        # `pack` has split its shards already, whatever their records say.
        is_split = "train" in shards and "split" not in tables["train"].columns and is_packed(shards["train"].files[0])
        return tables if is_split and not self.reads_boxes else self.finished(tables)

    def _shards(self) -> dict[str, Found]:
        return {split: find_files(each, SUFFIXES, self.storage_options) for split, each in self.given_splits().items()}
