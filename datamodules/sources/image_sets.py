"""The splits that VOC lists in its ImageSets folder."""

import logging
from collections.abc import Collection
from pathlib import Path

from datamodules.errors import DataError, summarize
from datamodules.sources import listing
from datamodules.sources.naming import (
    split_named,
)
from datamodules.sources.paired_patterns import PartnerFiles
from datamodules.sources.text import ENCODING, read_text
from datamodules.system.files import nfc
from datamodules.table.fields import IMAGE

log = logging.getLogger(__name__)


def listed_splits(root: Path, files: PartnerFiles, ignore: Collection[str]) -> dict[str, PartnerFiles]:
    """By the lists of stems that VOC keeps in ImageSets, if there are any."""
    sets = next((each for each in listing.subfolders(root, ignore) if each.name.lower() == "imagesets"), None)
    if sets is None:
        return {"train": files}
    remedy = f"To use all the images for training, set ignore={[*ignore, sets.name]}."
    if not (lists := lists_of_splits(sets, "segmentation")):
        return {"train": files}
    folder = next(iter(lists.values())).parent
    if "train" not in lists:
        raise DataError(f"{sets} lists splits, but {folder} has no train.txt. {remedy}")
    stems = {split: set(nfc(read_text(path, ENCODING)).split()) for split, path in lists.items()}
    for split, own in stems.items():
        if absent := sorted(own - files[IMAGE].keys()):
            raise DataError(f"{lists[split]} lists {summarize(absent)}, which has no image. Correct the list. {remedy}")
        if split != "train" and (twice := sorted(own & stems["train"])):
            raise DataError(
                f"{lists[split]} lists {summarize(twice)}, which is in training too. Correct the list. {remedy}"
            )
    unlisted = files[IMAGE].keys() - set().union(*stems.values())
    log.info("The splits are those that %s lists. %d images are in none.", folder, len(unlisted))
    by_split = {
        split: {field: {stem: name for stem, name in each.items() if stem in own} for field, each in files.items()}
        for split, own in stems.items()
        if own
    }
    if "test" in by_split:  # whose masks are often secret
        by_split["test"] = {field: each for field, each in by_split["test"].items() if each}
    return by_split


def lists_of_splits(sets: Path, task: str) -> dict[str, Path]:
    """The files in VOC's ImageSets for a task. There are none if one list has all, as CVAT's default.txt does."""
    inner = {each.name.lower(): each for each in listing.subfolders(sets)}
    folder = inner.get(task) or inner.get("main") or sets
    names = [name for name in listing.walk(folder, deep=False) if name.lower().endswith(".txt") and "_" not in name]
    lists = {split: folder / name for name in names if (split := split_named(name[:-4]))}
    if "train" not in lists and (both := [name for name in names if name.lower() == "trainval.txt"]):
        lists = {split: path for split, path in lists.items() if split != "val"} | {"train": folder / both[0]}
    if not lists and len(names) > 1:
        raise DataError(f"{folder} has the lists {summarize(names)}, but no train.txt. Name them after their splits.")
    return lists
