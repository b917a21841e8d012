"""Class folders: `root/<class>/…`, `root/<split>/<class>/…`, a flat folder without labels, or by a pattern."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, summarize
from datamodules.labels import check_all_trained, sorted_names
from datamodules.sources import archives, listing, patterns
from datamodules.sources.folder_evidence import check_class_folders
from datamodules.sources.naming import is_image_name, splits_meant
from datamodules.system.files import nfc
from datamodules.table import Numbers, Table, Values
from datamodules.table.fields import ID, IMAGE, LABEL
from datamodules.table.skipped import Skipped

log = logging.getLogger(__name__)

Accepts = Callable[[Path, str], bool]
_Classes = dict[str, list[str]]  # the files of each class; "" has those without one


def read_folder(
    root: Path, accepts: Accepts, classes: Sequence[str] | None, ignore: Collection[str]
) -> dict[str, Table]:
    folders = listing.split_folders(root, _holds_classes, ignore) or {"train": root}
    if folders != {"train": root}:
        listing.check_the_rest(root, folders.values(), ignore)
    return _read_classes({split: (root, folder) for split, folder in folders.items()}, accepts, classes, ignore)


def read_folders(
    roots: Mapping[str, Path], accepts: Accepts, classes: Sequence[str] | None, ignore: Collection[str]
) -> dict[str, Table]:
    """From a root for each split."""
    return _read_classes({split: (root, root) for split, root in roots.items()}, accepts, classes, ignore)


def _read_classes(
    places: Mapping[str, tuple[Path, Path]], accepts: Accepts, classes: Sequence[str] | None, ignore: Collection[str]
) -> dict[str, Table]:
    """Each split has the root that its ids start from, and the folder of its classes."""
    roots, folders = ({split: place[at] for split, place in places.items()} for at in range(2))
    found = {split: _list_classes(*place, accepts, ignore) for split, place in places.items()}
    for split, each in found.items():
        is_needed = roots[split] == folders[split] or not any(any(other.values()) for other in found.values())
        if is_needed and not any(each.values()):
            raise DataError(f"Found no images in {roots[split]}. For other kinds of file, set extensions= and loader=.")
    found = {split: each for split, each in found.items() if any(each.values()) or split == "train"}
    for split, each in found.items():
        if split != "predict":
            check_class_folders(*places[split], each, classes is not None, ignore)
    _check_val_has_labels(found, folders, ignore)
    # Competitions ship their test set without labels, at times in one folder such as "unknown".
    unlabelled = len(test := found.get("test", {})) == 1 and not test.keys() & found.get("train", test).keys()
    if unlabelled and "predict" not in found:
        found["predict"], roots["predict"], folders["predict"] = found.pop("test"), roots["test"], folders["test"]
    if "predict" in found:
        found["predict"] = {"": [name for files in found["predict"].values() for name in files]}
    names = _class_names(found, classes)
    if (
        classes is None
        and names
        and len(names) == 1
        and _holds_classes(inner := next(iter(folders.values())) / names[0])
    ):
        raise DataError(
            f"The only class would be {names[0]!r}, which holds folders of its own. Did you mean the root {inner}? "
            f"If it is one class, say so with classes=[{names[0]!r}]."
        )
    readings = (
        f"{folders[split]} as {split}, " + ("without labels" if "" in each else f"in {len(each)} class folders")
        for split, each in found.items()
    )
    log.info("Read %s.", "; ".join(readings))
    return {split: _table(roots[split], each, names) for split, each in found.items()}


def read_by_pattern(
    roots: Mapping[str, Path],
    pattern: str,
    accepts: Accepts,
    classes: Sequence[str] | None,
    ignore: Collection[str],
    split_values: Mapping[Any, str] | None,
    skipped: Skipped,
) -> dict[str, Table]:
    """`{label}` and `{split}` mean what they say, and any other field passes through as text."""
    named = patterns.sample_fields(pattern)
    found: dict[str, _Classes] = {}
    sources: dict[str, tuple[Path, dict[str, dict[str, str]]]] = {}
    for given, root in roots.items():
        fields_of = patterns.matches(root, pattern, accepts, ignore, skipped)
        written = sorted({fields.get("split", "train") for fields in fields_of.values()})
        split_of = splits_meant(written, split_values, f"The pattern's {{split}} in {root}", "write * in its place")
        for name, fields in fields_of.items():
            split = given or split_of[fields.get("split", "train")]
            label = fields[named[LABEL]] if LABEL in named and split != "predict" else ""
            found.setdefault(split, {}).setdefault(label, []).append(name)
            sources[split] = root, fields_of
    names, tables = _class_names(found, classes), {}
    for split, (root, fields_of) in sources.items():
        table, files = (
            _table(root, found[split], names),
            [name for group in _groups(found[split], names) for name in group],
        )
        for field in (field for field in named if field not in (LABEL, "split")):
            table = table.with_column(field, Values(pa.array([fields_of[name][field] for name in files])))
        tables[split] = table
    return tables


def _check_val_has_labels(found: dict[str, _Classes], folders: Mapping[str, Path], ignore: Collection[str]) -> None:
    val, train = found.get("val", {}), found.get("train", {})
    if len(val) == 1 < len(train) and "" not in val and not val.keys() & train.keys():
        raise DataError(
            f"All the images in {folders['val']} are in {next(iter(val))!r}, which train has not, so they have no "
            "labels. If a file lists those, use ManifestDataModule. Or leave them out with "
            f"ignore={[*ignore, folders['val'].name]}."
        )


def _holds_classes(folder: Path) -> bool:
    return (
        archives.is_folder(folder)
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


def _groups(found: _Classes, classes: Sequence[str] | None) -> list[list[str]]:
    return [found[""]] if "" in found else [found.get(name, []) for name in classes or ()]


def _table(root: Path, found: _Classes, classes: Sequence[str] | None) -> Table:
    groups = _groups(found, classes)
    names = [name for group in groups for name in group]
    table = Table({ID: listing.ids(names), IMAGE: listing.files(root, names)}, classes)
    labels = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    return table if "" in found else table.with_column(LABEL, Numbers(labels))
