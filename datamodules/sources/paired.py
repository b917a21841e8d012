"""Parallel folders whose files are matched by stem, and captions that lie beside their images."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import pyarrow as pa

from datamodules.errors import DataError, summarize
from datamodules.sources import listing
from datamodules.sources.naming import is_image_name, normalize_name
from datamodules.sources.text import prompt_text, read_text
from datamodules.system.files import nfc
from datamodules.system.progress import track
from datamodules.table import Column, Table, Values
from datamodules.table.fields import CONDITIONING, ID, IMAGE, IMAGE_FIELDS, MASK, TEXT
from datamodules.table.skipped import Skipped, raise_unless_bad_sample

_FOLDERS = {
    IMAGE: "images image imgs img jpegimages target targets",
    CONDITIONING: "conditioning_images conditioning_image conditioning source sources",
    MASK: "masks mask segmentationclass segmentations",
    TEXT: "prompts prompt captions caption texts text",
}
_TEXT_SUFFIXES = (".txt", ".caption", ".json")
_PARTNER_ENDING = re.compile(r"[._-](mask|seg|gt|segmentation)$", re.IGNORECASE)


def read_pairs(
    root: Path, folders: Mapping[str, str | None] | None, encoding: str, skipped: Skipped, ignore: Collection[str]
) -> dict[str, Table]:
    tables = {}
    for split, (parent, folder_of) in _folders_by_split(root, folders, ignore).items():
        missing = [name for field, name in (folders or {}).items() if name and field not in folder_of]
        if IMAGE not in folder_of or (missing and split in ("train", "val")):
            present = [each.name for each in listing.subfolders(parent)]
            raise DataError(f"{parent} has no folder {summarize(missing or ['images'])}, only {summarize(present)}.")
        tables[split] = _match(root, folder_of, encoding, skipped, beside=TEXT not in (folders or {}))
    if all(len(table.columns) == 2 for table in tables.values()):
        raise DataError(
            f"The images in {root} have no partners. Add masks/, conditioning_images/ or prompts/ beside images/, or "
            'a .txt file beside each image; or name your folders, as in folders={"image": "photos", "mask": "labels"}.'
        )
    if "test" in tables and len(tables["test"].columns) == 2 and "predict" not in tables:
        tables["predict"] = tables.pop("test")
    return tables


def _folders_by_split(
    root: Path, folders: Mapping[str, str | None] | None, ignore: Collection[str]
) -> dict[str, tuple[Path, dict[str, Path]]]:
    """Each split's folder for each field. Splits may be above those, as in `train/images`, or within them."""
    found = _find_folders(root, folders)
    if found.keys() <= {IMAGE} and IMAGE not in (folders or {}) and _captions_are_in_root(root, found.get(IMAGE)):
        found = {IMAGE: root}
    elif IMAGE not in found and (outer := listing.split_folders(root, lambda folder: True, ignore)):
        listing.check_the_rest(root, outer.values(), ignore)
        return {split: (each, _find_folders(each, folders) or {IMAGE: each}) for split, each in outer.items()}
    found = found or {IMAGE: root}
    inner = {field: listing.split_folders(folder, lambda each: True, ignore) for field, folder in found.items()}
    if not inner.get(IMAGE):
        return {"train": (root, found)}
    if loose := list(filter(is_image_name, listing.walk(found[IMAGE], deep=False))):
        raise DataError(
            f"{found[IMAGE]} has split folders, but also images in no split: {summarize(loose)}. Move them."
        )
    listing.check_the_rest(found[IMAGE], inner[IMAGE].values(), ignore)
    return {
        split: (root, {field: each[split] for field, each in inner.items() if split in each}) for split in inner[IMAGE]
    }


def _captions_are_in_root(root: Path, images: Path | None) -> bool:
    if _has_captions(root):
        return True
    if images and (
        others := [each.name for each in listing.subfolders(root) if each != images and _has_captions(each)]
    ):
        raise DataError(
            f"{root} has captioned images in {summarize(others)} as well as in {images.name!r}. "
            f'Set folders={{"image": "{images.name}"}} for that folder alone, or {{"image": "."}} for all.'
        )
    return False


def _has_captions(folder: Path) -> bool:
    names = listing.walk(folder, deep=False)
    stems = {os.path.splitext(name)[0] for name in names if is_image_name(name)}
    return any(name.endswith(_TEXT_SUFFIXES[:2]) and os.path.splitext(name)[0] in stems for name in names)


def _find_folders(parent: Path, given: Mapping[str, str | None] | None) -> dict[str, Path]:
    present = {normalize_name(folder.name): folder for folder in listing.subfolders(parent)}
    found = {field: parent / name for field, name in (given or {}).items() if name and (parent / name).is_dir()}
    for field, names in _FOLDERS.items():
        candidates = [
            present[name] for name in names.split() if name in present and present[name] not in found.values()
        ]
        if candidates and field not in (given or {}):
            found[field] = candidates[0]
    return found


def _match(root: Path, folder_of: dict[str, Path], encoding: str, skipped: Skipped, beside: bool) -> Table:
    by_stem = {field: _by_stem(root, folder, field) for field, folder in folder_of.items()}
    images = by_stem[IMAGE]
    if (
        beside
        and TEXT not in folder_of
        and (captions := _by_stem(root, folder_of[IMAGE], TEXT, _TEXT_SUFFIXES[:2])).keys() & images
    ):
        by_stem[TEXT] = {stem: name for stem, name in captions.items() if stem in images}
    complete = dict.fromkeys(images)
    for field, names in by_stem.items():
        names = by_stem[field] = {
            stem if stem in images else _PARTNER_ENDING.sub("", stem): name for stem, name in names.items()
        }
        for stem in sorted(images.keys() - names.keys()):
            skipped.reject(
                images[stem], f"{root / images[stem]} has no {field} in {folder_of.get(field, folder_of[IMAGE])}"
            )
            complete.pop(stem, None)
        for stem in sorted(names.keys() - images.keys()):
            skipped.reject(names[stem], f"{root / names[stem]} has no image in {folder_of[IMAGE]}")

    texts: dict[str, dict[str, str]] = {field: {} for field in by_stem if field not in IMAGE_FIELDS}
    for field, found in texts.items():
        for stem in track(list(complete), f"Reading {field} files"):
            path = root / by_stem[field][stem]
            try:
                found[stem] = prompt_text(read_text(path, encoding), str(path))
            except (DataError, OSError) as error:
                raise_unless_bad_sample(error, str(path))
                skipped.reject(images[stem], str(error).rstrip("."))
                del complete[stem]

    columns: dict[str, Column] = {ID: listing.ids(images[stem] for stem in complete)}
    for field, names in by_stem.items():
        if field in IMAGE_FIELDS:
            columns[field] = listing.files(root, [names[stem] for stem in complete])
        else:
            columns[field] = Values(pa.array([texts[field][stem] for stem in complete], pa.large_string()))
    return Table(columns)


def _by_stem(root: Path, folder: Path, field: str, suffixes: tuple[str, ...] = _TEXT_SUFFIXES) -> dict[str, str]:
    found: dict[str, str] = {}
    prefix = os.path.relpath(folder, root)
    for name in sorted(listing.walk(folder), key=listing.is_rare_picture):
        if listing.is_picture(folder, name) if field in IMAGE_FIELDS else name.lower().endswith(suffixes):
            stem = os.path.splitext(nfc(name))[0]
            stem = os.path.splitext(stem)[0] if is_image_name(stem) and field != IMAGE else stem  # "1.png.txt"
            path = os.path.normpath(os.path.join(prefix, name))
            # A depth map or a drawing may lie beside the image.
            if found.setdefault(stem, path) != path and not (
                listing.is_rare_picture(name) and is_image_name(found[stem])
            ):
                raise DataError(f"{root / found[stem]} and {root / path} have the same stem. Rename or remove one.")
    return found
