"""Images in a folder for each class."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from datamodules.errors import OptionError
from datamodules.loading.items import gives_pil_images
from datamodules.modules.base import DataModule
from datamodules.sources import listing
from datamodules.sources.folder import read_folder
from datamodules.system.files import PathLike
from datamodules.table import Files, Items, Table
from datamodules.table.fields import FIELDS, IMAGE, LABEL
from datamodules.transforms.default_recipes import DefaultRecipe


@dataclass(init=False, eq=False, repr=False)
class _Rooted:
    root: PathLike  # in a base of its own so that it comes before `classes`, which every module has


@dataclass(eq=False, repr=False)
class ImageFolderDataModule(DataModule, _Rooted):
    """Reads `root/<class>/…`, `root/{train,val,test}/<class>/…`, or a flat folder for prediction.

    `classes` picks folders and orders them. `loader`, `extensions` and `is_valid_file` are as in torchvision's
    DatasetFolder.
    """

    classes: Sequence[str] | None = field(default=None, kw_only=False)
    _: KW_ONLY
    loader: Callable[[str], Any] | None = None
    extensions: str | Sequence[str] | None = None
    is_valid_file: Callable[[str], bool] | None = None

    usual_tuple: ClassVar[tuple[str, ...]] = (IMAGE, LABEL)

    def read(self) -> dict[str, Table]:
        if self.extensions is not None and self.is_valid_file is not None:
            raise OptionError("extensions and is_valid_file exclude each other; give one of them.")
        accepts = listing.is_picture
        if self.extensions is not None:
            given = [self.extensions] if isinstance(self.extensions, str) else self.extensions
            accepts = partial(_has_suffix, tuple(f".{each.lower().lstrip('.')}" for each in given))
        elif is_valid_file := self.is_valid_file:
            accepts = partial(_is_valid, is_valid_file)
        tables = read_folder(listing.existing_folder(self.root), accepts, self._given_classes)
        return {split: self._with_loader(table) for split, table in tables.items()}

    def usual(self, table: Table) -> DefaultRecipe | None:
        return DefaultRecipe() if self.loader is None or gives_pil_images(table) else None

    def _with_loader(self, table: Table) -> Table:
        files = table.columns[IMAGE]
        if self.loader is None or not isinstance(files, Files):
            return table
        return table.with_column(IMAGE, None).with_column(
            FIELDS, Items(_Loaded(files, self.loader), "loader", files.name)
        )


@dataclass(frozen=True)
class _Loaded:
    files: Files
    loader: Callable[[str], Any]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {IMAGE: self.loader(self.files.path(row))}


def _has_suffix(suffixes: tuple[str, ...], root: Path, name: str) -> bool:
    return name.lower().endswith(suffixes)


def _is_valid(is_valid_file: Callable[[str], bool], root: Path, name: str) -> bool:
    return is_valid_file(str(root / name))
