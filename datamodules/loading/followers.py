"""Reading the fields that follow an image outside the kernel, once the size of that image is known."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.decode.arrays import decode_map
from datamodules.decode.images import ImageFormat, decode
from datamodules.errors import DataError, OptionError
from datamodules.kernel.boxes import move_boxes
from datamodules.kernel.picture import Size, check_alignable
from datamodules.options import Options
from datamodules.sources.naming import mirrored_keypoints
from datamodules.table import ImageColumn, Table
from datamodules.table.fields import OBJECTS, Kind
from datamodules.table.objects import RELATIVE, Flag, Objects
from datamodules.table.skipped import raise_unless_bad_sample
from datamodules.transforms.motions import Follower, How, Motion
from datamodules.transforms.planes import Map, Scaled
from datamodules.transforms.shapes import Shapes, areas_of
from datamodules.transforms.silhouettes import Placement, Silhouette

_IDENTITY = np.eye(3)


class FollowerReader(ABC):
    @abstractmethod
    def read(self, row: int, size: Size) -> Follower:
        """In the frame of the row's image, which has this size."""

    @abstractmethod
    def doubtful(self, row: int, keeps_shape: bool) -> str | None:
        """Where EXIF turns the image: the name of what could have been drawn before that turn, or after."""


@dataclass(frozen=True)
class ObjectFormat:
    """Which objects to give, and what of each."""

    training: bool = False
    targets: Collection[str] = ()
    keypoint_names: Sequence[str] | None = None

    @classmethod
    def of(cls, options: Options, training: bool) -> "ObjectFormat":
        return cls(training, tuple(options.targets), options.keypoint_names)

    def check(self, objects: Objects) -> None:
        count = objects.keypoints.shape[1]
        for target, is_there in (("masks", objects.has_masks), ("keypoints", count > 0)):
            if target in self.targets and len(objects.table) and not is_there:
                raise OptionError(f"targets has {target!r}, but {objects.title} has none.")
        if self.keypoint_names and count and len(self.keypoint_names) != count:
            raise OptionError(f"keypoint_names has {len(self.keypoint_names)} names, but the objects have {count}.")


def follower_readers(table: Table, image_format: ImageFormat, object_format: ObjectFormat) -> dict[str, FollowerReader]:
    readers: dict[str, FollowerReader] = {
        name: PlaneReader(name, column, kind, image_format)
        for name, column in table.stored.items()
        if (kind := table.fields[name].kind).follows
    }
    return readers if table.objects is None else {**readers, OBJECTS: ObjectReader(table.objects, object_format)}


@dataclass(frozen=True)
class ObjectReader(FollowerReader):
    column: Objects
    format: ObjectFormat

    def read(self, row: int, size: Size) -> Shapes:
        column, format = self.column, self.format
        scale = self.scale(row, size)
        rows = column.rows_of(row)
        rows = rows[column.flags[rows] != Flag.CROWD.value] if format.training else rows
        boxes = column.boxes[rows] * (*scale, *scale)
        coverage = np.ones(len(rows)) if format.training else np.nan_to_num(column.areas[rows] / areas_of(boxes), nan=1)
        keypoints = column.keypoints[rows] * (*scale, 1) if "keypoints" in format.targets else None
        has_masks = "masks" in format.targets
        shapes = Shapes(
            size,
            size,
            _IDENTITY,
            boxes,
            column.labels[rows],
            coverage,
            ignored=None if format.training else column.flags[rows] != Flag.NONE,
            keypoints=keypoints,
            mirrored=mirrored_keypoints(tuple(format.keypoint_names)) if format.keypoint_names else column.mirrored,
            silhouettes=[self._silhouette(at, size, scale) for at in rows.tolist()] if has_masks else None,
            placements=[Placement.whole(size)] * len(rows) if has_masks else (),
        )
        if keypoints is None and column.frames[row, 0]:
            return shapes  # its boxes were clipped when they were read
        return shapes.within(
            size, _IDENTITY, move_boxes(boxes, _IDENTITY, *size), None if keypoints is None else keypoints[..., :2]
        )

    def scale(self, row: int, size: Size) -> tuple[int, int]:
        """From the row's coordinates to pixels, across and down."""
        height, width = self.column.frames[row].tolist()
        if height > RELATIVE and (height, width) != size:
            turned = "; if its EXIF turns it, set exif_orientation=False" if (width, height) == size else ""
            raise DataError(f"it is {size[1]}×{size[0]}, but {self.column.title} says {width}×{height}{turned}")
        return (size[1], size[0]) if height == RELATIVE else (1, 1)

    def doubtful(self, row: int, keeps_shape: bool) -> str | None:
        has_no_size = self.column.frames[row, 0] <= RELATIVE
        return (
            f"its annotation in {self.column.title}"
            if len(self.column.rows_of(row)) and (keeps_shape or has_no_size)
            else None
        )

    def _silhouette(self, at: int, size: Size, scale: tuple[int, int]) -> Silhouette:
        if runs := self.column.table["runs"][at].as_py():
            return {"size": list(size), "counts": runs}
        polygons = [np.asarray(each.values).reshape(-1, 2) * scale for each in self.column.table["polygons"][at]]
        if not polygons:
            raise DataError(f"one of its objects has no mask in {self.column.title}")
        return polygons


@dataclass(frozen=True)
class PlaneReader(FollowerReader):
    field: str
    column: ImageColumn
    kind: Kind
    format: ImageFormat

    def read(self, row: int, size: Size) -> Follower:
        try:
            data = self.column.read(row)
            if self.kind is Kind.SCALED:
                return Scaled.beside(decode(data, format=self.format).pixels, size)
            plane = Map(decode_map(data, self.field))
            check_alignable(plane.size, size, "the image")
        except Exception as error:
            raise_unless_bad_sample(error, self.column.name(row))
            raise DataError(f"its {self.field} {self.column.name(row)}: {getattr(error, 'strerror', error)}") from error
        return plane if plane.size == size else plane.moved(Motion(How.RESIZE, _IDENTITY, size))

    def doubtful(self, row: int, keeps_shape: bool) -> str | None:
        return self.column.name(row) if keeps_shape and self.kind is Kind.MAP else None
