"""Images listed in a file."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datamodules.errors import DataError
from datamodules.modules.base import DataModule, given_splits
from datamodules.sources import listing
from datamodules.sources.manifest.reader import SUFFIXES, Manifest
from datamodules.sources.manifest.split_column import own_splits
from datamodules.sources.text import ENCODING
from datamodules.system.files import PathLike
from datamodules.system.storage import Locations, find_files
from datamodules.table import Table


@dataclass(eq=False, repr=False)
class ManifestDataModule(DataModule):
    """Reads `path, label` lines, CSV, TSV, JSON, JSON Lines, COCO's captions or Parquet.

    Paths start from `root`, or else from the manifest's folder. `columns` maps a field to the column that holds it.
    `storage_options` go to fsspec, for Parquet behind a URL.
    """

    train: Locations | None = None
    val: Locations | None = None
    test: Locations | None = None
    predict: Locations | None = None
    root: PathLike | None = None
    columns: Mapping[str, Any] | None = None
    _: KW_ONLY
    encoding: str = ENCODING
    storage_options: Mapping[str, Any] | None = None

    def prepare_data(self) -> None:
        """Index large manifests, so that the ranks need not."""
        if not self._catalogue:
            for split, given in given_splits(self).items():
                self._manifest(split, given).index()

    def read(self) -> dict[str, Table]:
        given = given_splits(self)
        tables = {split: self._manifest(split, each).read(self.skipped) for split, each in given.items()}
        if "train" not in tables or (self.columns or {}).get("split", "") is None:
            return tables
        own = own_splits(tables.pop("train"))
        if twice := [split for split in own if given.get(split, self.train) != self.train]:
            raise DataError(
                f"The split column of {self.train} has {twice[0]} rows, but {twice[0]}= names other data. "
                f'Leave {twice[0]}= out, or set columns={{"split": None}} to use all the rows for training.'
            )
        return tables | own

    def _manifest(self, split: str, given: Locations) -> Manifest:
        root = None if self.root is None else listing.existing_folder(self.root)
        return Manifest(*find_files(given, SUFFIXES, self.storage_options), split, root, self.columns, self.encoding)
