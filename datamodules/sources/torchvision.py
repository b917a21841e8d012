"""Torchvision's classification sets. It downloads and parses them; their pixels and files come to us directly."""

import inspect
import os
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torchvision
from PIL import Image

from datamodules.errors import DataError, OptionError, suggest
from datamodules.labels import numbers_below
from datamodules.sources import listing
from datamodules.sources.naming import normalize_name
from datamodules.system.progress import track
from datamodules.table import Arrays, Column, Items, Numbers, Table, numbered
from datamodules.table.fields import ID, IMAGE, ITEM, LABEL

_LABELS_TO_CHECK = 16
_SPLIT_NAMES = {"train": ("train", "trainval", "train-standard"), "val": ("val", "valid"), "test": ("test",)}


def dataset_class(name: str) -> Any:
    known = {normalize_name(each).replace("_", ""): each for each in torchvision.datasets.__all__ if each[0].isupper()}
    if (found := known.get(normalize_name(name).replace("_", ""))) is None:
        raise OptionError(f"Torchvision has no dataset {name!r}. {suggest(name.upper(), known.values())}")
    return getattr(torchvision.datasets, found)


def open_splits(kind: Any, root: Path, download: bool, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The official splits."""
    own = inspect.signature(kind.__init__).parameters
    passes_on = issubclass(kind, torchvision.datasets.MNIST)  # EMNIST and QMNIST take MNIST's arguments unnamed
    common = {**({"download": download} if "download" in own or passes_on else {}), **arguments}
    choices: dict[str, list[dict[str, Any]]]
    if "train" in own or passes_on:
        choices = {"train": [{"train": True}], "test": [{"train": False}]}
    elif "split" in own and "split" not in arguments:
        choices = {split: [{"split": name} for name in names] for split, names in _SPLIT_NAMES.items()}
    else:
        choices = {"train": [{}]}
    found = {}
    for split, ways in choices.items():
        for way in ways:
            try:
                found[split] = kind(root=str(root), **way, **common)
                break
            except (RuntimeError, OSError, TypeError, ValueError) as error:
                if "for argument split" not in str(error):  # which is how a set says that it has no such split
                    raise DataError(f"Torchvision cannot open {kind.__name__} in {root}: {error}") from error
    return found


def read_dataset(dataset: Any, split: str, root: Path) -> Table:
    """Sets keep their data under various names, so what is found there is checked against some items."""
    first, first_label = dataset[0]
    if not isinstance(first, Image.Image) or not isinstance(first_label, int | np.integer):
        raise OptionError(f"{type(dataset).__name__} is not a classification set. Give it to DatasetDataModule.")
    listed = _find(dataset, "samples", "_samples", "imgs")
    labels = _find(dataset, "targets", "labels", "_labels", "y")
    labels = [pair[1] for pair in listed] if labels is None and listed else labels
    probes = np.linspace(0, len(dataset) - 1, _LABELS_TO_CHECK).astype(int).tolist()
    found = labels is not None and np.ndim(labels) == 1
    overruled = found and any(labels[index] != dataset[index][1] for index in probes)
    if overruled or not found:
        labels = [dataset[index][1] for index in track(range(len(dataset)), "Reading labels")]
    numbers = np.asarray(labels, np.int64)

    name, column = _images(dataset, first, [pair[0] for pair in listed] if listed else None, root)
    names = [each if isinstance(each, str) else each[0] for each in getattr(dataset, "classes", None) or ()]
    # Where an argument chose other labels than the stored ones, the names may be the stored ones'.
    named = len(names) == numbers.max() + 1 if overruled else len(names) > numbers.max()
    classes = names if named else numbers_below(numbers.max() + 1)
    return Table({ID: numbered(f"{split}/", len(dataset)), name: column, LABEL: Numbers(numbers)}, classes)


def _find(dataset: Any, *names: str) -> Any:
    found = (getattr(dataset, name, None) for name in names)
    return next((each for each in found if isinstance(each, Sized) and len(each) == len(dataset)), None)


def _images(dataset: Any, first: Image.Image, paths: Any, root: Path) -> tuple[str, Column]:
    if getattr(data := _find(dataset, "data"), "ndim", 0) in (3, 4):
        data = np.asarray(data)
        for pixels in (data, np.moveaxis(data, 1, -1)):
            if pixels.dtype == np.uint8 and np.array_equal(pixels[0], np.asarray(first)):
                return IMAGE, Arrays(pixels, type(dataset).__name__)
    paths = paths or _find(dataset, "_image_files", "_images")
    if paths and isinstance(paths[0], str | Path) and Path(paths[0]).is_file():
        return IMAGE, listing.files(root, [os.path.relpath(path, root) for path in paths])
    return ITEM, Items(_Images(dataset), type(dataset).__name__)


@dataclass(frozen=True)
class _Images:
    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {IMAGE: self.dataset[row][0].convert("RGB")}
