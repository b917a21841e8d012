"""Datasets from the Hugging Face hub, from disk, or in hand."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

from datamodules.errors import OptionError, suggest, summarize
from datamodules.modules.reading import named_splits
from datamodules.modules.tabular import Tabular
from datamodules.sources.huggingface.datasets import folder_of, load, read_dataset, reject_unread_pictures
from datamodules.sources.huggingface.streams import read_stream
from datamodules.sources.naming import ColumnMap, split_named
from datamodules.table import Stream, Table
from datamodules.table.split import Role


@dataclass(eq=False, repr=False)
class HuggingFaceDataModule(Tabular):
    """A dataset of the `datasets` library. Its images are decoded by us, not by the library.

    Args:
        path: A hub name, a folder, a builder script that ends in .py, or a Dataset or DatasetDict.
        name: The dataset's configuration.
        streaming: Whether to read it as a stream, without downloading it first.
        columns: The column of each field whose name does not tell, or None to leave a field unset.
        filters: Conditions that a row must meet, in pyarrow's form, such as [("score", ">", 0.3)].
        box_format: Of the boxes, if there are any: "xyxy", "xywh", "cxcywh" or "yolo".
        split_values: The split that each value of the split column means, if its name does not tell.
        splits: The dataset's name for each of our splits, where those do not tell. val and test may be dicts of names.
        load_options: Further arguments for `load_dataset`.
        shuffle_buffer: How many samples of a stream are mixed at a time.

    Examples:
        >>> data = HuggingFaceDataModule("ethz/food101", splits={"train": "train", "test": "validation"})
    """

    path: Any
    name: str | None = None
    streaming: bool = False
    columns: ColumnMap | None = None
    _: KW_ONLY
    splits: Mapping[str, str | Mapping[str, str]] | None = None
    load_options: Mapping[str, Any] | None = None
    shuffle_buffer: int = 1000

    read_with: ClassVar[Sequence[str]] = ("shuffle",)

    def prepare_data(self) -> None:
        if not self.is_set_up and not self.streaming:
            load(self.path, self.name, False, self.load_options or {})

    def read(self) -> dict[str, Table | Stream]:
        datasets = load(self.path, self.name, self.streaming, self.load_options or {})
        folder = folder_of(self.path, self.load_options or {})
        if folder and any(each.info.builder_name == "imagefolder" for each in datasets.values()):
            reject_unread_pictures(folder, self.skipped)
        names = self._given_names(list(datasets)) if self.splits else _told_by_names(list(datasets))
        found = {split: self._read(datasets[name], Role.of(split).value, folder) for split, name in names.items()}
        tables = {split: each for split, each in found.items() if isinstance(each, Table)}
        return {split: each for split, each in found.items() if split not in tables} | self.finished(tables)

    def _read(self, dataset: Any, role: str, folder: Path | None) -> Table | Stream:
        if hasattr(dataset, "__len__"):
            return read_dataset(dataset, role, self.selection(), folder, self.skipped)
        if self.reads_boxes:
            raise OptionError("The classes of boxes cannot be counted in a stream. Set streaming=False.")
        buffer = self.shuffle_buffer if self.shuffle and role == Role.TRAIN else 0
        return read_stream(dataset, role, self.selection(), self.given_classes, self.label_type, buffer)

    def _given_names(self, present: list[str]) -> dict[str, str]:
        names = named_splits(self.splits or {}, self.is_named_sets)
        for split, name in names.items():
            if name not in present or split.partition("/")[0] not in list(Role):
                raise OptionError(f"splits cannot map {split!r} to {name!r}. {suggest(name, present)}")
        if Role.TRAIN not in names and Role.TRAIN in present and Role.TRAIN not in names.values():
            names[Role.TRAIN.value] = Role.TRAIN.value
        return names


def _told_by_names(present: list[str]) -> dict[str, str]:
    names = {ours: name for name in reversed(present) if (ours := split_named(str(name)))}
    if not names and len(present) == 1:
        return {"train": present[0]}
    if unused := [name for name in present if name not in names.values()]:
        raise OptionError(
            f"The dataset's split {summarize(unused)} would go unused. Name those that you want, as in "
            f"splits={json.dumps(names or {'train': unused[0]})}."
        )
    return names
