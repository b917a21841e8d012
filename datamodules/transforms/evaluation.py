"""What evaluation puts in place of a random step that sets the size."""

import copy
from typing import Any, NamedTuple

from torchvision.transforms import InterpolationMode, v2

from datamodules.kernel.picture import Size
from datamodules.system.optional import require
from datamodules.transforms.editing import JITTERS
from datamodules.transforms.letterbox import Letterbox
from datamodules.transforms.lowering import crop_padding


class Framing(NamedTuple):
    """A centre crop keeps `centre` of the shorter side. Where every pixel is scored, the image stays `whole`."""

    centre: float = 0.875
    whole: bool = False


def dropped(step: Any, framing: Framing) -> list[Any]:
    return []


def unknowable(step: Any, framing: Framing) -> None:
    """No fixed step is plainly the right one."""


def central(size: Size, framing: Framing, **resize: Any) -> list[Any]:
    if framing.whole:
        return [v2.Resize(size, **resize)]
    return [v2.Resize(round(max(size) / framing.centre), **resize), v2.CenterCrop(size)]


def resize_options(step: Any) -> dict[str, Any]:
    """A step's filter, for another that resizes in its place. timm picks one of a tuple at random."""
    mode = getattr(step, "interpolation", InterpolationMode.BILINEAR)
    return {
        "interpolation": mode[0] if isinstance(mode, tuple | list) else mode,
        "antialias": getattr(step, "antialias", True),
    }


def for_resized_crop(step: Any, framing: Framing) -> list[Any]:
    return central((step.size[0], step.size[-1]), framing, **resize_options(step))


def for_crop(step: Any, framing: Framing) -> list[Any]:
    if framing.whole:
        return []
    padding = [v2.Pad(crop_padding(step), step.fill, step.padding_mode)] if step.padding else []
    return [*padding, v2.CenterCrop(step.size)]


def for_mosaic(step: Any, framing: Framing) -> list[Any]:
    return [Letterbox(step.size, step.fill)]


def for_jitter(step: Any, framing: Framing) -> list[Any]:
    """Factors that are all fixed are kept, in one order."""
    ranges = {name: getattr(step, name) for name in JITTERS if getattr(step, name) is not None}
    are_fixed = all(low == high for low, high in ranges.values())
    return [v2.ColorJitter(**{name: bounds}) for name, bounds in ranges.items() if are_fixed]


def for_albumentations_resized_crop(step: Any, framing: Framing) -> list[Any]:
    library = require("albumentations", "the transform")
    if framing.whole:
        return [library.Resize(*step.size, interpolation=step.interpolation)]
    resize = library.SmallestMaxSize(round(max(step.size) / framing.centre), interpolation=step.interpolation)
    return [resize, library.CenterCrop(*step.size)]


def for_albumentations_crop(step: Any, framing: Framing) -> list[Any]:
    library = require("albumentations", "the transform")
    return [] if framing.whole else [library.CenterCrop(step.height, step.width, pad_if_needed=True)]


def for_clahe(step: Any, framing: Framing) -> list[Any]:
    """Its limit is a range even where one number was given, and no limit in it leaves the image as it was."""
    fixed = copy.deepcopy(step)
    fixed.clip_limit = (sum(step.clip_limit) / 2,) * 2
    return [fixed]


def for_padding(step: Any, framing: Framing) -> list[Any]:
    fixed = copy.deepcopy(step)
    fixed.position = "center"
    return [fixed]
