"""PASCAL VOC's XML files, one for each image. Coordinates are taken as they are written."""

import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from datamodules.errors import DataError
from datamodules.labels import sorted_names
from datamodules.sources import archives, listing
from datamodules.sources.image_sets import lists_of_splits
from datamodules.sources.naming import is_image_name
from datamodules.sources.objects.annotations import Annotations, Classes, ObjectList
from datamodules.sources.objects.label_files import read_once, table_of
from datamodules.sources.text import ENCODING, read_text
from datamodules.system.files import nfc
from datamodules.system.progress import track
from datamodules.table import Table
from datamodules.table.objects import Flag
from datamodules.table.skipped import Skipped

_SIDES = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class Voc:
    """The `images` and XML `files` below `root`, by stem. With a `list` of stems, it has only those."""

    root: Path
    images: Mapping[str, str]
    files: Mapping[str, str]
    list: Path | None = None

    def read(self, skipped: Skipped) -> Table:
        title, stems = str(self.list or self.root), sorted({*self.images, *self.files})
        if self.list:
            stems = [
                *dict.fromkeys(
                    nfc(line.strip()) for line in read_text(self.list, ENCODING).splitlines() if line.strip()
                )
            ]
        for stem in stems:
            if stem not in self.images:
                skipped.reject(stem, f"{self.files.get(stem) or f'{title} lists {stem!r}, which'} has no image")
        stems = [stem for stem in stems if stem in self.images]
        files = [self.files.get(stem) for stem in stems]
        annotations = read_once(title, "voc", files, partial(_parse, files))
        return table_of(self.root, [self.images[stem] for stem in stems], annotations, title, skipped)


def voc_splits(root: Path, only: Path | None = None) -> dict[str, Voc]:
    """By the lists in ImageSets, or by `only` one. The XML files are in Annotations, or beside their images."""
    folders = {each.name.lower(): each for each in listing.subfolders(root)}
    pictures = folders.get("jpegimages") or folders.get("images") or root
    images = _by_stem(pictures, [name for name in listing.walk(pictures) if is_image_name(name)])
    notes = folders.get("annotations") or folders.get("labels") or pictures
    files = _by_stem(notes, [name for name in listing.walk(notes) if name.lower().endswith(".xml")])
    lists = {"train": only} if only else lists_of_splits(folders["imagesets"], "main") if "imagesets" in folders else {}
    return {split: Voc(root, images, files, each) for split, each in lists.items()} or {
        "train": Voc(root, images, files)
    }


def _by_stem(folder: Path, names: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if found.setdefault(nfc(os.path.splitext(name)[0]), f"{folder}/{name}") != f"{folder}/{name}":
            raise DataError(f"{folder / name} has the stem of another file there. Rename or remove one.")
    return found


def _parse(files: Sequence[str | None]) -> Annotations:
    objects, frames = ObjectList("xyxy"), np.zeros((len(files), 2), np.int64)
    numbers: dict[str, int] = {}
    for image, file in enumerate(track(files, "Reading XML files")):
        if file is None:
            continue
        try:
            with archives.file_at(file).open() as opened:
                annotation = ElementTree.parse(opened).getroot()
            if annotation is None or annotation.tag != "annotation":
                raise ValueError("it is not VOC's XML")
            frames[image] = [float(annotation.findtext(f"size/{side}") or 0) for side in ("height", "width")]
            for number, each in enumerate(annotation.findall("object"), 1):
                name, box = _object(each, number)
                flag = Flag.DIFFICULT if (each.findtext("difficult") or "").strip() == "1" else Flag.NONE
                objects.add(image, numbers.setdefault(name, len(numbers)), box, flag)
        except DefusedXmlException:
            objects.problems[image] = f"{file}: it declares entities, which are never expanded"
        except (ParseError, ValueError, LookupError) as error:
            objects.problems[image] = f"{file}: {error}"
    names = sorted_names(numbers)
    objects.labels = array("q", np.array([names.index(name) for name in numbers], np.int64)[objects.labels].tobytes())
    return objects.annotations({}, frames, Classes(names), list(map(str, files)))


def _object(element: Element, number: int) -> tuple[str, list[float]]:
    """Its own box, not that of a part such as a hand."""
    name, sides = (element.findtext("name") or "").strip(), [element.findtext(f"bndbox/{side}") for side in _SIDES]
    if not name or not all(sides):
        raise ValueError(f"object {number} lacks its name, or a side of its bndbox")
    return nfc(name), [float(side or "") for side in sides]
