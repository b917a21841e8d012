"""A field is a column with a kind, which says what a transform may do to it."""

from dataclasses import dataclass
from enum import Enum

from datamodules.table.columns import Column

ID, IMAGE, CONDITIONING, MASK, LABEL, TEXT = "id", "image", "conditioning_image", "mask", "label", "text"
IMAGE_FIELDS = (IMAGE, CONDITIONING, MASK)
OBJECTS, IMAGES, MESSAGES = "objects", "images", "messages"
QUESTION, ANSWER, REPEATS = "question", "answer", "repeats"
ITEM = "the item"  # the column of what the user's code makes
PART = "module"  # in a concatenated table, the number of each row's part


class Kind(Enum):
    IMAGE = "image"  # gets every step
    GUIDE = "guide"  # an image that gets the geometry only
    MASK = "mask"  # class ids, which get the geometry without blending
    MAP = "map"  # a float for each pixel
    SCALED = "scaled"  # an image that gets the geometry at its own scale
    OBJECTS = "objects"  # boxes, each with its class, and perhaps a mask and keypoints
    ARRAY = "array"  # numbers in a file, which pass through
    BOXES = "boxes"  # these two are coordinates in a form that we cannot move
    POINTS = "points"
    LABEL = "label"
    TEXT = "text"
    MESSAGES = "messages"
    IMAGES = "images"  # any number, each of which is treated as the image of a sample
    VALUE = "value"  # passes through

    @property
    def is_pixels(self) -> bool:
        return self in (Kind.IMAGE, Kind.GUIDE, Kind.MASK)

    @property
    def follows(self) -> bool:
        """Whether it is moved outside the kernel, by the parameters that the image gets."""
        return self in (Kind.MAP, Kind.SCALED, Kind.OBJECTS)

    @property
    def is_stored(self) -> bool:
        """Whether its values are files, or their bytes."""
        return self.is_pixels or self in (Kind.MAP, Kind.SCALED, Kind.ARRAY)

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
        return IMAGE if self.kind.is_pixels or self.kind.follows or self.kind.is_coordinates else None
