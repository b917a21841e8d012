"""Class folders: `root/<class>/…`, `root/<split>/<class>/…`, or a flat folder without labels."""

import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from datamodules.errors import DataError, summarize
from datamodules.labels import check_all_trained, sorted_names
from datamodules.sources import listing
from datamodules.sources.naming import is_image_name
from datamodules.system.files import nfc
from datamodules.table import Numbers, Table
from datamodules.table.fields import ID, IMAGE, LABEL

log = logging.getLogger(__name__)

Accepts = Callable[[Path, str], bool]
_Classes = dict[str, list[str]]  # the files of each class; "" has those without one


def read_folder(
    root: Path, accepts: Accepts, classes: Sequence[str] | None, ignore: Collection[str]
) -> dict[str, Table]:
    folders = listing.split_folders(root, _holds_classes, ignore) or {"train": root}
    if folders != {"train": root}:
        listing.check_the_rest(root, folders.values(), ignore)
    found = {split: _list_classes(root, folder, accepts, ignore) for split, folder in folders.items()}
    if not any(files for each in found.values() for files in each.values()):
        raise DataError(f"Found no images in {root}. For other kinds of file, set extensions= and loader=.")
    found = {split: each for split, each in found.items() if any(each.values()) or split == "train"}
    # Competitions ship their test set without labels, at times in one folder such as "unknown".
    unlabelled = len(test := found.get("test", {})) == 1 and not test.keys() & found.get("train", test).keys()
    if unlabelled and "predict" not in found:
        found["predict"] = found.pop("test")
    if "predict" in found:
        found["predict"] = {"": [name for files in found["predict"].values() for name in files]}

    names = _class_names(found, classes)
    if classes is None and names and len(names) == 1 and _holds_classes(inner := folders.get("train", root) / names[0]):
        raise DataError(
            f"The only class would be {names[0]!r}, which holds folders of its own. Did you mean the root {inner}? "
            f"If it is one class, say so with classes=[{names[0]!r}]."
        )
    if "" in found.get("train", ()):
        log.info("%s has no class folders, so its images have no labels and come in dicts.", folders["train"])
    return {split: _table(root, each, names) for split, each in found.items()}


def _holds_classes(folder: Path) -> bool:
    return (
        folder.is_dir()
        and bool(listing.subfolders(folder))
        and not any(map(is_image_name, listing.walk(folder, deep=False)))
    )


def _list_classes(root: Path, folder: Path, accepts: Accepts, ignore: Collection[str]) -> _Classes:
    def below(each: Path) -> str:
        return "" if each == root else each.relative_to(root).as_posix()

    found: _Classes = {}
    for each in listing.subfolders(folder, ignore):
        everything = listing.walk(root, below(each))
        files = [name for name in everything if accepts(root, name)]
        # An empty folder keeps its index; one that holds only other files, such as annotations, is no class.
        if files or not everything:
            found.setdefault(nfc(each.name), []).extend(files)
        else:
            log.info("%s holds no images, so it is no class.", each)
    loose = [name for name in listing.walk(root, below(folder), deep=False) if accepts(root, name)]
    if any(found.values()):
        loose = [name for name in loose if not name.lower().endswith(".svg")]  # a chart of the data
    if loose and any(found.values()):
        raise DataError(
            f"{folder} has class folders, but also files in no class: {summarize(loose)}. "
            "Move them into a class or out of the folder, or leave them out with is_valid_file=."
        )
    return {"": loose} if loose else found


def _class_names(found: dict[str, _Classes], classes: Sequence[str] | None) -> Sequence[str] | None:
    present = {split: {name for name, files in each.items() if name and files} for split, each in found.items()}
    everywhere = set().union(*present.values())
    if classes is not None:
        absent, unlisted = set(classes) - everywhere, sorted(everywhere - set(classes))
        if absent and unlisted:
            raise DataError(
                f"classes= lacks the folder {summarize(unlisted)}, and no folder is named {summarize(sorted(absent))}."
            )
        if unlisted:
            log.info("Leaving out the folders that classes= does not list: %s.", summarize(unlisted))
        return classes
    check_all_trained(present)
    names = sorted_names((everywhere | found.get("train", {}).keys()) - {""})
    if empty := [name for name in names if name not in everywhere]:
        log.warning("The class %s has no images, but keeps its index.", summarize(empty))
    if names != sorted(names):
        log.info("Classes are ordered by their value (2 before 10), where torchvision orders them as text.")
    return names or None


def _table(root: Path, found: _Classes, classes: Sequence[str] | None) -> Table:
    groups = [found[""]] if "" in found else [found.get(name, []) for name in classes or ()]
    names = [name for group in groups for name in group]
    table = Table({ID: listing.ids(names), IMAGE: listing.files(root, names)}, classes)
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return table if "" in found else table.with_column(LABEL, Numbers(labels))
