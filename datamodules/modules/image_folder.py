"""Images in a folder for each class."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datamodules.errors import OptionError
from datamodules.modules.base import DataModule
from datamodules.modules.reading import CLASSES
from datamodules.sources import listing
from datamodules.sources.folder import read_by_pattern, read_folder
from datamodules.system.files import PathLike
from datamodules.table import Files, Items, Table
from datamodules.table.fields import IMAGE, ITEM, LABEL
from datamodules.table.split import Role, Split


@dataclass(init=False, eq=False, repr=False)
class _Rooted:
    root: PathLike  # in a base of its own so that it comes before `classes`, which every module has


@dataclass(eq=False, repr=False)
class ImageFolderDataModule(DataModule, _Rooted):
    """Reads `root/<class>/…`, `root/{train,val,test}/<class>/…`, or a flat folder without labels.

    Args:
        root: The folder.
        classes: The class folders to use, in the order of their indices. None takes all, sorted.
        pattern: Where the fields are in a path below `root`, as in "{split}/{label}.*.jpg".
        split_values: The split that each value of the pattern's `{split}` means, if its name does not tell.
        loader: Reads a file, given its path, in place of our decoding.
        extensions: The suffixes of the files to use.
        is_valid_file: Says whether to use a file, given its path.
        ignore: The names of folders, beside the splits or the classes, to leave out.

    Example:
        >>> data = ImageFolderDataModule("photos", batch_size=64, image_size=224)
        >>> images, labels = next(iter(data.train_dataloader()))
    """

    classes: Sequence[str] | None = CLASSES
    _: KW_ONLY
    pattern: str | None = None
    split_values: Mapping[Any, str] | None = None
    loader: Callable[[str], Any] | None = None
    extensions: str | Sequence[str] | None = None
    is_valid_file: Callable[[str], bool] | None = None
    ignore: Sequence[str] = ()

    def read(self) -> dict[str, Table]:
        if self.extensions is not None and self.is_valid_file is not None:
            raise OptionError("extensions and is_valid_file exclude each other; give one of them.")
        accepts = listing.is_picture
        if self.extensions is not None:
            given = [self.extensions] if isinstance(self.extensions, str) else self.extensions
            accepts = partial(_has_suffix, tuple(f".{each.lower().lstrip('.')}" for each in given))
        elif is_valid_file := self.is_valid_file:
            accepts = partial(_is_valid, is_valid_file)
        root = listing.existing_folder(self.root)
        ignore = listing.folders_to_ignore(root, self.ignore)
        if self.split_values and "{split}" not in str(self.pattern):
            raise OptionError("split_values needs a pattern with {split} in it.")
        if self.pattern is None:
            tables = read_folder(root, accepts, self.given_classes, ignore)
        elif isinstance(self.pattern, str):
            tables = read_by_pattern(root, self.pattern, accepts, self.given_classes, ignore, self.split_values)
        else:
            raise OptionError(f"pattern must be text, not {self.pattern!r}. In YAML, put it in quotes.")
        return {split: self._with_loader(table) for split, table in tables.items()}

    def default_tuple(self, split: Split) -> tuple[str, ...] | None:
        # A split that lacks labels where training has them is a mistake, which asking for them will show.
        has_labels = any(LABEL in table.columns for table in (split.table, self.tables.get(Role.TRAIN, split.table)))
        return (IMAGE, LABEL) if has_labels and split.role is not Role.PREDICT else None

    def _with_loader(self, table: Table) -> Table:
        files = table.columns[IMAGE]
        if self.loader is None or not isinstance(files, Files):
            return table
        items = Items(_Loaded(files, self.loader), "loader", files.name, function=self.loader)
        return replace(table.with_column(IMAGE, None).with_column(ITEM, items), originals=files)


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
