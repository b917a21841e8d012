"""What the modules whose data has columns share: manifests, shards and Hugging Face's datasets."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.modules.base import DataModule
from datamodules.sources.selection import Selection
from datamodules.sources.split_column import with_own_splits
from datamodules.table import Table


@dataclass(kw_only=True, eq=False, repr=False)
class Tabular(DataModule):
    """A subclass declares `columns`, at the place that it has among its own arguments."""

    filters: Sequence[Any] | None = None
    split_values: Mapping[Any, str] | None = None

    def selection(self) -> Selection:
        columns, pattern = vars(self)["columns"], vars(self).get("pattern")
        return Selection(columns or {}, pattern, self.filters, self.stored_fields)

    def with_own_splits(self, tables: Mapping[str, Table], others: Collection[str] | None = None) -> dict[str, Table]:
        """With the rows of train that a column holds out. `others` are the splits that have other data than train."""
        others = tables.keys() - {"train"} if others is None else others
        return with_own_splits(tables, self.selection().columns, self.split_values, others)
