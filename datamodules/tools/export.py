"""Writing a module's split out, as class folders or as manifests."""

import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from datamodules.decode.images import image_size
from datamodules.errors import OptionError
from datamodules.labels import sorted_names
from datamodules.modules.base import DataModule
from datamodules.sources.naming import is_image_name, normalize_name
from datamodules.system.files import PathLike
from datamodules.table.fields import ID, IMAGE, IMAGES, LABEL, OBJECTS
from datamodules.tools.records import (
    Record,
    each_record,
    file_name,
    new_folder,
    object_classes,
    read_or_skip,
    splits_of,
    suffix_of,
)

log = logging.getLogger(__name__)

Method = Literal["copy", "symlink", "hardlink", "manifest"]

_PLACE: dict[str, Callable[[str, Path], object]] = {"copy": shutil.copyfile, "symlink": os.symlink, "hardlink": os.link}


def export_split(module: DataModule, destination: PathLike, method: Method = "copy") -> dict[str, int]:
    """Write `<split>/<class>/…`, or with "manifest" `<split>.jsonl`, and return how many samples each split has.

    Images with boxes go in `<split>/`, with COCO's JSON beside them.

    Args:
        module: Any of this package's DataModules.
        destination: A folder that does not exist yet, outside the data.
        method: "copy", "symlink", "hardlink" or "manifest".

    Examples:
        >>> export_split(data, "photos-split", "symlink")
    """
    counts: Counter[str] = Counter()
    with new_folder(destination, module) as folder:
        for split in splits_of(module):
            lines = []
            if object_classes(module) and method != "manifest":
                counts[split] = _as_coco(module, split, folder / file_name(split), method)
                continue
            for record, content in each_record(module, split, read_or_skip(module), "Writing"):
                if content and method == "manifest":
                    lines.append(json.dumps(_entry(record, *content, folder), ensure_ascii=False, default=str) + "\n")
                elif content:
                    _into_class_folder(record, *content, folder, method)
                counts[split] += bool(content)
            if lines:
                (folder / f"{file_name(split)}.jsonl").write_text("".join(lines), "utf-8")
    if object_classes(module):
        log.info("Read the result with %s.", 'box_format="xywh"' if method == "manifest" else "DetectionDataModule")
        return dict(counts)
    classes = module.classes or []
    if classes != sorted_names(classes) or (all(map(str.isdecimal, classes)) and len(classes) > 1):
        log.info("To keep the class indices, read the result with classes=%s.", classes)
    if module.label_type == "regression":
        log.info('Read the result with label_type="regression".')
    return dict(counts)


def _as_coco(module: DataModule, split: str, folder: Path, method: str) -> int:
    """The images, with COCO's JSON beside them."""
    classes = object_classes(module)
    assert classes
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for record, content in each_record(module, split, read_or_skip(module), "Writing"):
        if content is None:
            continue
        stored, values = content
        if list(stored) != [IMAGE]:
            raise OptionError('COCO\'s JSON has one image to a sample. Write a "manifest" instead.')
        target = _placed(record, stored[IMAGE], folder, _parts(record.id)[-1:], method)
        (height, width), id = image_size(stored[IMAGE], record.format), values.get("image_id", record.id)
        id = record.id if record.prefix else id  # the modules of a mixture may number their images alike
        images.append({"id": id, "file_name": target.name, "height": height, "width": width})
        for each in values[OBJECTS]:
            own = {"category_id": classes.category_ids[each.pop("category")], "ignore": each.pop("difficult", 0)}
            annotations.append({"id": len(annotations) + 1, "image_id": id, **own, **each})
    points = {"keypoints": _keypoint_names(classes.mirrored)} if classes.mirrored else {}
    categories = [{"id": id, "name": name, **points} for name, id in classes.category_ids.items()]
    if images:
        document = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "annotations.json").write_text(json.dumps(document, ensure_ascii=False), "utf-8")
    return len(images)


def _keypoint_names(mirrored: Sequence[int]) -> list[str]:
    """Names that say which are pairs."""
    sides = ("point" if twin == at else "left" if at < twin else "right" for at, twin in enumerate(mirrored))
    return [f"{side}_{min(at, mirrored[at])}" for at, side in enumerate(sides)]


def _entry(record: Record, images: dict[str, bytes], values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Images that have a file are named where they lie; the others get one beside the manifest."""
    paths = {field: record.path(field) for field in images}
    for field in (field for field, path in paths.items() if path is None):
        target = _unused(
            folder / (f"{IMAGES}/{field}" if field in record.listed else field) / file_name(record.split),
            _parts(record.id),
            images[field],
        )
        target.write_bytes(images[field])
        paths[field] = target.relative_to(folder).as_posix()
    if record.table.classes is not None and LABEL in values:
        names = record.class_names(values[LABEL])
        values[LABEL] = names if isinstance(values[LABEL], list) else names[0]
    # A column named "split" would split the result again.
    values = {f"source_{name}" if normalize_name(name) == "split" else name: value for name, value in values.items()}
    if record.table.image_lists is not None:
        values[IMAGES] = [paths.pop(field) for field in record.listed]
    return {ID: record.id, **paths, **values}


def _into_class_folder(
    record: Record, images: dict[str, bytes], values: dict[str, Any], folder: Path, method: str
) -> None:
    label = values.get(LABEL)
    if list(images) != [IMAGE] or not (isinstance(label, int) or record.split == "predict"):
        raise OptionError('Class folders hold one image and one class to a sample. Write a "manifest" instead.')
    place, parts = folder / file_name(record.split), _parts(record.id)
    if isinstance(label, int):
        name = "_".join(_parts((record.class_names(label) or [str(label)])[0]))
        place, parts = place / name, parts[parts.index(name) + 1 :] if name in parts[:-1] else parts
    _placed(record, images[IMAGE], place, parts, method)


def _placed(record: Record, data: bytes, folder: Path, parts: list[str], method: str) -> Path:
    target = _unused(folder, parts, data)
    if source := record.path(IMAGE):
        _PLACE[method](source, target)
    else:
        target.write_bytes(data)
    return target


def _parts(name: str) -> list[str]:
    """Parts of a path that can neither leave their folder nor be taken for hidden files."""
    parts = (part for part in PurePosixPath(name.replace("\0", "")).parts if part.strip("/") not in ("", ".."))
    return [f"_{part}" if part.startswith(".") else part for part in parts] or ["_"]


def _unused(folder: Path, parts: list[str], data: bytes) -> Path:
    first = folder.joinpath(*parts[:-1], parts[-1] if is_image_name(parts[-1]) else f"{parts[-1]}.{suffix_of(data)}")
    first.parent.mkdir(parents=True, exist_ok=True)
    path, number = first, 1
    while os.path.lexists(path):
        path, number = first.with_stem(f"{first.stem}-{number}"), number + 1
    return path
