"""Images listed in a file."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datamodules.modules.tabular import Tabular
from datamodules.sources import listing
from datamodules.sources.manifest.evidence import check_targets
from datamodules.sources.manifest.in_memory import is_in_memory
from datamodules.sources.manifest.reader import Manifest
from datamodules.sources.text import ENCODING
from datamodules.system.files import PathLike
from datamodules.table import Table
from datamodules.table.fields import TEXT
from datamodules.table.split import Role


@dataclass(eq=False, repr=False)
class ManifestDataModule(Tabular):
    """Reads `path, label` lines, CSV, TSV, JSON, JSON Lines, COCO's captions or Parquet.

    Args:
        train: The manifest for training: a file, list, glob or brace pattern, or a DataFrame, dict or list of dicts.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction.
        root: The folder or archive that paths start from. None is the manifest's own.
        columns: The column of each field whose name does not tell, or None to leave a field unset. A dotted path leads
            into records, and the label may be a list of columns.
        filters: Conditions that a row must meet, in pyarrow's form, such as [("score", ">", 0.3)].
        box_format: Of the boxes, if there are any: "xyxy", "xywh", "cxcywh" or "yolo".
        split_values: The split that each value of the split column means, if its name does not tell.
        pattern: Where fields are in each image's path, as in "{label}/*".
        encoding: Of a manifest that is text.
        storage_options: For fsspec, where Parquet is behind a URL.

    Examples:
        >>> data = ManifestDataModule("labels.csv", columns={"label": "species"})
    """

    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    root: PathLike | None = None
    columns: Mapping[str, Any] | None = None
    _: KW_ONLY
    pattern: str | None = None
    encoding: str = ENCODING
    storage_options: Mapping[str, Any] | None = None

    def prepare_data(self) -> None:
        """Index large manifests, so that the ranks need not."""
        if not self.is_set_up:
            for split, given in self.given_splits().items():
                self.index_split(split, given)

    def read(self) -> dict[str, Table]:
        given = self.given_splits()
        tables = {split: self.read_split(split, each) for split, each in given.items()}
        if "train" in tables:
            settled = [*(self.as_tuple or ()), *(self.kinds or ()), *([] if self.processor is None else [TEXT])]
            check_targets(tables["train"], "The train manifest", self.label_type, self.columns or {}, settled)
        return self.finished(tables, [split for split, each in given.items() if not _is_same(each, self.train)])

    def index_split(self, split: str, given: Any) -> None:
        """Do the slow part of reading what was given for a split."""
        self.manifest(split, given).index()

    def read_split(self, split: str, given: Any) -> Table:
        """The samples of what was given for a split."""
        manifest = self.manifest(split, given)
        table = manifest.read(self.skipped)
        self.check_one_split(split, given, manifest.files, table)
        return table

    def is_named_sets(self, given: Any) -> bool:
        return isinstance(given, Mapping) and not is_in_memory(given, self.columns)

    def manifest(self, split: str, given: Any) -> Manifest:
        """The reader of what was given for a split."""
        return Manifest.of(
            given,
            Role.of(split).value,
            self.storage_options,
            root=None if self.root is None else listing.existing_folder(self.root),
            selection=self.selection(),
            encoding=self.encoding,
            label_type=self.label_type,
            has_labels=bool(self.label_type or self.given_classes),
        )


def _is_same(first: Any, second: Any) -> bool:
    are_locations = all(
        isinstance(each, str | os.PathLike | list | tuple) and not is_in_memory(each) for each in (first, second)
    )
    return first is second or (are_locations and first == second)
