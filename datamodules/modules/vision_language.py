"""Images and prompts, through a `transformers` processor."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from datamodules.errors import OptionError
from datamodules.modules.manifest import ManifestDataModule
from datamodules.sources.huggingface.datasets import read_dataset
from datamodules.sources.selection import Selection
from datamodules.sources.tar.shards import SUFFIXES, index_shards, read_shards
from datamodules.system.files import absolute
from datamodules.system.storage import find_files
from datamodules.table import Table
from datamodules.table.fields import TEXT
from datamodules.table.split import Role


@dataclass(eq=False, repr=False)
class VisionLanguageDataModule(ManifestDataModule):
    """Conversations, questions or captions with their images, as a `transformers` model takes them.

    Args:
        train: The data for training: what ManifestDataModule takes, tar shards, or a Hugging Face Dataset.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction.
        root: The folder or archive that paths start from. None is the manifest's own.
        columns: The column of each field whose name does not tell, or None to leave a field unset.
        filters: Conditions that a row must meet, in pyarrow's form, such as [("score", ">", 0.3)].
        box_format: Of the boxes, if there are any: "xyxy", "xywh", "cxcywh" or "yolo".
        split_values: The split that each value of the split column means, if its name does not tell.
        pattern: Where fields are in each image's path, as in "{label}/*".
        encoding: Of a manifest that is text.
        storage_options: For fsspec, where Parquet is behind a URL.
        prompts: Those for every image, or the name of the column that has each image's own.

    Examples:
        >>> data = VisionLanguageDataModule(predict="photos.csv", processor=processor, prompts=["What is this?"])
    """

    _: KW_ONLY
    prompts: str | Sequence[str] | None = None

    def read(self) -> dict[str, Table]:
        if self.processor is None:
            raise OptionError("VisionLanguageDataModule needs a processor, or the name of one.")
        return super().read()

    def selection(self) -> Selection:
        selection = super().selection()
        if isinstance(self.prompts, str) and self.prompts.rstrip().endswith((".", "?", ":")):
            raise OptionError(
                f"A lone string in prompts names a column. For one prompt, write prompts={[self.prompts]}."
            )
        if isinstance(self.prompts, str):
            return replace(selection, columns={**selection.columns, TEXT: self.prompts})
        writes_answers = self.encoder is not None and self.encoder.writes_answers
        learns_captions = selection.learns_captions and self.prompts is None
        return replace(
            selection, prompts=self.prompts, captions_are_answers=writes_answers, learns_captions=learns_captions
        )

    def text_is_prompt(self) -> bool:
        return self.prompts is not None or super().text_is_prompt()

    def index_split(self, split: str, given: Any) -> None:
        if _are_shards(given):
            if not self.has_several_ranks:  # which share that work
                index_shards(find_files(given, SUFFIXES, self.storage_options).files, self.selection())
        elif not _is_dataset(given):
            super().index_split(split, given)

    def read_split(self, split: str, given: Any) -> Table:
        role, root = Role.of(split).value, None if self.root is None else absolute(self.root)
        if _are_shards(given):
            files, folder = find_files(given, SUFFIXES, self.storage_options)
            table = read_shards(files, folder, role, self.selection(), self.skipped)
            self.check_one_split(split, given, files, table)
            return table
        if not _is_dataset(given):
            return super().read_split(split, given)
        if isinstance(given, Mapping) or not hasattr(given, "__len__"):
            raise OptionError(f"Give a {type(given).__name__} to HuggingFaceDataModule, which takes a processor too.")
        return read_dataset(given, role, self.selection(), root, self.skipped)


def _is_dataset(given: Any) -> bool:
    return type(given).__module__.startswith("datasets.")


def _are_shards(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else given
    return isinstance(first, str | os.PathLike) and os.fspath(first).lower().endswith(SUFFIXES)
