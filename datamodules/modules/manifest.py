"""Images listed in a file."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from datamodules.errors import DataError, OptionError, summarize
from datamodules.modules.base import DataModule
from datamodules.sources import listing
from datamodules.sources.manifest.dialect import is_wordy
from datamodules.sources.manifest.reader import SUFFIXES, Manifest
from datamodules.sources.manifest.split_column import own_splits
from datamodules.sources.text import ENCODING
from datamodules.system.files import PathLike
from datamodules.system.storage import Locations, find_files
from datamodules.table import Table
from datamodules.table.fields import ID, IMAGE, KIND_BY_NAME, LABEL, TEXT
from datamodules.table.split import Role


@dataclass(eq=False, repr=False)
class ManifestDataModule(DataModule):
    """Reads `path, label` lines, CSV, TSV, JSON, JSON Lines, COCO's captions or Parquet.

    Args:
        train: The manifest for training: a file, a list, a glob or a brace pattern.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction.
        root: The folder that paths start from. None is the manifest's own.
        columns: The column of each field whose name does not tell, or None to leave a field unset. A dotted path leads
            into records, and the label may be a list of columns.
        split_values: The split that each value of the split column means, if its name does not tell.
        encoding: Of a manifest that is text.
        storage_options: For fsspec, where Parquet is behind a URL.

    Example:
        >>> data = ManifestDataModule("labels.csv", columns={"label": "species"})
    """

    train: Locations | None = None
    val: Mapping[str, Locations] | Locations | None = None
    test: Mapping[str, Locations] | Locations | None = None
    predict: Locations | None = None
    root: PathLike | None = None
    columns: Mapping[str, Any] | None = None
    _: KW_ONLY
    split_values: Mapping[Any, str] | None = None
    encoding: str = ENCODING
    storage_options: Mapping[str, Any] | None = None

    def prepare_data(self) -> None:
        """Index large manifests, so that the ranks need not."""
        if not self.is_set_up:
            for split, given in self.given_splits().items():
                self.manifest(split, given).index()

    def read(self) -> dict[str, Table]:
        given = self.given_splits()
        tables = {split: self.manifest(split, each).read(self.skipped) for split, each in given.items()}
        if "train" in tables:
            self._check_targets(tables["train"])
        if "train" not in tables or (self.columns or {}).get("split", "") is None:
            return tables
        own = own_splits(tables.pop("train"), self.split_values)
        if twice := [Role.of(split) for split, each in given.items() if Role.of(split) in own and each != self.train]:
            raise DataError(
                f"The split column of {self.train} has {twice[0]} rows, but {twice[0]}= names other data. "
                f'Leave {twice[0]}= out, or set columns={{"split": None}} to use all the rows for training.'
            )
        return tables | own

    def _check_targets(self, table: Table) -> None:
        """A label or caption under an unknown name would only pass through."""
        others = [name for name in table.columns if name not in (ID, IMAGE)]
        if self.label_type and LABEL not in table.columns:
            raise OptionError(
                f"label_type is set, but no column among {summarize(others, 20)} is the label. Name it, as in "
                f'columns={{"label": "species"}}, or several as one: columns={{"label": {others[:3]}}}.'
            )
        if TEXT in (self.columns or {}) or any(name in KIND_BY_NAME for name in others):
            return
        for name in (name for name in others if name not in (self.as_tuple or ())):
            values = table.take(name, np.arange(min(len(table), 100)))
            if 2 * sum(_is_sentence(each) for each in values) > len(values):
                raise DataError(
                    f"{self.train} has no label or text, but its column {name!r} reads like captions. "
                    f'Use it with columns={{"text": "{name}"}}, or do without: columns={{"text": None}}.'
                )

    def manifest(self, split: str, given: Locations) -> Manifest:
        """The reader of what was given for a split."""
        root = None if self.root is None else listing.existing_folder(self.root)
        files, folder = find_files(given, SUFFIXES, self.storage_options)
        return Manifest(
            files, folder, Role.of(split).value, root, self.columns, self.encoding, label_type=self.label_type
        )


def _is_sentence(value: object) -> bool:
    return isinstance(value, str) and is_wordy(" ".join(word for word in value.split() if word[0].isalpha()))
