"""A field is a column with a kind, which says what a transform may do to it."""

from dataclasses import dataclass
from enum import Enum

from datamodules.table.columns import Column

ID, IMAGE, CONDITIONING, MASK, LABEL, TEXT = "id", "image", "conditioning_image", "mask", "label", "text"
IMAGE_FIELDS = (IMAGE, CONDITIONING, MASK)
ITEM = "the item"  # the column of what the user's code makes
PART = "module"  # in a concatenated table, the number of each row's part


class Kind(Enum):
    IMAGE = "image"  # gets every step
    GUIDE = "guide"  # an image that gets the geometry only
    MASK = "mask"  # class ids, which get the geometry without blending
    BOXES = "boxes"
    POINTS = "points"
    LABEL = "label"
    TEXT = "text"
    VALUE = "value"  # passes through

    @property
    def is_pixels(self) -> bool:
        return self in (Kind.IMAGE, Kind.GUIDE, Kind.MASK)

    @property
    def is_coordinates(self) -> bool:
        return self in (Kind.BOXES, Kind.POINTS)


KIND_BY_NAME = {IMAGE: Kind.IMAGE, CONDITIONING: Kind.GUIDE, MASK: Kind.MASK, LABEL: Kind.LABEL, TEXT: Kind.TEXT}


@dataclass(frozen=True)
class Field:
    column: Column
    kind: Kind

    @property
    def frame(self) -> str | None:
        """The image that the field lies on, and must move with."""
        return IMAGE if self.kind.is_pixels or self.kind.is_coordinates else None
