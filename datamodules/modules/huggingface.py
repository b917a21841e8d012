"""Datasets from the Hugging Face hub, from disk, or in hand."""

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from datamodules.errors import OptionError, suggest, summarize
from datamodules.loading.items import gives_pil_images
from datamodules.modules.base import DataModule
from datamodules.sources.huggingface.datasets import folder_of, load, read_dataset, reject_unread_pictures
from datamodules.sources.huggingface.streams import read_stream
from datamodules.sources.naming import ColumnMap, split_named
from datamodules.table import Stream, Table
from datamodules.transforms.default_recipes import DefaultRecipe

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class HuggingFaceDataModule(DataModule):
    """`path` is a hub name, a folder, a builder script that ends in .py, or a Dataset or DatasetDict.

    `splits` maps our splits to the dataset's, where their names do not tell. `load_options` go to `load_dataset`.
    """

    path: Any
    name: str | None = None
    streaming: bool = False
    columns: ColumnMap | None = None
    _: KW_ONLY
    splits: Mapping[str, str] | None = None
    load_options: Mapping[str, Any] | None = None
    shuffle_buffer: int = 1000

    def prepare_data(self) -> None:
        if not self._catalogue and not self.streaming:
            load(self.path, self.name, False, self.load_options or {})

    def read(self) -> dict[str, Table | Stream]:
        datasets = load(self.path, self.name, self.streaming, self.load_options or {})
        folder = folder_of(self.path, self.load_options or {})
        if folder and any(each.info.builder_name == "imagefolder" for each in datasets.values()):
            reject_unread_pictures(folder, self.skipped)
        names = self._names(list(datasets))
        return {split: self._read(datasets[name], split, folder) for split, name in names.items()}

    def usual(self, table: Table) -> DefaultRecipe | None:
        return super().usual(table) if table.images or gives_pil_images(table) else None

    def _read(self, dataset: Any, split: str, folder: Path | None) -> Table | Stream:
        if hasattr(dataset, "__len__"):
            return read_dataset(dataset, split, self.columns, folder, self.skipped)
        buffer = self.shuffle_buffer if self.shuffle and split == "train" else 0
        return read_stream(dataset, split, self.columns, self._given_classes, self.label_type, buffer)

    def _names(self, present: list[str]) -> Mapping[str, str]:
        for split, name in (self.splits or {}).items():
            if name not in present or split_named(split) != split:
                raise OptionError(f"splits cannot map {split!r} to {name!r}. {suggest(name, present)}")
        names = self.splits or {ours: name for name in reversed(present) if (ours := split_named(str(name)))}
        if not names and len(present) == 1:
            return {"train": present[0]}
        if not self.splits and (unused := [name for name in present if name not in names.values()]):
            log.warning(
                "The dataset's split %s is not used; name the ones that you want in splits=.", summarize(unused)
            )
        return names
