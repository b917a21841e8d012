"""Packing any module into WebDataset shards."""

import io
import json
import tarfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from datamodules.modules.base import DataModule
from datamodules.sources.tar.shards import PACK_NOTE
from datamodules.system.files import PathLike, absolute
from datamodules.table import Numbers
from datamodules.table.fields import ID, IMAGE, IMAGES, LABEL, TEXT
from datamodules.tools.records import (
    each_record,
    file_name,
    new_folder,
    object_classes,
    read_or_skip,
    splits_of,
    suffix_of,
)

VERSION = 1

Members = dict[str, bytes]  # by suffix


def pack(module: DataModule, destination: PathLike, shard_bytes: int = 500_000_000) -> dict[str, list[Path]]:
    """Write `<split>-000000.tar` and so on, and return each split's shards. Images keep their very bytes.

    Args:
        module: Any of this package's DataModules.
        destination: A folder that does not exist yet, outside the data.
        shard_bytes: The size at which a shard is closed.

    Examples:
        >>> pack(data, "shards", shard_bytes=200_000_000)
    """
    with new_folder(destination, module) as folder:
        names = {
            split: _write(_samples(module, split), folder, file_name(split), shard_bytes) for split in splits_of(module)
        }
        shards = [name for each in names.values() for name in each]
        labelled = any(isinstance(table.columns.get(LABEL), Numbers) for table in module.tables.values())
        kind = "regression" if labelled and module.classes is None else None
        note: dict[str, Any] = {
            "format_version": VERSION,
            "classes": module.classes,
            "label_type": kind,
            "shards": shards,
        }
        if classes := object_classes(module):
            note["objects"] = vars(classes)
        (folder / PACK_NOTE).write_text(json.dumps(note, indent=1))
    return {split: [absolute(destination) / name for name in each] for split, each in names.items()}


def _samples(module: DataModule, split: str) -> Iterator[Members]:
    # `datasets` wants one suffix throughout, and every reader tells the true format by content.
    suffixes: dict[str, str] = {}
    # Readers that stream mix only nearby samples, so training data must not lie class by class.
    shuffle = split == "train" and module.shuffle
    for record, content in each_record(module, split, read_or_skip(module), "Packing", shuffle):
        if content:
            images, values = content
            for field in images.keys() - suffixes.keys():
                suffixes[field] = suffix_of(images[field]) if field == IMAGE else f"{field}.{suffix_of(images[field])}"
            members = {suffixes[field]: data for field, data in images.items()}
            if record.table.image_lists is not None:
                values[IMAGES] = [suffixes[field] for field in record.listed]
            yield members | _other_members({ID: record.id, **values}, module.classes is not None)


def _other_members(values: dict[str, Any], has_classes: bool) -> Members:
    members = {name: values.pop(name) for name in list(values) if isinstance(values[name], bytes)}
    if isinstance(values.get(LABEL), int):
        members["cls"] = b"%d" % values.pop(LABEL)
    elif has_classes and isinstance(values.get(LABEL), list):
        values[LABEL] = [index for index, flag in enumerate(values[LABEL]) if flag]
    if isinstance(values.get(TEXT), str):
        members["txt"] = values.pop(TEXT).encode()
    return members | {"json": json.dumps(values, default=str).encode()}


def _write(samples: Iterator[Members], folder: Path, split: str, shard_bytes: int) -> list[str]:
    names: list[str] = []
    numbered = enumerate(samples)
    for first in numbered:
        names.append(f"{split}-{len(names):06}.tar")
        with tarfile.open(folder / names[-1], "w") as shard:
            for number, members in chain([first], numbered):
                for suffix, data in members.items():
                    info = tarfile.TarInfo(f"{number:09}.{suffix}")
                    info.size = len(data)
                    shard.addfile(info, io.BytesIO(data))
                if shard.offset >= shard_bytes:
                    break
    return names
