"""Any module's samples as they are stored, before any transform."""

import io
import re
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image

from datamodules.decode.arrays import is_array
from datamodules.decode.images import ImageFormat, decode, image_size, open_image
from datamodules.errors import OptionError
from datamodules.kernel.picture import Size
from datamodules.loading.followers import ObjectFormat, ObjectReader, follower_readers
from datamodules.loading.items import ItemReader
from datamodules.modules.base import DataModule
from datamodules.modules.preview import as_pil
from datamodules.sources.naming import conventional, mirrored_keypoints
from datamodules.sources.objects.annotations import Classes
from datamodules.system.files import PathLike, absolute
from datamodules.system.limits import usable_cores
from datamodules.system.progress import track
from datamodules.table import ImageColumn, Table
from datamodules.table.fields import ID, IMAGE, IMAGE_FIELDS, ITEM, OBJECTS, Kind
from datamodules.table.objects import BACKGROUND, Flag, Objects
from datamodules.table.samples import as_fields
from datamodules.table.skipped import Failure
from datamodules.table.split import Role
from datamodules.training.coco_results import category_ids_of

T = TypeVar("T")
Content = tuple[dict[str, bytes], dict[str, Any]]


@dataclass(frozen=True)
class Record:
    """One sample. Nothing is read until `read` is called."""

    split: str
    table: Table
    index: int
    prefix: str = ""  # of its id in a mixture
    items: ItemReader | None = None
    format: ImageFormat = ImageFormat()  # noqa: RUF009 (a tuple)

    @property
    def id(self) -> str:
        return self.prefix + self.table.id(self.index)

    def where(self, field: str = IMAGE) -> str:
        column, row = self._stored.get(field, (None, 0))
        return f"sample {self.id}" if column is None else column.name(row)

    def path(self, field: str) -> str | None:
        """The image's own file, if it has one."""
        column, row = self._stored.get(field, (None, 0))
        return None if column is None else column.local_path(row)

    @property
    def listed(self) -> list[str]:
        """The fields that stand for the images of a list: "0", "1" and so on."""
        lists = self.table.image_lists
        return [] if lists is None else list(map(str, range(lists.counts[self._row])))

    @property
    def file_key(self) -> object:
        """The same for rows that refer to one stored image."""
        first = next(iter(self._stored), IMAGE)
        return self.path(first) or (self.prefix, self.where(first))

    def values(self) -> dict[str, Any]:
        """All but the images that we decode, as plain Python values where they are small."""
        values: dict[str, Any] = {}
        for name, column in self.table.columns.items():
            if name == ITEM and self.items:
                values |= _named(self.items.read(self._row))
            elif (
                name != ID
                and name not in self.table.stored
                and column not in (self.table.objects, self.table.image_lists)
            ):
                (values[name],) = column.take(np.array([self._row]))
        kept = (*IMAGE_FIELDS, *(name for name, kind in self.table.kinds.items() if kind is Kind.ARRAY))
        return {name: value if name in kept else _plain(value) for name, value in values.items()}

    def read(self) -> Content:
        """The encoded images, and the other values. An array that is not a picture is encoded as NumPy's .npy."""
        values = self.values()
        arrays = [name for name, kind in self.table.kinds.items() if kind is Kind.ARRAY]
        made = {field: _encoded(values.pop(field)) for field in IMAGE_FIELDS if field in values}
        made |= {field: _as_npy(values.pop(field)) for field in arrays if field in values}
        stored = made | {field: column.read(row) for field, (column, row) in self._stored.items()}
        if self.table.objects is not None:
            values[OBJECTS] = self._objects(self.table.objects, image_size(stored[IMAGE], self.format))
        return stored, values

    def check_followers(self, size: Size) -> None:
        """Raise what loading would, for the fields that follow an image of this size."""
        for reader in follower_readers(self.table, self.format, ObjectFormat()).values():
            reader.read(self._row, size)

    def _objects(self, column: Objects, size: Size) -> list[dict[str, Any]]:
        """As COCO has them, in pixels, but with the names of their classes."""
        scale, objects = ObjectReader(column, ObjectFormat()).scale(self._row, size), []
        for each in column.take(np.array([self._row]))[0]:
            (left, top), (right, bottom) = (np.reshape(each["box"], (2, 2)) * scale).tolist()
            polygons = [(np.reshape(polygon, (-1, 2)) * scale).ravel().tolist() for polygon in each["polygons"]]
            optional = {
                "segmentation": {"size": list(size), "counts": each["runs"].decode()} if each["runs"] else polygons,
                "keypoints": (np.reshape(each["keypoints"], (-1, 3)) * (*scale, 1)).ravel().tolist(),
                "difficult": int(each["flag"] == Flag.DIFFICULT),
            }
            objects.append(
                {
                    "bbox": [left, top, right - left, bottom - top],
                    "category": (self.table.classes or ())[each["label"]],
                    "area": (right - left) * (bottom - top) if np.isnan(each["area"]) else each["area"],
                    "iscrowd": int(each["flag"] == Flag.CROWD),
                    **{key: value for key, value in optional.items() if value},
                }
            )
        return objects

    def class_names(self, label: Any) -> list[str]:
        classes = self.table.classes
        if classes is None or label is None:
            return []
        if isinstance(label, list):
            return [name for name, flag in zip(classes, label, strict=False) if flag]
        return [classes[label]] if isinstance(label, int) else []

    @property
    def _stored(self) -> dict[str, tuple[ImageColumn, int]]:
        row, lists = self._row, self.table.image_lists
        listed = {field: (lists.images, int(lists.starts[row]) + int(field)) for field in self.listed} if lists else {}
        return listed | {field: (column, row) for field, column in self.table.stored.items()}

    @property
    def _row(self) -> int:
        return int(self.table.rows_at(np.array([self.index]))[0])


def splits_of(module: DataModule) -> list[str]:
    """Prediction counts only where it has data of its own."""
    return [split.name for role in Role for split in module.catalogue.with_role(role) if not split.borrowed_from]


def object_classes(module: DataModule) -> Classes | None:
    """What must be written beside the objects, if the module has any."""
    table = next(iter(module.tables.values()))
    if not table.has_objects:
        return None
    ids = {name: id for name, id in zip(table.classes or (), category_ids_of(table), strict=True) if name != BACKGROUND}
    own = next(leaf.objects.mirrored for leaf in table.leaves.values() if leaf.objects is not None)
    return Classes(list(ids), ids, mirrored_keypoints(tuple(module.keypoint_names)) if module.keypoint_names else own)


def file_name(split: str) -> str:
    """For a split's folder or files. That of "val/shifted" is "val-shifted"."""
    return re.sub(r"[^\w.-]", "-", split)


def records(module: DataModule, name: str, shuffle: bool = False) -> Iterator[Record]:
    split = module.catalogue.splits[name]
    if split.stream:
        for place, item in enumerate(split.stream.items(0, 0)):
            table = replace(split.stream.table([item], [place]), classes=split.table.classes)
            yield Record(name, table, 0, items=None if table.items is None else ItemReader(table))
        return
    # A dataset's own code runs as it does for this split's loader.
    has_items = any(leaf.items is not None for leaf in split.table.leaves.values())
    readers = {prefix: part.items for prefix, part in module.dataset(name).parts.items()} if has_items else {}
    count = len(split.table)
    for index in np.random.RandomState(0).permutation(count) if shuffle else np.arange(count):
        (piece,) = split.table.pieces(np.array([index]))
        yield Record(
            name, piece.table, int(piece.indices[0]), piece.prefix, readers.get(piece.prefix), ImageFormat.of(module)
        )


def each_record(
    module: DataModule, split: str, work: Callable[[Record], T], title: str, shuffle: bool = False
) -> Iterator[tuple[Record, T]]:
    """Every record with what `work` makes of it, in order, on threads unless the user's own code makes the samples."""
    table = module.tables[split]
    threads = 2 * usable_cores() if all(leaf.items is None for leaf in table.leaves.values()) else 1
    running: deque[tuple[Record, Future[T]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for record in track(records(module, split, shuffle), f"{title} {split}", len(table) or None, " samples"):
            running.append((record, pool.submit(work, record)))
            if len(running) > 4 * threads:
                oldest, future = running.popleft()
                yield oldest, future.result()
        yield from ((record, future.result()) for record, future in running)


def read_or_skip(module: DataModule) -> Callable[[Record], Content | None]:
    """Reads a record, and treats one that is bad as the module's `on_error` says."""

    def read(record: Record) -> Content | None:
        try:
            images, values = record.read()
            for field, data in images.items():
                if not is_array(data) and record.table.kinds.get(field) is not Kind.MAP:
                    # One pixel is enough to find a file that was cut short.
                    decode(data, needed=lambda size, reduction: (0, 0, 1, 1), format=ImageFormat.of(module))
        except Exception as error:
            module.skipped.add(Failure.of(record.id, record.where(), error))
            return None
        return images, values

    return read


@contextmanager
def new_folder(destination: PathLike, module: DataModule) -> Iterator[Path]:
    """A folder to fill, which becomes `destination` once it is complete. Nothing is ever overwritten."""
    final = absolute(destination)
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise OptionError(f"{final} exists already. Name a new folder.")
    for source in module.part_modules().values():
        root = getattr(source, "root", None)
        if root is not None and final.resolve().is_relative_to(absolute(root).resolve()):
            raise OptionError(f"{final} is inside the data, which is never changed. Name a folder outside {root}.")
    partial = final.with_name(f".{final.name}.{uuid.uuid4().hex}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def suffix_of(data: bytes) -> str:
    if is_array(data):
        return "npy" if data.startswith(b"\x93NUMPY") else "npz" if data.startswith(b"PK") else "safetensors"
    name = (open_image(data).format or "png").lower()
    return "jpg" if name in ("jpeg", "mpo") else name


def _named(item: Any) -> dict[str, Any]:
    return {conventional(str(key)) or str(key): value for key, value in as_fields(item).items()}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | torch.Tensor) else value


def _encoded(image: Any) -> bytes:
    out = io.BytesIO()
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        has_channels = array.ndim == 3 and (array.shape[0] in (1, 3) or array.shape[2] in (1, 3))
        if array.dtype != np.uint8 or not (array.ndim == 2 or has_channels):
            return _as_npy(array)
        image = as_pil(array.copy())
    if image.mode == "CMYK":
        image = image.convert("RGB")
    image.save(out, "PNG")
    return out.getvalue()


def _as_npy(array: Any) -> bytes:
    np.save(out := io.BytesIO(), np.asarray(array), allow_pickle=False)
    return out.getvalue()
