"""Signs that folders are not the classes that they would be taken for."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from datamodules.errors import DataError, summarize
from datamodules.sources import archives, listing
from datamodules.sources.naming import FIELD_FOLDERS, MASK_ENDING, look_like_splits, normalize_name, split_hinted
from datamodules.table.fields import CONDITIONING, IMAGE, MASK

_START_OF_A_TABLE = 1 << 16  # bytes
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".txt")
_MASK_FILE = re.compile(rf"{MASK_ENDING}\.\w+$", re.IGNORECASE | re.MULTILINE)


def check_class_folders(
    root: Path, folder: Path, files: Mapping[str, list[str]], are_named: bool, ignore: Collection[str]
) -> None:
    """`files` are those of each class in one split's `folder`, from `root`. The user may have named the classes."""
    as_classes = "{label}/**" if folder == root else "{split}/{label}/**"
    if not are_named:
        _check_names(folder, [name for name in files if name])
    if not are_named and folder == root and "" not in files:
        _check_no_label_file(root, files, ignore)
    for name, own in files.items():
        paths = "\n".join(own)
        inside = set(re.findall(rf"^(?:[^/\n]+/){{{as_classes.count('/')}}}([^/\n]+)/", paths, re.MULTILINE))
        held_out = sorted(each for each in inside if split_hinted(each) not in (None, "train"))
        if held_out and folder == root:
            raise DataError(
                f"{folder / name} holds {summarize(held_out)}, which would be trained on. Set "
                f'pattern="{{label}}/{{split}}/**" if the classes hold the splits, or pattern="{as_classes}" if not.'
            )
        if not are_named and len(again := inside & files.keys() - {name}) > 1:
            raise DataError(
                f"{folder / name} would be a class, but holds the classes {summarize(sorted(again))} once more. "
                f'Leave it out with ignore={[*ignore, name]}, or keep it with pattern="{as_classes}".'
            )
        if _MASK_FILE.search(paths) and (masks := _masks_among(own)):
            raise DataError(
                f"{root / masks[0]} looks like the mask of an image beside it, but would be a sample. Use "
                f"PairedImageDataModule for the masks, leave them out with is_valid_file=, or keep them with "
                f'pattern="{as_classes}".'
            )


def _check_names(folder: Path, names: list[str]) -> None:
    if look_like_splits(names):
        train = next(name for name in names if split_hinted(name) == "train")
        hinted = [name for name in names if split_hinted(name)]
        raise DataError(
            f"{summarize(hinted)} in {folder} look like splits, but would be classes. Say where "
            f'the labels are, as in pattern="{train}/{{label}}.*.*" for cat.0.jpg, '
            f"or keep them with classes={names[:20]}."
        )
    fields = {field for field, known in FIELD_FOLDERS.items() for name in names if normalize_name(name) in known}
    if IMAGE in fields and fields & {MASK, CONDITIONING}:
        raise DataError(
            f"{summarize(names)} in {folder} look like images and their partners, but would be classes. "
            f"Use PairedImageDataModule, or keep them with classes={names[:20]}."
        )


def _check_no_label_file(root: Path, files: Mapping[str, list[str]], ignore: Collection[str]) -> None:
    """A table beside the folders that names their images may give those other labels, or hold some out."""
    tables = [name for name in listing.walk(root, deep=False) if name not in ignore and name.lower().endswith(_TABLES)]
    names = [(path.rpartition("/")[2], label) for label, own in files.items() for path in own] if tables else []
    # A short stem, such as a number, could be any cell.
    class_of = dict(names) | {stem: label for name, label in names if len(stem := name.rpartition(".")[0]) > 5}
    for table in tables:
        with archives.file_at(root / table).open() as file:
            lines = file.read(_START_OF_A_TABLE).decode(errors="replace").splitlines()
        if any(_says_otherwise(re.findall(r"[\w.()-]+", line), class_of) for line in lines):
            raise DataError(
                f"{root / table} names images in the folders beside it, so it may have their labels or splits. "
                f"Read it with ManifestDataModule, or take the folders for classes with ignore={[*ignore, table]}."
            )


def _says_otherwise(words: list[str], class_of: Mapping[str, str]) -> bool:
    """Whether a line names an image, and with it a split, or anything but its folder's class."""
    image = next((word for word in words if word in class_of), None)
    return image is not None and not set(words) <= {image, *class_of[image].split()}


def _masks_among(names: list[str]) -> list[str]:
    stems = {name.rpartition(".")[0] for name in names}
    return [name for name in names if (match := _MASK_FILE.search(name)) and name[: match.start()] in stems]
