"""Parallel folders whose files are matched by stem, and captions that lie beside their images."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from datamodules.errors import DataError, some
from datamodules.fields import (
    CONDITIONING,
    ID,
    IMAGE,
    IMAGE_FIELDS,
    MASK,
    TEXT,
    composed,
    conventional,
    is_image_name,
    plain,
)
from datamodules.progress import track
from datamodules.skipped import Skipped
from datamodules.sources import listing
from datamodules.sources.text import read_text
from datamodules.table import Column, Table, Values

_FOLDERS = {
    IMAGE: "images image imgs img jpegimages target targets",
    CONDITIONING: "conditioning_images conditioning_image conditioning source sources",
    MASK: "masks mask segmentationclass segmentations",
    TEXT: "prompts prompt captions caption texts text",
}
_TEXT_SUFFIXES = (".txt", ".caption", ".json")
_PARTNER_ENDING = re.compile(r"[._-](mask|seg|gt|segmentation)$", re.IGNORECASE)


def read_pairs(
    root: Path, folders: Mapping[str, str | None] | None, encoding: str, skipped: Skipped
) -> dict[str, Table]:
    """Splits may be above the parallel folders, as in `train/images`, or within them, as in `images/train`."""
    outer = listing.split_folders(root, lambda folder: True) if not _find_folders(root, folders).get(IMAGE) else {}
    layouts = {split: _find_folders(folder, folders) or {IMAGE: folder} for split, folder in outer.items()}
    if not layouts:
        found = _find_folders(root, folders) or {IMAGE: root}
        inner = {field: listing.split_folders(folder, lambda folder: False) for field, folder in found.items()}
        layouts = {
            split: {field: each[split] for field, each in inner.items() if split in each}
            for split in inner.get(IMAGE, ())
        } or {"train": found}
    tables = {}
    for split, layout in layouts.items():
        missing = [name for field, name in (folders or {}).items() if name and field not in layout]
        if IMAGE not in layout or (missing and split in ("train", "val")):
            present = [each.name for each in listing.subfolders(outer.get(split, root))]
            raise DataError(
                f"{outer.get(split, root)} has no folder {some(missing or ['images'])}, only {some(present)}."
            )
        tables[split] = _match(root, layout, encoding, skipped, beside=TEXT not in (folders or {}))
    if all(len(table.columns) == 2 for table in tables.values()):
        raise DataError(
            f"The images in {root} have no partners. Add masks/, conditioning_images/ or prompts/ beside images/, or "
            'a .txt file beside each image; or name your folders, as in folders={"image": "photos", "mask": "labels"}.'
        )
    if "test" in tables and len(tables["test"].columns) == 2 and "predict" not in tables:
        tables["predict"] = tables.pop("test")
    return tables


def _find_folders(parent: Path, given: Mapping[str, str | None] | None) -> dict[str, Path]:
    present = {plain(folder.name): folder for folder in listing.subfolders(parent)}
    found = {field: parent / name for field, name in (given or {}).items() if name and (parent / name).is_dir()}
    for field, names in _FOLDERS.items():
        candidates = [
            present[name] for name in names.split() if name in present and present[name] not in found.values()
        ]
        if candidates and field not in (given or {}):
            found[field] = candidates[0]
    return found


def _match(root: Path, layout: dict[str, Path], encoding: str, skipped: Skipped, beside: bool) -> Table:
    by_stem = {field: _by_stem(root, folder, field) for field, folder in layout.items()}
    images = by_stem[IMAGE]
    if (
        beside
        and TEXT not in layout
        and (captions := _by_stem(root, layout[IMAGE], TEXT, _TEXT_SUFFIXES[:2])).keys() & images
    ):
        by_stem[TEXT] = {stem: name for stem, name in captions.items() if stem in images}
    complete = dict.fromkeys(images)
    for field, names in by_stem.items():
        names = by_stem[field] = {
            stem if stem in images else _PARTNER_ENDING.sub("", stem): name for stem, name in names.items()
        }
        for stem in sorted(images.keys() - names.keys()):
            skipped.reject(images[stem], f"{root / images[stem]} has no {field} in {layout.get(field, layout[IMAGE])}")
            complete.pop(stem, None)
        for stem in sorted(names.keys() - images.keys()):
            skipped.reject(names[stem], f"{root / names[stem]} has no image in {layout[IMAGE]}")

    columns: dict[str, Column] = {ID: listing.ids(images[stem] for stem in complete)}
    for field, names in by_stem.items():
        ordered = [names[stem] for stem in complete]
        if field in IMAGE_FIELDS:
            columns[field] = listing.files(root, ordered)
        else:
            texts = [
                prompt_text(read_text(root / name, encoding), name) for name in track(ordered, f"Reading {field} files")
            ]
            columns[field] = Values(pa.array(texts, pa.large_string()))
    return Table(columns)


def _by_stem(root: Path, folder: Path, field: str, suffixes: tuple[str, ...] = _TEXT_SUFFIXES) -> dict[str, str]:
    found: dict[str, str] = {}
    prefix = os.path.relpath(folder, root)
    for name in listing.walk(folder):
        if listing.is_picture(folder, name) if field in IMAGE_FIELDS else name.lower().endswith(suffixes):
            stem = os.path.splitext(composed(name))[0]
            stem = os.path.splitext(stem)[0] if is_image_name(stem) and field != IMAGE else stem  # "1.png.txt"
            path = os.path.normpath(os.path.join(prefix, name))
            if found.setdefault(stem, path) != path:
                raise DataError(f"{root / found[stem]} and {root / path} have the same stem. Rename or remove one.")
    return found


def prompt_text(content: str, where: str) -> str:
    """Plain text without its final line end, or the "text" of a JSON object."""
    try:
        value = json.loads(content) if content.lstrip().startswith("{") or where.endswith(".json") else None
    except (ValueError, RecursionError) as error:
        if where.endswith(".json"):
            raise DataError(f"{where} is not valid JSON: {error}.") from None
        value = None  # "{red|blue} circle" is a prompt
    if value is None:
        return content.removesuffix("\n").removesuffix("\r")
    texts = [each for key, each in value.items() if conventional(key) == TEXT] if isinstance(value, dict) else [value]
    if not texts or not isinstance(texts[0], str):
        raise DataError(f'{where} is JSON without a "text" string.')
    return texts[0]
