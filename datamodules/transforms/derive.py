"""What one transform can take from another, so that training and evaluation give the model the same kind of input."""

import copy
import logging
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np
from torchvision.transforms import v2

from datamodules.kernel.picture import Size
from datamodules.system.optional import require
from datamodules.transforms.albumentations import is_albumentations
from datamodules.transforms.pairs import only_augments
from datamodules.transforms.recipe import Recipe, parse
from datamodules.transforms.recognise import flatten, known_name

log = logging.getLogger(__name__)

_TO_TENSOR = ("ToTensor", "ToImage", "PILToTensor", "ToDtype", "ConvertImageDtype", "Normalize")


class Role(Enum):
    CONVERTS = auto()
    SIZES = auto()
    CROPS_AT_RANDOM = auto()
    AUGMENTS = auto()
    UNKNOWN = auto()


class Given:
    """A transform of the user's, seen as steps of torchvision's."""

    roles: ClassVar[dict[str, Role]] = {
        **dict.fromkeys((*_TO_TENSOR, "Grayscale", "RGB", "ToPILImage"), Role.CONVERTS),
        **dict.fromkeys(("Resize", "CenterCrop", "Pad"), Role.SIZES),
        **dict.fromkeys(("RandomResizedCrop", "RandomCrop"), Role.CROPS_AT_RANDOM),
    }

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self._steps = [(step, self._role(step)) for step in self._flatten(transform)]

    @staticmethod
    def of(transform: Any) -> "Given":
        return (_GivenAlbumentations if is_albumentations(transform) else Given)(transform)

    @property
    def followable(self) -> bool:
        """Whether we can tell what kind of tensor it makes."""
        return any(known_name(step) in _TO_TENSOR for step, _ in self._steps)

    @property
    def size(self) -> Size | None:
        return Recipe.of(parse(self.transform)).fixed_size

    @property
    def resizes(self) -> bool:
        return bool(self._having(Role.SIZES))

    @property
    def shorter_side(self) -> Size | None:
        """As a square, if the last step that sizes is a resize of that side."""
        last = next(reversed(self._having(Role.SIZES)), None)
        sides = np.ravel(last.size or ()).tolist() if last and known_name(last) == "Resize" else []
        return (sides[0], sides[0]) if len(sides) == 1 else None

    @property
    def unknown(self) -> list[str]:
        return [getattr(step, "__name__", type(step).__name__) for step in self._having(Role.UNKNOWN)]

    def warn_of_unknown_steps(self) -> None:
        if names := ", ".join(self.unknown):
            log.warning("Only one transform is given, and the other cannot follow its %s. Give both.", names)

    def conversions(self) -> Any:
        return self._compose(self._having(Role.CONVERTS))

    def without_chance(self, centre: float, keep_unknown: bool = False) -> Any:
        """Its resizes and conversions, with random crops made central. `centre` is as in `DefaultRecipe`."""
        if keep_unknown and not self._having(Role.CROPS_AT_RANDOM, Role.AUGMENTS):
            return self.transform
        steps = []
        for step, role in self._steps:
            if role is Role.CROPS_AT_RANDOM:
                steps += self._central(step, centre)
            elif role in (Role.CONVERTS, Role.SIZES) or (keep_unknown and role is Role.UNKNOWN):
                steps.append(step)
        return self._compose(steps)

    def _having(self, *roles: Role) -> list[Any]:
        return [step for step, role in self._steps if role in roles]

    def _flatten(self, transform: Any) -> Iterator[Any]:
        return flatten(transform)

    def _role(self, step: Any) -> Role:
        return self.roles.get(known_name(step)) or (Role.AUGMENTS if only_augments(step) else Role.UNKNOWN)

    def _central(self, crop: Any, centre: float) -> list[Any]:
        if known_name(crop) == "RandomCrop":
            return [v2.CenterCrop(crop.size)]
        return resize_and_crop((crop.size[0], crop.size[-1]), centre)

    def _compose(self, steps: list[Any]) -> Any:
        return v2.Compose(steps or [v2.Identity()])


class _GivenAlbumentations(Given):
    """Its own steps are kept, because OpenCV resizes otherwise than torchvision."""

    roles: ClassVar[dict[str, Role]] = {
        **dict.fromkeys(("Normalize", "ToFloat", "FromFloat", "ToTensorV2", "ToGray", "ToRGB"), Role.CONVERTS),
        **dict.fromkeys("Resize SmallestMaxSize LongestMaxSize CenterCrop Crop Pad PadIfNeeded".split(), Role.SIZES),
        **dict.fromkeys(("RandomResizedCrop", "RandomCrop", "CropNonEmptyMaskIfExists"), Role.CROPS_AT_RANDOM),
    }

    @property
    def followable(self) -> bool:
        return True

    @property
    def size(self) -> Size | None:
        last = next(reversed(self._having(Role.SIZES, Role.CROPS_AT_RANDOM)), None)
        return (last.height, last.width) if last and hasattr(last, "height") else getattr(last, "size", None)

    def _flatten(self, transform: Any) -> Iterator[Any]:
        if type(transform).__name__ in ("Compose", "ReplayCompose", "Sequential") and getattr(transform, "p", 0) == 1:
            for step in transform.transforms:
                yield from self._flatten(step)
        else:
            yield transform

    def _role(self, step: Any) -> Role:
        name = type(step).__name__
        if not type(step).__module__.startswith("albumentations."):
            return Role.UNKNOWN
        if step.p < 1:
            return Role.AUGMENTS
        inner = {self._role(each) for each in getattr(step, "transforms", ())}
        may_matter = re.search("Crop|Lambda|Mosaic", name) or inner - {Role.AUGMENTS}
        return self.roles.get(name) or (Role.UNKNOWN if may_matter else Role.AUGMENTS)

    def _central(self, crop: Any, centre: float) -> list[Any]:
        library = require("albumentations", "the transform")
        if type(crop).__name__ == "RandomResizedCrop":
            resize = library.SmallestMaxSize(round(max(crop.size) / centre), interpolation=crop.interpolation)
            return [resize, library.CenterCrop(*crop.size)]
        return [library.CenterCrop(crop.height, crop.width, pad_if_needed=True)]

    def _compose(self, steps: list[Any]) -> Any:
        targets = {name: each.params for name, each in self.transform.processors.items()}
        return require("albumentations", "the transform").Compose(
            copy.deepcopy(steps), targets.get("bboxes"), targets.get("keypoints"), self.transform._additional_targets
        )


def resize_and_crop(size: Size, centre: float) -> list[Any]:
    return [v2.Resize(round(max(size) / centre)), v2.CenterCrop(size)]
