"""COCO's JSON: boxes, polygons, RLE, keypoints and crowds."""

import json
from array import array
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, summarize
from datamodules.sources import archives
from datamodules.sources.arrow import to_arrow
from datamodules.sources.index import indexed
from datamodules.sources.manifest import paths as manifest_paths
from datamodules.sources.naming import is_background, mirrored_keypoints
from datamodules.sources.objects.annotations import Annotations, Classes, ObjectList
from datamodules.sources.objects.label_files import IMAGE_ID
from datamodules.sources.text import ENCODING, read_text
from datamodules.system.files import nfc
from datamodules.table import Files, Table, Values, unique_ids
from datamodules.table.fields import ID, IMAGE
from datamodules.table.objects import Flag
from datamodules.table.skipped import Skipped

_SMALL = 1 << 20  # bytes; a smaller file is read anew each time


def read_coco(path: Path, root: Path | None, skipped: Skipped) -> Table:
    file, parse = archives.file_at(path), partial(_parse, path)
    annotations = parse() if file.size < _SMALL else Annotations(*indexed(file, "objects", parse))
    for message in json.loads(annotations.objects.schema.metadata[b"strays"]):
        skipped.reject(message, message)
    written = manifest_paths.tidy(annotations.images["path"], root or path.parent, str(path))
    split = path.stem.rpartition("_")[2]
    near = [
        *manifest_paths.likely_folders(path),
        *(path.parent.parent / each for each in ("images", "", f"{split}2017")),
    ]
    folder, paths = manifest_paths.locate(written, [root, root / split] if root else near, bare=False)
    files = Files(str(folder), paths, str(path))
    manifest_paths.check_some_exist(files)
    columns = {ID: unique_ids(paths), IMAGE: archives.in_place(files), IMAGE_ID: Values(annotations.images[IMAGE_ID])}
    return annotations.added_to(Table(columns), str(path), skipped)


class _Parser:
    """Takes each annotation as it is parsed. As Python's objects, train2017's would take gigabytes."""

    def __init__(self) -> None:
        self.objects = ObjectList("xywh")
        self.images: dict[str, int] = {}  # a number for each id, in the order that they come up
        self.categories: dict[str, int] = {}
        self.ids: list[object] = []  # of the annotations
        self.problems: dict[int, str] = {}

    def __call__(self, record: dict[str, Any]) -> Any:
        if "image_id" not in record or "category_id" not in record:
            return record
        image = self.images.setdefault(str(record["image_id"]), len(self.images))
        category = self.categories.setdefault(str(record["category_id"]), len(self.categories))
        flag = (
            Flag.CROWD
            if record.get("iscrowd") in (1, "1")
            else Flag.DIFFICULT
            if record.get("ignore") == 1
            else Flag.NONE
        )
        try:
            parts = record.get("area"), record.get("segmentation"), record.get("keypoints")
            self.objects.add(image, category, record.get("bbox"), flag, *parts)
            self.ids.append(record.get("id"))
        except ValueError as error:
            self.problems.setdefault(image, f"annotation {record.get('id')}: {error}")
        return None


def _parse(path: Path) -> Annotations:
    parser = _Parser()
    try:
        document = json.loads(read_text(path, ENCODING), object_hook=parser)
        images, categories = document["images"], document.get("categories") or []
        ids, names = [each["id"] for each in images], [each["file_name"] for each in images]
        frames = np.array([(each.get("height") or 0, each.get("width") or 0) for each in images], np.float64)
        others = [each for each in document.get("annotations") or () if each is not None]
        classes, label_of = _classes(categories, parser.categories, path)
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    except DataError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise DataError(f"{path} is not COCO's JSON of images, annotations and categories ({error!r}).") from None
    if others:
        raise DataError(f"{path} has annotations with no image_id or category_id, such as {others[0]!r:.100}.")
    row_of = {str(id): row for row, id in enumerate(ids)}
    if not ids or len(row_of) < len(ids):
        raise DataError(f"{path} has no images, or two with one id. Give each an id of its own.")

    objects, strays = parser.objects, []
    rows = np.array([row_of.get(id, -1) for id in parser.images], np.int64)
    owners = rows[np.asarray(objects.images)]
    labels = np.array([label_of.get(id, -1) for id in parser.categories], np.int64)[np.asarray(objects.labels)]
    objects.problems |= {int(rows[image]): f"{path}, {problem}" for image, problem in parser.problems.items()}
    image_ids, category_ids = list(parser.images), list(parser.categories)
    for at in np.flatnonzero((owners < 0) | (labels < 0)).tolist():
        record = f"{path}, annotation {parser.ids[at]}"
        if owners[at] < 0:
            strays.append(f"{record}: there is no image with the id {image_ids[objects.images[at]]}")
        else:
            problem = f"{record}: there is no category with the id {category_ids[objects.labels[at]]}"
            objects.problems.setdefault(int(owners[at]), problem)
    objects.images, objects.labels = array("q", owners.tobytes()), array("q", labels.tobytes())
    columns = {"path": pa.array(map(str, names), pa.string()), IMAGE_ID: _ids(ids)}
    places = [f"{path}, image {id}" for id in ids]
    read = objects.annotations(columns, frames.astype(np.int64), classes, places)
    return read._replace(objects=read.objects.replace_schema_metadata({"strays": json.dumps(strays)}))


def _ids(ids: list[Any]) -> pa.Array:
    return to_arrow(ids if all(isinstance(each, int) and abs(each) < 1 << 63 for each in ids) else list(map(str, ids)))


def _classes(categories: Sequence[Any], used: dict[str, int], path: Path) -> tuple[Classes, dict[str, int]]:
    """In the order of their ids, and the index for each id. Roboflow lists a parent of all, which is no class."""
    parents = {each.get("supercategory") for each in categories}
    kept = [
        each
        for each in sorted(categories, key=lambda each: int(each["id"]))
        if str(each["id"]) in used
        or not (
            is_background(str(each["name"]))
            or (each["name"] in parents and each.get("supercategory") in (None, "", "none"))
        )
    ]
    names = [nfc(str(each["name"]).strip()) for each in kept]
    if twice := sorted({name for at, name in enumerate(names) if name in names[:at]}):
        raise DataError(f"{path} has two categories named {summarize(twice)}. Give them one id, or two names.")
    orders = {tuple(mirrored_keypoints(tuple(map(str, each["keypoints"])))) for each in kept if each.get("keypoints")}
    named = all(not str(name).isdigit() for each in kept for name in each.get("keypoints") or ())
    mirrored = list(orders.pop()) if len(orders) == 1 and named else None
    classes = Classes(names, {name: int(each["id"]) for name, each in zip(names, kept, strict=True)}, mirrored)
    return classes, {str(each["id"]): index for index, each in enumerate(kept)}
