"""Tar shards, local or remote."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datamodules.modules.base import DataModule, given_splits
from datamodules.sources.naming import ColumnMap
from datamodules.sources.tar.shards import SUFFIXES, index_shards, read_shards
from datamodules.system.storage import Found, Locations, find_files
from datamodules.table import Table


@dataclass(eq=False, repr=False)
class WebDatasetDataModule(DataModule):
    """Each split is a path or URL, a list, a glob or a brace pattern. Shards are indexed once, so they have a length.

    `columns` maps a field to its members' suffix, or to "json.<key>". `storage_options` go to fsspec.
    """

    train: Locations | None = None
    val: Locations | None = None
    test: Locations | None = None
    predict: Locations | None = None
    columns: ColumnMap | None = None
    _: KW_ONLY
    storage_options: Mapping[str, Any] | None = None

    def prepare_data(self) -> None:
        for shards in () if self._catalogue else self._shards().values():
            index_shards(shards.files, self.columns)

    def read(self) -> dict[str, Table]:
        return {split: read_shards(*each, split, self.columns, self.skipped) for split, each in self._shards().items()}

    def _shards(self) -> dict[str, Found]:
        return {split: find_files(each, SUFFIXES, self.storage_options) for split, each in given_splits(self).items()}
