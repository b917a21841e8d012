"""Tar shards, local or remote."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datamodules.modules.base import DataModule
from datamodules.sources.naming import ColumnMap
from datamodules.sources.tar.shards import SUFFIXES, index_shards, read_shards
from datamodules.system.storage import Found, Locations, find_files
from datamodules.table import Table
from datamodules.table.split import Role


@dataclass(eq=False, repr=False)
class WebDatasetDataModule(DataModule):
    """Tar shards, local or remote. Each is indexed once, so the data has a length, shuffles freely and resumes.

    Args:
        train: The shards for training: a path or URL, a list, a glob or a brace pattern.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction.
        columns: The suffix of each field's members, or "json.<key>", where the suffix does not tell.
        storage_options: For fsspec.

    Example:
        >>> data = WebDatasetDataModule("shards/train-{000..127}.tar", "shards/val-*.tar")
    """

    train: Locations | None = None
    val: Mapping[str, Locations] | Locations | None = None
    test: Mapping[str, Locations] | Locations | None = None
    predict: Locations | None = None
    columns: ColumnMap | None = None
    _: KW_ONLY
    storage_options: Mapping[str, Any] | None = None

    def prepare_data(self) -> None:
        if not self.is_set_up:
            for shards in self._shards().values():
                index_shards(shards.files, self.columns)

    def read(self) -> dict[str, Table]:
        return {
            split: read_shards(files, folder, Role.of(split).value, self.columns, self.skipped)
            for split, (files, folder) in self._shards().items()
        }

    def _shards(self) -> dict[str, Found]:
        return {split: find_files(each, SUFFIXES, self.storage_options) for split, each in self.given_splits().items()}
