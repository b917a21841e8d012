"""Images in a folder for each class."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from datamodules.errors import OptionError
from datamodules.modules.base import DataModule
from datamodules.modules.reading import CLASSES
from datamodules.sources import archives, listing
from datamodules.sources.folder import Accepts, read_by_pattern, read_folder, read_folders
from datamodules.sources.manifest.in_memory import is_in_memory
from datamodules.sources.manifest.reader import Manifest
from datamodules.sources.paired import with_captions_beside
from datamodules.sources.split_column import with_own_splits
from datamodules.sources.text import ENCODING
from datamodules.system.files import PathLike, absolute
from datamodules.table import Table
from datamodules.table.fields import IMAGE, LABEL, TEXT
from datamodules.table.split import Role, Split


@dataclass(init=False, eq=False, repr=False)
class _Rooted:
    root: PathLike | None = None  # in a base of its own so that it comes before `classes`, which every module has


@dataclass(eq=False, repr=False)
class ImageFolderDataModule(DataModule, _Rooted):
    """Reads `root/<class>/…`, `root/{train,val,test}/<class>/…`, or a flat folder without labels.

    Args:
        root: The folder, or a zip or tar archive.
        classes: The class folders to use, in the order of their indices. None takes all, sorted.
        train: In place of `root`: a folder or archive of classes, or a manifest.
        val: The same for validation, or a dict of them by name.
        test: The same for testing, or a dict of them by name.
        predict: The same for prediction.
        columns: For the splits that are manifests, as in ManifestDataModule.
        pattern: Where the fields are in a path below `root`, as in "{split}/{label}.*.jpg".
        split_values: The split that each value of the pattern's `{split}` means, if its name does not tell.
        extensions: The suffixes of the files to use.
        is_valid_file: Says whether to use a file, given its path.
        ignore: The names of folders or label files, beside the splits or the classes, to leave out.

    Examples:
        >>> data = ImageFolderDataModule("photos", batch_size=64, image_size=224)
        >>> images, labels = next(iter(data.train_dataloader()))
    """

    classes: Sequence[str] | None = CLASSES
    _: KW_ONLY
    train: Any = None
    val: Any = None
    test: Any = None
    predict: Any = None
    columns: Mapping[str, Any] | None = None
    pattern: str | None = None
    split_values: Mapping[Any, str] | None = None
    extensions: str | Sequence[str] | None = None
    is_valid_file: Callable[[str], bool] | None = None
    ignore: Sequence[str] = ()

    def read(self) -> dict[str, Table]:
        given = self.given_splits()
        if (self.root is None) == (not given):
            raise OptionError(
                "root has no value. Give it one, or in its place train, val, test or predict."
                if not given
                else "Give a root, or train, val, test and predict in its place; not both."
            )
        if self.split_values and "{split}" not in str(self.pattern):
            raise OptionError("split_values needs a pattern with {split} in it.")
        if given and "{split}" in str(self.pattern):
            raise OptionError("A pattern with {split} in it needs root= in place of train=, val= and test=.")
        places = (
            {"": self.root}
            if self.root is not None
            else {split: each for split, each in given.items() if _is_folder(each)}
        )
        roots = {
            split: listing.unwrapped(listing.existing_folder(each), [self.pattern], split)
            for split, each in places.items()
        }
        for outer, inner in permutations(roots, 2):
            if roots[inner] != roots[outer] and roots[inner].is_relative_to(roots[outer]):
                below = roots[inner].relative_to(roots[outer]).parts[0]
                if below not in self.ignore:
                    raise OptionError(
                        f"{inner} lies within {outer}, which would have its images too. Set ignore={[below]}."
                    )
        manifests = {split: each for split, each in given.items() if split not in roots}
        if self.columns and not manifests:
            raise OptionError("columns has no effect on folders. Leave it out, or give a manifest for a split.")
        if self.pattern is not None and not roots:
            raise OptionError("pattern is for the splits that are folders. For manifests, use ManifestDataModule.")
        tables = self._read_folders(roots) if roots else {}
        if self.default_text is not None or f"{{{TEXT}}}" in str(self.pattern):
            tables = {
                split: with_captions_beside(each, roots.get(split) or roots.get("") or roots["test"], ENCODING)
                for split, each in tables.items()
            }
        tables |= {split: self._manifest(split, each).read(self.skipped) for split, each in manifests.items()}
        return (
            with_own_splits(tables, self.columns or {}, None, given.keys() - {"train"})
            if "train" in manifests
            else tables
        )

    def is_named_sets(self, given: Any) -> bool:
        return isinstance(given, Mapping) and not is_in_memory(given, self.columns)

    def _read_folders(self, roots: Mapping[str, Path]) -> dict[str, Table]:
        """A root under no split's name holds its own splits."""
        accepts, ignore = self._accepts(), listing.folders_to_ignore(roots.values(), self.ignore)
        if self.split_file:
            ignore.append(absolute(self.split_file).name)
        if self.pattern is not None:
            return read_by_pattern(
                roots, self.pattern, accepts, self.given_classes, ignore, self.split_values, self.skipped
            )
        if "" in roots:
            return read_folder(roots[""], accepts, self.given_classes, ignore)
        return read_folders(roots, accepts, self.given_classes, ignore)

    def _manifest(self, split: str, given: Any) -> Manifest:
        selection = self.selection_of(self.columns or {})
        return Manifest.of(
            given, Role.of(split).value, selection=selection, label_type=self.label_type, has_labels=True
        )

    def _accepts(self) -> Accepts:
        if self.extensions is not None and self.is_valid_file is not None:
            raise OptionError("extensions and is_valid_file exclude each other; give one of them.")
        if self.extensions is not None:
            given = [self.extensions] if isinstance(self.extensions, str) else self.extensions
            return partial(_has_suffix, tuple(f".{each.lower().lstrip('.')}" for each in given))
        return partial(_is_valid, self.is_valid_file) if self.is_valid_file else listing.is_picture

    def default_tuple(self, split: Split) -> tuple[str, ...] | None:
        # A split that lacks labels where training has them is a mistake, which asking for them will show.
        has_labels = any(LABEL in table.columns for table in (split.table, self.tables.get(Role.TRAIN, split.table)))
        return (
            (IMAGE, LABEL)
            if has_labels and split.role is not Role.PREDICT and TEXT not in split.table.columns
            else None
        )


def _is_folder(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | int) and archives.is_folder(absolute(str(given)))


def _has_suffix(suffixes: tuple[str, ...], root: Path, name: str) -> bool:
    return name.lower().endswith(suffixes)


def _is_valid(is_valid_file: Callable[[str], bool], root: Path, name: str) -> bool:
    return is_valid_file(str(root / name))
