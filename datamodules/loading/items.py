"""The column that the user's own code makes: the items of a torch dataset, or what a `loader=` returns."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from datamodules.errors import OptionError
from datamodules.kernel.picture import Size
from datamodules.sources.coordinates import coordinates_in, may_be_place
from datamodules.sources.naming import conventional
from datamodules.system.seeding import random_states_kept
from datamodules.table import Items, Table
from datamodules.table.fields import IMAGE, LABEL, Kind
from datamodules.table.samples import as_fields
from datamodules.table.skipped import MOST_IN_A_ROW
from datamodules.transforms.program import Program, left_behind
from datamodules.transforms.registry import leaves

_OVERSHOOT = 0.1  # that resampling may have caused


@dataclass(frozen=True)
class ItemReader:
    """Reads a table's items, and transforms their images where that leaves nothing behind."""

    table: Table
    default_geometry: bool = False  # the crops and flips are our choice
    collate_moves: bool = False
    default_scale: bool = False  # the normalisation is our choice, and takes floats to lie in [0, 1]

    @cached_property
    def column(self) -> Items:
        assert self.table.items is not None
        return self.table.items

    def read(self, row: int) -> Any:
        """The item, with its label under the table's class map."""
        item = self.column.source[row]
        if self._class_indices is None or (name := field_named(item, LABEL)) is None:
            return item
        label = as_fields(item)[name]
        return item if label < 0 else with_field(item, name, self._class_indices[label])  # -1 stands for no label

    def transformed(self, item: Any, program: Program, seed: int) -> Any:
        """With the program applied to a dict's image, a tuple's first member, or else the item itself."""
        if not program.transforms and not self.collate_moves:
            return item
        if (name := field_named(item, IMAGE)) is None:
            if not program.transforms:
                return item
            raise OptionError(f"The transform finds no image among {list(item)}. Use sample_transform.")
        fields = as_fields(item)
        image = fields[name]
        others = {key: value for key, value in fields.items() if key != name and key not in self._values}
        if program.moves or self.collate_moves:
            self._check_coordinates(others, program)
        if self.default_scale and _is_scaled_otherwise(image):
            raise OptionError(
                f"{self.column.title} gives images with values outside 0 to 1, which the default recipe would "
                "normalise once more. Give a train_transform, which may be an empty list."
            )
        partners = [each for value in others.values() for each in _partners_in(value, image)] if program.moves else []
        if not partners:
            return with_field(item, name, program(image, seed))
        is_v2 = not program.has_views and all(isinstance(step, v2.Transform) for step in leaves(program.transforms))
        if not (is_v2 and all(isinstance(each, tv_tensors.TVTensor) for each in partners)):
            raise OptionError(
                "The transform would move the image but not its mask, boxes or second image. Use sample_transform, "
                "or give those as torchvision's tv_tensors, with v2 transforms."
            )
        if isinstance(image, np.ndarray) and not isinstance(next(leaves(program.transforms)), v2.ToImage):
            raise OptionError(
                "Torchvision would move the mask, but not an image that is a NumPy array. Start with v2.ToImage()."
            )
        # Among several plain tensors, torchvision would take the first for the image.
        marked = with_field(item, name, tv_tensors.Image(image) if type(image) is torch.Tensor else image)
        return v2.Compose(list(program.transforms))(marked)

    def image_size(self, row: int) -> Size:
        return size_of_image_in(self.read(row))

    def _check_coordinates(self, fields: Mapping[Any, Any], program: Program) -> None:
        found = coordinates_in(fields)
        if self.default_geometry:
            found |= {
                name: Kind.POINTS
                for name, value in fields.items()
                if may_be_place(value)
                and (conventional(str(name)) == LABEL or (str(name).isdigit() and len(value) in (2, 4)))
            }
        if self.collate_moves:
            typed = (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints)
            found |= {
                name: Kind.BOXES
                for name, value in fields.items()
                if any(isinstance(each, typed) for each in _partners_in(value, None))
            }
        if found:
            raise left_behind(found, program.transforms)

    @cached_property
    def _values(self) -> set[str]:
        """The fields that the user has said need not move."""
        return {name for name, kind in self.table.kinds.items() if kind is Kind.VALUE}

    @cached_property
    def _class_indices(self) -> list[int] | None:
        """Our index for each of the items' own, where the two differ."""
        own, ours = self.column.classes, self.table.classes
        if own is None or ours is None or list(ours[: len(own)]) == list(own):
            return None
        index = {name: number for number, name in enumerate(ours)}
        return [index.get(name, -1) for name in own]


def size_of_image_in(item: Any) -> Size:
    image = as_fields(item)[field_named(item, IMAGE)]
    height, width = image.shape[:2] if isinstance(image, np.ndarray) else v2.functional.get_size(image)
    return height, width


def field_named(item: Any, field: str) -> Any:
    """The key under which `as_fields(item)` has the image or the label."""
    return next((key for key in as_fields(item) if isinstance(key, str) and conventional(key) == field), None)


def with_field(item: Any, name: Any, value: Any) -> Any:
    """The item in its own structure, with another value for one of its fields."""
    fields = {**as_fields(item), name: value}
    if isinstance(item, Mapping):
        return fields
    if not isinstance(item, tuple | list):
        return value
    return type(item)(*fields.values()) if hasattr(item, "_make") else type(item)(fields.values())


def _is_scaled_otherwise(image: Any) -> bool:
    is_floats = isinstance(image, torch.Tensor | np.ndarray) and "float" in str(image.dtype)
    return is_floats and not -_OVERSHOOT <= float(image.min()) <= float(image.max()) <= 1 + _OVERSHOOT


def _partners_in(value: Any, image: Any) -> list[Any]:
    """What lies on the image's own pixels, at any depth."""
    if isinstance(value, Mapping | list | tuple):
        members = value.values() if isinstance(value, Mapping) else value
        return [each for member in members for each in _partners_in(member, image)]
    return [value] if isinstance(value, tv_tensors.TVTensor) or _planes(value) & _planes(image) else []


def _planes(value: Any) -> set[tuple[int, ...]]:
    """The height and width that a value may have, with its channels first or last."""
    shape = tuple(value.size[::-1] if isinstance(value, Image.Image) else getattr(value, "shape", ()))
    return {shape[-2:], shape[:2]} if len(shape) in (2, 3) else set()


def gives_pil_images(items: Items) -> bool:
    """Whether the default recipes suit what the user's code makes of the first row that it can make."""
    with random_states_kept():
        for row in range(min(len(items), MOST_IN_A_ROW)):
            with suppress(Exception):  # loading will report it
                return isinstance(as_fields(items.source[row]).get(IMAGE), Image.Image)
    return False
