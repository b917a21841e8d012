"""Telling the format and the splits of a file or folder of objects."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from datamodules.errors import DataError, summarize
from datamodules.sources import archives, listing
from datamodules.sources.naming import is_image_name, split_named, split_within
from datamodules.sources.objects.coco import read_coco
from datamodules.sources.objects.label_files import images_in
from datamodules.sources.objects.voc import voc_splits
from datamodules.sources.objects.yolo import Yolo, configured_splits, listed_images, read_config
from datamodules.sources.text import ENCODING, read_text
from datamodules.table import Table
from datamodules.table.skipped import Skipped

Reader = Callable[[Skipped], Table]
ALL = ""  # in place of a split, for data that has none of its own
_START = 1 << 16  # characters of a JSON file, in which one of COCO's keys shows


def find_splits(path: Path, root: Path | None, targets: Collection[str]) -> dict[str, Reader]:
    """A reader for each split that lies there."""
    if archives.is_folder(path):
        return _in_folder(listing.unwrapped(path), root, targets)
    if not archives.is_file(path):
        raise DataError(f"Found no file or folder at {path}. Check the path.")
    suffix = path.suffix.lower()
    if suffix == ".json":
        return {ALL: partial(read_coco, path, root)}
    if suffix in (".yaml", ".yml"):
        return {split: each.read for split, each in configured_splits(path, root).items()}
    if sets := next((each for each in path.parents if each.name.lower() == "imagesets"), None):
        return {ALL: voc_splits(root or sets.parent, path)["train"].read}
    if suffix == ".txt":
        return {ALL: Yolo(root or path.parent, listed_images(path, root or path.parent), str(path)).read}
    raise DataError(
        f"{path} is not COCO's JSON, or YOLO's YAML. For a table of boxes, use ManifestDataModule with box_format=."
    )


def _in_folder(folder: Path, root: Path | None, targets: Collection[str]) -> dict[str, Reader]:
    inner = {each.name.lower(): each for each in listing.subfolders(folder)}
    files = [
        each / name for each in (folder, inner.get("annotations")) if each for name in listing.walk(each, deep=False)
    ]
    configs = [each for each in files if each.suffix.lower() in (".yaml", ".yml") and "names" in read_config(each)]
    cocos = _for_the_task([each for each in files if each.suffix.lower() == ".json" and _is_coco(each)], targets)
    has_xml = any(each.suffix.lower() == ".xml" for each in files) or "imagesets" in inner
    if len(configs) + bool(cocos) + has_xml > 1:
        others = f", or {folder}'s ImageSets/Main/train.txt" if has_xml else ""
        raise DataError(f"{folder} has objects in several forms. Give one of {summarize([*configs, *cocos])}{others}.")
    if configs:
        return find_splits(configs[0], root, targets)
    if cocos:
        return {split: partial(read_coco, path, root) for split, path in _by_split(cocos).items()}
    if has_xml:
        return {split if each.list else ALL: each.read for split, each in voc_splits(folder).items()}
    lists = [
        each
        for each in files
        if each.suffix == ".txt"
        and split_named(each.stem)
        and is_image_name(read_text(each, ENCODING, 4096).strip().partition("\n")[0].strip())
    ]
    if lists:
        return {split: find_splits(path, root, targets)[ALL] for split, path in _by_split(lists, alone=False).items()}
    if "images" not in inner and (outer := listing.split_folders(folder, lambda each: True, ())):
        listing.check_the_rest(folder, outer.values(), ())
        return {split: _only(_in_folder(each, root, targets), each) for split, each in outer.items()}
    images = inner.get("images", folder)
    splits = listing.split_folders(images, lambda each: True, ())
    if splits:
        listing.check_the_rest(images, splits.values(), ())
    return {split: _without_a_config(folder, each) for split, each in (splits or {ALL: images}).items()}


def _without_a_config(root: Path, images: Path) -> Reader:
    if any(name.lower().endswith(".xml") for name in listing.walk(images)):
        return voc_splits(images)["train"].read
    return Yolo(root, images_in(images), str(images)).read


def _only(readers: dict[str, Reader], folder: Path) -> Reader:
    if len(readers) > 1:
        raise DataError(f"{folder} is a split, but holds the splits {summarize(readers)}. Give that folder itself.")
    return next(iter(readers.values()))


def _is_coco(path: Path) -> bool:
    start = read_text(path, ENCODING, _START)
    return any(f'"{key}"' in start for key in ("images", "annotations", "categories")) and start.lstrip().startswith(
        "{"
    )


def _for_the_task(files: list[Path], targets: Collection[str]) -> list[Path]:
    """COCO's own folder has the files of several tasks."""
    prefixes = ("person_keypoints_", "instances_") if "keypoints" in targets else ("instances_",)
    chosen = ([each for each in files if each.name.startswith(prefix)] for prefix in prefixes)
    return next(filter(None, chosen), files)


def _by_split(files: list[Path], alone: bool = True) -> dict[str, Path]:
    """A file that is `alone` is all of the data, whatever its name."""
    if len(files) == 1 and alone:
        return {ALL: files[0]}
    splits = {split_within(each.stem) or ALL: each for each in files}
    if ALL in splits or len(splits) < len(files):
        names = [each.name for each in files]
        raise DataError(
            f"Which of {summarize(names)} in {files[0].parent} is which split? Give them as train= and val=."
        )
    return splits
