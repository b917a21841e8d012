"""Datasets of the `datasets` library. Images are taken from Arrow as bytes, so the library never decodes them."""

import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from datamodules.errors import DataError, summarize
from datamodules.sources import arrow, listing, naming
from datamodules.sources.manifest import paths as manifest_paths
from datamodules.sources.naming import OBJECT_KEYS, ColumnMap, is_image_name
from datamodules.sources.selection import Selection
from datamodules.system.files import absolute
from datamodules.system.hashing import digest
from datamodules.system.optional import require
from datamodules.system.seeding import random_states_kept
from datamodules.system.storage import file_stamp
from datamodules.table import Column, ImageColumn, Items, Table, Values
from datamodules.table.columns import Arrow, is_text
from datamodules.table.fields import ID, IMAGE, ITEM, LABEL, OBJECTS, TEXT
from datamodules.table.skipped import Skipped
from datamodules.table.split import SPLITS

log = logging.getLogger(__name__)


def load(path: Any, name: str | None, streaming: bool, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The datasets by the names of their own splits."""
    datasets = require("datasets", "HuggingFaceDataModule")
    if isinstance(path, str | os.PathLike):
        local = absolute(path)
        try:
            if local.suffix == ".py":
                path = _run_script(local, name, options)
            elif (local / "dataset_dict.json").exists() or (local / "state.json").exists():
                path = datasets.load_from_disk(str(local))
            else:
                path = datasets.load_dataset(
                    str(local) if local.is_dir() else os.fspath(path), name, streaming=streaming, **options
                )
        except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise DataError(f"Cannot load the dataset {os.fspath(path)!r}: {error}") from error
    if isinstance(path, list):
        return dict(zip(SPLITS, path, strict=False))
    return path if isinstance(path, Mapping) else {"train": path}


def folder_of(path: Any, options: Mapping[str, Any]) -> Path | None:
    """Where the dataset's files lie, if on this machine."""
    given = [absolute(each) for each in (path, options.get("data_dir")) if isinstance(each, str | os.PathLike)]
    return next(filter(Path.is_dir, given), None)


def reject_unread_pictures(folder: Path, skipped: Skipped) -> None:
    """Without a metadata file, the "imagefolder" builder passes over suffixes that it does not know, such as ".Jpg"."""
    known = require("datasets.packaged_modules.imagefolder.imagefolder", "imagefolder").ImageFolder.EXTENSIONS
    suffixes, names = (*known, *map(str.upper, known)), listing.walk(folder)
    if not any(os.path.basename(name).startswith("metadata.") for name in names):
        for name in (name for name in names if is_image_name(name) and not name.endswith(suffixes)):
            skipped.reject(name, f"{folder / name}: `datasets` passes over this suffix; ImageFolderDataModule does not")


def _run_script(script: Path, name: str | None, options: Mapping[str, Any]) -> Any:
    """`datasets` no longer loads scripts, but still runs the builder class in one."""
    datasets = require("datasets", "A builder script")
    spec = importlib.util.spec_from_file_location(f"dataset_script_{script.stem}", script)
    if spec is None or spec.loader is None:
        raise DataError(f"{script} cannot be imported.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    builders: list[Any] = [
        each
        for _, each in inspect.getmembers(module, inspect.isclass)
        if issubclass(each, datasets.DatasetBuilder) and each.__module__ == spec.name and not inspect.isabstract(each)
    ]
    if len(builders) != 1:
        raise DataError(f"{script} must define one dataset builder, but has {len(builders)}.")
    # The library reuses what it built under the same hash, so the hash must change with the data.
    folders = {script.parent, absolute(options.get("data_dir") or script.parent)}
    stamps = [
        file_stamp(str(each / file))
        for each in sorted(folders)
        for file in listing.walk(each)
        if (each / file).exists()
    ]
    builder = builders[0](config_name=name, base_path=str(script.parent), hash=f"{digest(*stamps):016x}", **options)
    builder.download_and_prepare()
    return builder.as_dataset()


def read_dataset(dataset: Any, split: str, selection: Selection, folder: Path | None, skipped: Skipped) -> Table:
    """Relative paths start from the dataset's `folder`, or else from the working directory."""
    where, columns = f"The dataset's {split} split", selection.columns
    dataset = _filtered(dataset, selection, split, where) if selection.may_drop_rows(dataset.column_names) else dataset
    # `data` ignores select and shuffle, and no public name has them.
    data, chosen = dataset.data.table, dataset._indices
    shown = dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"]
    arrays = {name: data[name] for name in dataset.column_names if name in shown or dataset.format["type"] == "custom"}
    arrays = arrow.with_derived(arrays, columns.values())
    sources = selection.assign(arrays, _known(columns, arrays, split, dataset) or {}, where)
    classes = class_names(dataset.features, sources)
    if TEXT in sources and dataset.info.builder_name in ("imagefolder", "csv") and _is_number(arrays[sources[TEXT]]):
        raise DataError(
            f"{where} has numbers for its {sources[TEXT]!r}: the library reads a caption such as 007 as 7. "
            "Give the CSV file to ManifestDataModule, which reads it as written."
        )

    # A dataset with a transform, or with arrays for images, must make its rows itself.
    stored = IMAGE in sources and (arrow.holds_images(arrays[sources[IMAGE]]) or is_text(arrays[sources[IMAGE]]))
    by_row = dataset.format["type"] == "custom" or not (
        stored or (IMAGE not in sources and selection.has_samples(sources))
    )
    wanted = {field: name for field, name in sources.items() if not by_row or field in (ID, LABEL, *[IMAGE] * stored)}
    root = Path.cwd()
    lead = next((sources[field] for field in (IMAGE, arrow.LISTED, *selection.arrays) if field in wanted), None)
    if folder and lead and is_text(paths := arrow.flattened(arrays[lead])[1]) and len(paths):
        root = manifest_paths.locate(paths, [folder, root], bare=False)[0]
    made = arrow.columns_of({field: arrays[name] for field, name in wanted.items()}, where, str(root), selection.stored)
    names = arrow.row_names(made.get(IMAGE), split, len(data))
    if chosen is not None:
        rows = np.asarray(chosen.column(0), np.int64)
        made, names = {field: column.gather(rows) for field, column in made.items()}, names.take(rows)
    images = made.pop(IMAGE, None) if by_row else None
    if by_row:
        function = dataset.format["format_kwargs"].get("transform")
        source = _Rows.of(dataset, columns, made.get(LABEL), where)
        made[ITEM] = Items(source, "the dataset's transform", function=function)
    table = replace(
        selection.table(made, names, classes, split), originals=images if isinstance(images, ImageColumn) else None
    )
    log.info("%s has %d rows, with %s.", where, len(dataset), naming.describe(sources))
    return arrow.complete_rows(table, split, skipped, selection.needs_text)


def _filtered(dataset: Any, selection: Selection, split: str, where: str) -> Any:
    kept = selection.kept_rows({name: Values(dataset.data.table[name]) for name in dataset.column_names}, split, where)
    if kept is not None and dataset._indices is not None:
        kept = np.flatnonzero(np.isin(dataset._indices.column(0), kept))
    return dataset if kept is None else dataset.select(kept, keep_in_memory=True)


def _is_number(array: Arrow) -> bool:
    return bool(pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


def _known(columns: ColumnMap | None, names: Collection[str], split: str, dataset: Any) -> ColumnMap | None:
    """With a transform, the mapping may name columns that only the transform makes."""
    if dataset.format["type"] == "custom":
        return {field: name for field, name in (columns or {}).items() if name in names}
    return naming.for_split(columns, names, split)


def class_names(features: Any, sources: Mapping[str, str]) -> list[str] | None:
    """Of the label, which may lie within records, or else of the objects."""
    source, feature = sources.get(LABEL, OBJECTS), features or {}
    for key in [source] if source in feature else source.split("."):
        feature = _member(feature).get(key) if isinstance(_member(feature), Mapping) else None
    if isinstance(record := _member(feature), Mapping):
        feature = next((record[key] for key in OBJECT_KEYS["label"] if key in record), None)
    names: list[str] | None = getattr(_member(feature), "names", None)
    return names


def _member(feature: Any) -> Any:
    return getattr(feature, "feature", feature)


@dataclass(frozen=True)
class _Rows:
    """The fields that the dataset makes. A label that is still the `stored` one is left to the table to encode."""

    dataset: Any
    sources: Mapping[str, str]
    stored: Column | None

    @classmethod
    def of(cls, dataset: Any, columns: ColumnMap | None, stored: Column | None, where: str) -> "_Rows":
        with random_states_kept():
            first = dataset[0]
        sources = naming.assign(first, columns, lambda name: np.ndim(first[name]) > 1, where)
        if IMAGE not in sources:
            raise DataError(
                f"{where} has no column that is plainly the image, among {summarize(first, 20)}. Set columns=."
            )
        formatted = dataset if dataset.format["type"] else dataset.with_format("torch")
        return cls(formatted, {field: name for field, name in sources.items() if field != ID}, stored)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> dict[str, Any]:
        item = self.dataset[row]
        made = {field: item[name] for field, name in self.sources.items()}
        if self.stored and LABEL in made and np.array_equal(made[LABEL], self.stored.take(np.array([row]))[0]):
            del made[LABEL]
        if self.dataset.format["type"] != "custom" and _are_grey_levels(pixels := np.asarray(made[IMAGE])):
            made[IMAGE] = Image.fromarray(pixels.astype(np.uint8))
        return made


def _are_grey_levels(array: Any) -> bool:
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] == 3)
    return shaped and array.dtype.kind in "iu" and bool(0 <= array.min() <= array.max() <= 255)
