"""What the formats share: a split's images as a table, and an index for many small label files."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from datamodules.sources import archives, listing
from datamodules.sources.index import indexed
from datamodules.sources.naming import is_image_name
from datamodules.sources.objects.annotations import Annotations
from datamodules.system.hashing import digest
from datamodules.system.storage import LocalFile
from datamodules.table import Table, Values
from datamodules.table.fields import ID, IMAGE
from datamodules.table.skipped import Skipped

IMAGE_ID = "image_id"  # what COCO's results call the image
_FEW_FILES = 2000  # are read anew each time


@dataclass(frozen=True, kw_only=True)
class _Many(LocalFile):
    state: int

    def stamp(self) -> bytes:
        return b"%d" % self.state

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """A file that changes while it is read gives another stamp next time."""


def read_once(title: str, purpose: object, files: Sequence[str | None], read: Callable[[], Annotations]) -> Annotations:
    """`read` goes through these files, which is slow if they are many. None stands for one that is not there."""
    if len(files) < _FEW_FILES:
        return read()
    state = digest(*(file and (file, archives.file_at(file).stamp()) for file in files))
    return Annotations(*indexed(_Many(title, state=state), purpose, read))


def images_in(folder: Path) -> list[str]:
    return [f"{folder}/{name}" for name in listing.walk(folder) if is_image_name(name)]


def table_of(root: Path, images: Sequence[str], annotations: Annotations, title: str, skipped: Skipped) -> Table:
    """An image's number is its file's stem, as a number if all are. If stems repeat, it is its path."""
    names = [path.removeprefix(f"{root}/") for path in images]
    stems = [os.path.splitext(os.path.basename(name))[0] for name in names]
    if len({stem.lstrip("0") for stem in stems}) < len(stems):  # as the frames of several videos have
        stems = names
    are_numbers = all(stem.isascii() and stem.isdigit() and len(stem) < 19 for stem in stems)
    numbers = Values(pa.array(list(map(int, stems)) if are_numbers else stems))
    files = replace(listing.files(root, names), manifest=title)
    return annotations.added_to(Table({ID: listing.ids(names), IMAGE: files, IMAGE_ID: numbers}), title, skipped)
