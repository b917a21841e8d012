"""YOLO's text files, a line for each box, polygon or pose, and the YAML file that says where they lie."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from datamodules.errors import DataError, summarize
from datamodules.labels import numbers_below
from datamodules.labels.classes import MAX_CLASS_INDEX
from datamodules.sources import archives, listing
from datamodules.sources.naming import CLASS_LISTS, is_image_name, split_named
from datamodules.sources.objects.annotations import Annotations, Classes, ObjectList
from datamodules.sources.objects.label_files import images_in, read_once, table_of
from datamodules.sources.text import ENCODING, read_text
from datamodules.system.files import nfc
from datamodules.system.progress import track
from datamodules.table import Table
from datamodules.table.objects import RELATIVE
from datamodules.table.skipped import Skipped

_SEEN = 2  # COCO's visibility of a keypoint that is given without one
_FOLDERS_UP = 3  # from an image, in which a list of classes may lie


@dataclass(frozen=True)
class Yolo:
    """The `images` of one split, which lie below `root`. The rest is what a YAML file may say."""

    root: Path
    images: Sequence[str]
    title: str
    names: Sequence[str] | None = None
    keypoint_shape: Sequence[int] | None = None
    mirrored: Sequence[int] | None = None

    def label_files(self) -> list[str | None]:
        return [path if archives.is_file(path := _label_path(image)) else None for image in self.images]

    def read(self, skipped: Skipped) -> Table:
        if not self.images:
            raise DataError(f"Found no images in {self.title}.")
        files = self.label_files()
        self._check_no_strays(files, skipped)
        named = self if self.names else self._named_nearby()
        purpose = named.names, named.keypoint_shape, named.mirrored
        annotations = read_once(self.title, purpose, files, partial(named.parse, files))
        return table_of(self.root, self.images, annotations, self.title, skipped)

    def _named_nearby(self) -> "Yolo":
        label = Path(_label_path(self.images[0]))
        for file in (folder / name for folder in label.parents[:_FOLDERS_UP] for name in (*CLASS_LISTS, "data.yaml")):
            if not archives.is_file(file):
                continue
            if file.suffix == ".yaml":
                return Yolo(self.root, self.images, self.title, *_settings(read_config(file), file))
            names = [line for line in read_text(file, ENCODING).splitlines() if line.strip()]
            return replace(self, names=_distinct(names, file))
        return self

    def _check_no_strays(self, files: Sequence[str | None], skipped: Skipped) -> None:
        """A label file whose image is gone, or is named otherwise, would be lost."""
        for folder in dict.fromkeys(os.path.dirname(image) for image in self.images):
            labels = Path(_label_path(f"{folder}/_")).parent
            if not archives.is_folder(labels) or not archives.is_folder(folder):
                continue
            stems = {
                os.path.splitext(name)[0] for name in listing.walk(Path(folder), deep=False) if is_image_name(name)
            }
            for name in listing.walk(labels, deep=False):
                if name.endswith(".txt") and name[:-4] not in stems and has_yolo_lines(labels / name):
                    skipped.reject(name, f"{labels / name} has no image in {folder}")

    def parse(self, files: Sequence[str | None]) -> Annotations:
        objects = ObjectList("yolo")
        for image, file in enumerate(track(files, "Reading label files")):
            for number, line in enumerate(read_text(Path(file), ENCODING).splitlines() if file else (), 1):
                try:
                    if line.strip():
                        self._add(objects, image, list(map(float, line.replace(",", " ").split())))
                except ValueError as error:
                    cause = "it is not all numbers" if "convert" in str(error) else error
                    objects.problems.setdefault(image, f"{file}, line {number}: {cause}")
        names = list(self.names or numbers_below(max(objects.labels, default=-1) + 1))
        classes = Classes(names, {name: index for index, name in enumerate(names)}, self.mirrored)
        return objects.annotations({}, np.full((len(files), 2), RELATIVE), classes, list(map(str, files)))

    def _add(self, objects: ObjectList, image: int, numbers: list[float]) -> None:
        label, *rest = numbers
        if not (label.is_integer() and 0 <= label < (len(self.names) if self.names else MAX_CLASS_INDEX)):
            known = f", as there are {len(self.names)} names" if self.names else ""
            raise ValueError(f"{label:g} is no class{known}")
        if self.keypoint_shape:
            count, width = self.keypoint_shape
            if len(rest) != 4 + count * width:
                raise ValueError(f"it has {len(numbers)} numbers, where kpt_shape asks for {5 + count * width}")
            points = np.reshape(rest[4:], (count, width))
            points = points if width == 3 else np.column_stack([points, _SEEN * (points > 0).any(axis=1)])
            objects.add(image, int(label), rest[:4], keypoints=points.ravel().tolist())
        elif len(rest) == 4:
            objects.add(image, int(label), rest)
        elif len(rest) >= 6 and not len(rest) % 2 and (max(rest) != _SEEN or min(rest) > 1):
            objects.add(image, int(label), None, segmentation=[rest])
        else:
            raise ValueError(
                f"its {len(numbers)} numbers are neither a box nor a polygon (keypoints need kpt_shape in a YAML file)"
            )


def has_yolo_lines(path: Path) -> bool:
    words = read_text(path, ENCODING, 200).lstrip().partition("\n")[0].split()
    return len(words) > 4 and all(word[0] in "-.0123456789" for word in words)


def _label_path(image: str) -> str:
    """In a "labels" in place of the last "images" in its path, if there is such a folder; else beside it."""
    stem = os.path.splitext(image)[0]
    before, images, after = stem.rpartition("/images/")
    return f"{before}/labels/{after}.txt" if images and archives.is_folder(f"{before}/labels") else f"{stem}.txt"


def _distinct(written: Sequence[object], path: Path) -> list[str]:
    names = [nfc(str(name).strip()) for name in written]
    if len(set(names)) < len(names):
        raise DataError(f"{path} names a class twice, among {summarize(names, 20)}. Give each a name of its own.")
    return names


def listed_images(path: Path, root: Path) -> list[str]:
    """A list's paths start from its own folder or from `root`. CVAT's start with a "data/" that is not there."""
    lines = [line.strip().replace("\\", "/") for line in read_text(path, ENCODING).splitlines() if line.strip()]
    for folder, prefix in ((path.parent, ""), (root, ""), (path.parent, "data/")):
        images = [os.path.normpath(os.path.join(folder, line.removeprefix(prefix))) for line in lines]
        if any(map(archives.is_file, images[:20])):
            return images
    raise DataError(f"None of the first images that {path} lists is there, such as {summarize(lines, 1)}. Set root=.")


def read_config(path: Path) -> Mapping[str, Any]:
    try:
        # Every value stays text, or the class "no" would be False.
        config = yaml.load(read_text(path, ENCODING), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML: {error}") from None
    return config if isinstance(config, dict) else {}


def _settings(config: Mapping[str, Any], path: Path) -> tuple[list[str], list[int] | None, list[int] | None]:
    """The names, the shape of the keypoints, and their mirror images."""
    try:
        names = config.get("names") or numbers_below(int(config.get("nc") or 0))
        if isinstance(names, dict):
            names = [names.get(str(index), str(index)) for index in range(max(map(int, names)) + 1)]
        shape, mirrored = (list(map(int, config.get(key) or ())) or None for key in ("kpt_shape", "flip_idx"))
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} has names, kpt_shape or flip_idx in a form that YOLO does not use: {error}.") from None
    return _distinct(names, path), shape, mirrored


def configured_splits(path: Path, root: Path | None) -> dict[str, Yolo]:
    """`root` takes the place of the file's own `path`."""
    config = read_config(path)
    given = {
        split: each for key, each in config.items() if (split := split_named(key)) and each not in ("", "null", "~")
    }
    if not given:
        raise DataError(f"{path} has no train, val or test, as YOLO's data files do.")
    # `path` is often that of another machine, and Roboflow starts each split with a "../" too many.
    folders = [root] if root else [Path(os.path.normpath(path.parent / config.get("path", ""))), path.parent]
    splits = {}
    for split, places in given.items():
        found = [_located(place, folders) for place in ([places] if isinstance(places, str) else places)]
        if split == "test" and not all(found):
            continue  # which is often listed, and seldom downloaded
        if not all(found):
            raise DataError(f"{path} has {split}: {places}, which is not in {folders[0]}. Set root= to where that is.")
        located = [each for each in found if each]
        images = [
            image
            for base, each in located
            for image in (images_in(each) if archives.is_folder(each) else listed_images(each, base))
        ]
        splits[split] = Yolo(located[0][0], images, f"{path} ({split})", *_settings(config, path))
    return splits


def _located(place: str, folders: Sequence[Path]) -> tuple[Path, Path] | None:
    for folder, written in ((folder, each) for each in (place.removeprefix("../"), place) for folder in folders):
        if archives.is_folder(path := Path(os.path.normpath(folder / written))) or archives.is_file(path):
            return folder, path
    return None
