"""Objects in the cells of a manifest, a shard or a Hugging Face dataset: a row for each image, or for each box."""

import json
from array import array
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow.compute as pc

from datamodules.errors import DataError, summarize
from datamodules.labels import numbers_below, sorted_names
from datamodules.labels.classes import MAX_CLASS_INDEX
from datamodules.labels.raw_labels import NUMBER, WHOLE
from datamodules.sources.arrow import column_of, dug, to_arrow
from datamodules.sources.naming import OBJECT_KEYS, normalize_name
from datamodules.sources.objects.annotations import Classes, ObjectList
from datamodules.system.files import nfc
from datamodules.table import Column, Numbers, Table, Values
from datamodules.table.columns import Rows, is_text
from datamodules.table.fields import ID, IMAGE, LABEL, OBJECTS, TEXT
from datamodules.table.objects import RELATIVE, Flag
from datamodules.table.skipped import Skipped

_ONE_CLASS = "object"
_JSON = "json"  # the member of a shard
_Record = dict[str, Any]  # by the keys of OBJECT_KEYS


def with_objects(
    table: Table, box_format: str, split: str, used: Collection[str], skipped: Skipped, classes: Classes | None = None
) -> Table:
    """The objects take the place of the columns that they are read from, and of those that were `used` to make them."""
    title, rows = f"the {split} boxes", table.rows_at(np.arange(len(table)))
    records, columns = _records(table.columns, rows)
    if records is None and split not in ("test", "predict"):
        raise DataError(
            f"box_format is set, but there are no boxes among {summarize(table.columns, 20)}. Name them, as in "
            'columns={"boxes": "objects.bbox", "label": "objects.category"} or {"boxes": ["x1", "y1", "x2", "y2"]}.'
        )
    # A file may have a row for each box. Copies of an image within a shard or table are samples of their own.
    image = table.columns[IMAGE]
    keys = table.hashes(IMAGE) if hasattr(image, "paths") else np.arange(len(table))
    first = np.sort(np.unique(keys, return_index=True)[1])
    image_of = {key: number for number, key in enumerate(keys[first].tolist())}
    places = [table.where(index) for index in first.tolist()]
    objects, numbers = ObjectList(box_format), dict[str, int]()
    for key, record in zip(keys.tolist(), records or (), strict=False):
        try:
            for each in _each_object(record):
                label = numbers.setdefault(_name(each.get("label"), table), len(numbers))
                flag = (
                    Flag.CROWD
                    if each.get("iscrowd") == 1
                    else Flag.DIFFICULT
                    if each.get("difficult") == 1
                    else Flag.NONE
                )
                keypoints = _numbers(each.get("keypoints"))
                objects.add(
                    image_of[key], label, each["box"], flag, each.get("area"), each.get("segmentation"), keypoints
                )
        except ValueError as error:
            objects.problems.setdefault(image_of[key], f"{places[image_of[key]]}: {error}")
    classes = classes or Classes(list(table.classes or _class_names(numbers)))
    index = {name: number for number, name in enumerate(classes.names)}
    objects.labels = array("q", np.array([index[name] for name in numbers], np.int64)[objects.labels].tobytes())
    rest = {name: column.gather(rows[first]) for name, column in columns.items() if name not in used}
    if list(numbers) == [_ONE_CLASS] and LABEL not in used:
        _check_no_classes(rest, title)
    frames = np.full((len(first), 2), RELATIVE) if box_format == "yolo" else _declared_sizes(rest, objects, len(first))
    return objects.annotations({}, frames, classes, places).added_to(Table(rest), title, skipped)


def _check_no_classes(columns: Mapping[str, Column], title: str) -> None:
    """Without a class, all objects are of one. A column of a few names may be meant for it."""
    for name, column in columns.items():
        if name not in (ID, TEXT, "split") and type(column) is Values and is_text(column.array) and len(column) > 1:
            values = pc.unique(column.array).to_pylist()
            if 1 < len(values) < len(column):
                raise DataError(
                    f"{title} have no class, but the column {name!r} has {summarize(values)}. Use it with "
                    f'columns={{"label": "{name}"}}, or give all one class with columns={{"label": None}}.'
                )


def _declared_sizes(columns: Mapping[str, Column], objects: ObjectList, count: int) -> Rows:
    """Zeros where there are none. Columns of these names may also be those of a box, and then seldom hold it."""
    sides = [
        column.take(np.arange(count)) for name in ("height", "width") if isinstance(column := columns.get(name), Values)
    ]
    if len(sides) == 2 and all(isinstance(each, int) and each > RELATIVE for own in sides for each in own):
        sizes: Rows = np.column_stack(sides)
        if len(objects) and (objects.as_corners()[:, 2:] <= sizes[objects.images, ::-1]).all(axis=1).mean() > 0.5:
            return sizes
    return np.zeros((count, 2), np.int64)


def _records(columns: Mapping[str, Column], rows: Rows) -> tuple[list[Any] | None, dict[str, Column]]:
    """Each row's objects, as a list of records or a record of lists, and the other columns."""
    values = {name: each for name, each in columns.items() if isinstance(each, Values | Numbers) and name != ID}
    if "box" in (keys := _keys_among(values)):
        cells = [list(values[name].take(rows)) for name in keys.values()]
        records = [dict(zip(keys, each, strict=True)) for each in zip(*cells, strict=True)]
        return records, {name: column for name, column in columns.items() if name not in keys.values()}
    if OBJECTS in values:
        return list(values[OBJECTS].take(rows)), {name: each for name, each in columns.items() if name != OBJECTS}
    details = list(values[_JSON].take(rows)) if _JSON in values else []
    if not any(isinstance(each, dict) and (OBJECTS in each or "box" in _keys_among(each)) for each in details):
        return None, dict(columns)
    rest = {name: each for name, each in columns.items() if name not in (_JSON, LABEL)}
    image_ids = dug(list(values[_JSON].take(np.arange(len(values[_JSON])))), "json.image_id", _JSON)
    rest |= {} if None in image_ids else {"image_id": column_of("image_id", to_arrow(image_ids), "", "")}
    return [(each or {}).get(OBJECTS, each) for each in details], rest


def _keys_among(names: Collection[str]) -> dict[str, str]:
    spelt = {normalize_name(name): name for name in names}
    found = {key: next((spelt[each] for each in known if each in spelt), None) for key, known in OBJECT_KEYS.items()}
    return {key: name for key, name in found.items() if name is not None}


def _each_object(record: Any) -> Iterator[_Record]:
    record = _parsed(record)
    if isinstance(record, list):
        yield from (each for member in record for each in _each_object(member))
        return
    if not isinstance(record, Mapping):
        if record:
            raise ValueError(f"{record!r:.60} is no record of objects")
        return
    own = {key: _parsed(record[name]) for key, name in _keys_among(record).items()}
    cell = own.pop("box", None)
    if len(numbers := _numbers(cell)) % 4:
        raise ValueError(f"the box {cell!r:.60} is not four numbers")
    boxes = [numbers[at : at + 4] for at in range(0, len(numbers), 4)]
    is_one = (
        len(boxes) == 1
        and not isinstance(own.get("label"), list)
        and not (isinstance(cell, list) and isinstance(cell[0], list))
    )
    if is_one:
        yield {**own, "box": boxes[0]}
        return
    for key, each in own.items():
        if boxes and isinstance(each, list) and len(each) != len(boxes):
            raise ValueError(f"it has {len(boxes)} boxes, but {len(each)} values for their {key}")
    for at, box in enumerate(boxes):
        yield {**{key: each[at] if isinstance(each, list) else each for key, each in own.items()}, "box": box}


def _parsed(cell: Any) -> Any:
    """A CSV file has lists as text."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    try:
        return json.loads(cell.replace("'", '"'))
    except (ValueError, RecursionError):
        return cell


def _numbers(cell: Any) -> list[float]:
    if isinstance(cell, str):
        return [float(match[0]) for match in NUMBER.finditer(cell)]
    if isinstance(cell, Mapping):
        raise ValueError(f"{cell!r:.60} is a record, where a list of numbers belongs")
    if isinstance(cell, list):
        return [number for each in cell for number in _numbers(each)]
    return [] if cell is None else [float(cell)]


def _name(label: Any, table: Table) -> str:
    if isinstance(label, np.integer | int) and table.classes and 0 <= label < len(table.classes):
        return table.classes[int(label)]
    name = nfc(str(label).strip())
    name = _ONE_CLASS if label is None or not name else str(int(float(name))) if WHOLE.fullmatch(name) else name
    if table.classes and name not in table.classes:
        raise ValueError(f"{name!r} is not among its classes")
    return name


def _class_names(names: Collection[str]) -> list[str]:
    """Whole numbers are their own indices, as labels are elsewhere."""
    if names and all(name.isdecimal() and int(name) < MAX_CLASS_INDEX for name in names):
        return numbers_below(max(map(int, names)) + 1)
    return sorted_names(names)
