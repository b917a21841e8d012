"""Parallel folders whose files are matched by stem, and captions that lie beside their images."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, summarize
from datamodules.sources import archives, listing, patterns
from datamodules.sources.image_sets import listed_splits
from datamodules.sources.naming import (
    ARRAY_SUFFIXES,
    FIELD_FOLDERS,
    MASK_ENDING,
    describe,
    is_image_name,
    normalize_name,
)
from datamodules.sources.paired_patterns import PartnerFiles, files_by_patterns
from datamodules.sources.selection import Selection
from datamodules.sources.text import prompt_text, read_text
from datamodules.system.files import nfc
from datamodules.system.progress import track
from datamodules.table import Column, Table, Values
from datamodules.table.fields import ID, IMAGE, IMAGE_FIELDS, MASK, TEXT
from datamodules.table.skipped import Skipped, raise_unless_bad_sample

log = logging.getLogger(__name__)

_TEXT_SUFFIXES = (".txt", ".caption", ".json")
_PARTNER_ENDING = re.compile(f"{MASK_ENDING}$", re.IGNORECASE)
_YOLO_LINES = re.compile(r"(\s*\d+( +([01]?\.)?\d+(e-\d+)?){4,} *(\r?\n|$))+")


def read_pairs(
    root: Path,
    encoding: str,
    skipped: Skipped,
    ignore: Collection[str],
    selection: Selection,
) -> dict[str, Table]:
    given, stored = selection.columns, selection.stored
    if not given.get(IMAGE) and (
        lead := next((name for name in selection.arrays if _is_pattern(given.get(name))), None)
    ):
        # Without images, the files of an array are what the others are joined to.
        folders = {IMAGE if field == lead else field: each for field, each in given.items() if field != IMAGE}
        tables = read_pairs(root, encoding, skipped, ignore, replace(selection, columns=folders))
        return {
            split: each.with_column(lead, each.columns[IMAGE]).with_column(IMAGE, None)
            for split, each in tables.items()
        }
    has_patterns = any(map(_is_pattern, given.values()))
    by_split = files_by_patterns(root, given, ignore) if has_patterns else _by_folders(root, given, ignore, stored)
    if list(by_split) == ["train"]:
        by_split = listed_splits(root, by_split["train"], ignore)
    tables = {split: _joined(root, files, encoding, skipped, selection) for split, files in by_split.items()}
    examples = {field: min(names.values()) for field, names in next(iter(by_split.values())).items() if names}
    log.info("Read pairs in %s, such as %s.", root, describe(examples))
    if TEXT not in given:
        _check_no_boxes(root, tables)
    if not selection.needs_text or selection.arrays:
        return tables
    if all(len(table.columns) == 2 for table in tables.values()):
        raise DataError(
            f"The images in {root} have no partners. Add masks/, conditioning_images/ or prompts/ beside images/, or "
            'a .txt file beside each image; or name your folders, as in folders={"image": "photos", "mask": "labels"}.'
        )
    if "test" in tables and len(tables["test"].columns) == 2 and "predict" not in tables:
        tables["predict"] = tables.pop("test")
    return tables


def with_captions_beside(table: Table, root: Path, encoding: str) -> Table:
    """A caption file beside an image takes the place of any text that it has. Its ids are paths from `root`."""
    files = _by_stem(root, root, TEXT, _TEXT_SUFFIXES[:2])
    texts = list(table.take(TEXT)) if TEXT in table.columns else [None] * len(table)
    for row, id in enumerate(track(table.take(ID), "Reading text files") if files else ()):
        if name := files.get(os.path.splitext(id)[0]):
            text = prompt_text(read_text(root / name, encoding), str(root / name))
            texts[row] = text if text.strip() else texts[row]
    return table.with_column(TEXT, Values(pa.array(texts, pa.large_string())))


def _is_pattern(folder: str | None) -> bool:
    return bool(folder) and patterns.is_pattern(str(folder))


def _by_folders(
    root: Path, given: Mapping[str, str | None], ignore: Collection[str], stored: Collection[str]
) -> dict[str, PartnerFiles]:
    by_split = {}
    for split, (parent, folder_of) in _folders_by_split(root, given, ignore).items():
        missing = [name for field, name in given.items() if name and field not in folder_of]
        if IMAGE not in folder_of or (missing and split in ("train", "val")):
            present = [each.name for each in listing.subfolders(parent)]
            raise DataError(f"{parent} has no folder {summarize(missing or ['images'])}, only {summarize(present)}.")
        if not any(given.values()) or (MASK in folder_of and MASK not in given):
            _check_no_other_partners(parent, folder_of, given, ignore)
        by_split[split] = _files_in(root, folder_of, given, stored)
    return by_split


def _check_no_other_partners(
    parent: Path, used: Mapping[str, Path], given: Mapping[str, str | None], ignore: Collection[str]
) -> None:
    """Another folder of pictures may be the masks that are meant. VOC's name for its own leaves no doubt."""
    if used[IMAGE] == parent or any(normalize_name(each.name) == "segmentationclass" for each in used.values()):
        return
    left_out = {name for field in given for name in FIELD_FOLDERS.get(field, ())}
    for folder in listing.subfolders(parent, ignore):
        is_unused = normalize_name(folder.name) not in left_out and not any(
            each.is_relative_to(folder) for each in used.values()
        )
        if is_unused and any(map(is_image_name, listing.walk(folder))):
            raise DataError(
                f"The pictures in {folder} would go unused. If they are the masks, set "
                f'folders={{"mask": "{folder.name}"}}. If not, leave them out with ignore={[*ignore, folder.name]}.'
            )


def _check_no_boxes(root: Path, tables: Mapping[str, Table]) -> None:
    for table in (each for each in tables.values() if TEXT in each.columns):
        texts = [text for text in table.take(TEXT, np.arange(min(len(table), 100))) if text and text.strip()]
        if texts and all(map(_YOLO_LINES.fullmatch, texts)):
            raise DataError(
                f"The text files in {root} hold numbers, as YOLO's boxes do, and would be taken for captions. "
                "Use DetectionDataModule for boxes. "
                'If they are captions, name their folder, as in folders={"image": ".", "text": "."}.'
            )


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
    found = {
        field: parent / name for field, name in (given or {}).items() if name and archives.is_folder(parent / name)
    }
    for field, names in FIELD_FOLDERS.items():
        candidates = [present[name] for name in names if name in present and present[name] not in found.values()]
        if candidates and field not in (given or {}):
            found[field] = candidates[0]
    return found


def _files_in(
    root: Path, folder_of: dict[str, Path], given: Mapping[str, str | None], stored: Collection[str]
) -> PartnerFiles:
    by_stem = {
        field: _by_stem(root, folder, field, None if field in stored else _TEXT_SUFFIXES)
        for field, folder in folder_of.items()
    }
    images = by_stem[IMAGE]
    if MASK not in folder_of and MASK not in given:
        beside = [stem for stem in images if (own := _PARTNER_ENDING.sub("", stem)) != stem and own in images]
        by_stem |= {MASK: {stem: images.pop(stem) for stem in beside}} if beside else {}
    if TEXT not in folder_of and TEXT not in given:
        captions = _by_stem(root, folder_of[IMAGE], TEXT, _TEXT_SUFFIXES[:2])
        by_stem |= (
            {TEXT: {stem: captions[stem] for stem in images if stem in captions}} if captions.keys() & images else {}
        )
    return {field: names if field == IMAGE else _by_image(names, images) for field, names in by_stem.items()}


def _by_image(partners: dict[str, str], images: dict[str, str]) -> dict[str, str]:
    """By the image's stem, from which a partner's may differ in its ending."""
    found = {stem if stem in images else _PARTNER_ENDING.sub("", stem): name for stem, name in partners.items()}
    if found.keys() & images.keys() or not partners or not images:
        return found
    # Each side may have an ending of its own, as in "7_left" and "7_labels". That counts if it pairs all of them.
    first = min(images)
    nearest = max(partners, key=lambda stem: len(listing.shared_start(first, stem)))
    shared = len(re.sub(r"[._-][^._-]*$", "", listing.shared_start(first, nearest)))
    own, theirs = first[shared:], nearest[shared:]
    renamed = {stem.removesuffix(theirs) + own: name for stem, name in partners.items()}
    has_endings = shared and all(re.fullmatch(r"([._-][A-Za-z][^/]*)?", ending) for ending in (own, theirs))
    return renamed if has_endings and renamed.keys() == images.keys() else found


def _joined(root: Path, by_stem: PartnerFiles, encoding: str, skipped: Skipped, selection: Selection) -> Table:
    images, stored = by_stem[IMAGE], selection.stored
    if not images and any(by_stem.values()):
        raise DataError(
            f"Found no images for {min(name for names in by_stem.values() for name in names.values())}. Name other "
            'kinds of file with patterns, as in folders={"image": "images/{id}.npy", "mask": "masks/{id}.png"}.'
        )
    complete = dict.fromkeys(images)
    for field, names in by_stem.items():
        if images and not names and field not in (*stored, TEXT):
            raise DataError(
                f"Found no text files for the {field}. "
                f'If it is pictures or arrays, set kinds={{"{field}": "map"}} or the like.'
            )
        if images and names and images.keys().isdisjoint(names):
            raise DataError(
                f"No {field} has the name of an image, as {min(names.values())} and {min(images.values())} show. "
                "Say what joins them, as in "
                f'folders={{"image": "left/**/{{id}}_left.png", "{field}": "fine/**/{{id}}_ids.png"}}.'
            )
        may_lack = field == TEXT and not selection.needs_text
        if not may_lack:
            for stem in sorted(images.keys() - names.keys()):
                skipped.reject(images[stem], f"{root / images[stem]} has no {field}")
                complete.pop(stem, None)
        for stem in sorted(names.keys() - images.keys()):
            skipped.reject(names[stem], f"{root / names[stem]} has no image")

    texts: dict[str, dict[str, str]] = {field: {} for field in by_stem if field not in stored}
    for field, found in texts.items():
        for stem in track([stem for stem in complete if stem in by_stem[field]], f"Reading {field} files"):
            path = root / by_stem[field][stem]
            try:
                found[stem] = prompt_text(read_text(path, encoding), str(path))
            except (DataError, OSError) as error:
                raise_unless_bad_sample(error, str(path))
                skipped.reject(images[stem], str(error).rstrip("."))
                del complete[stem]

    columns: dict[str, Column] = {ID: listing.ids(images[stem] for stem in complete)}
    for field, names in by_stem.items():
        if field in stored:
            columns[field] = listing.files(root, [names[stem] for stem in complete])
        else:
            columns[field] = Values(pa.array([texts[field].get(stem) for stem in complete], pa.large_string()))
    return Table(columns)


def _by_stem(root: Path, folder: Path, field: str, suffixes: tuple[str, ...] | None) -> dict[str, str]:
    """Without `suffixes` it takes pictures, and for a field of the user's own, arrays too."""
    arrays = () if field in IMAGE_FIELDS else ARRAY_SUFFIXES
    found: dict[str, str] = {}
    prefix = os.path.relpath(folder, root)
    for name in sorted(listing.walk(folder), key=listing.is_rare_picture):
        if name.lower().endswith(suffixes or arrays) or (not suffixes and listing.is_picture(folder, name)):
            stem = os.path.splitext(nfc(name))[0]
            stem = os.path.splitext(stem)[0] if is_image_name(stem) and field != IMAGE else stem  # "1.png.txt"
            path = os.path.normpath(os.path.join(prefix, name))
            # A depth map or a drawing may lie beside the image.
            if found.setdefault(stem, path) != path and not (
                listing.is_rare_picture(name) and is_image_name(found[stem])
            ):
                raise DataError(f"{root / found[stem]} and {root / path} have the same stem. Rename or remove one.")
    return found
