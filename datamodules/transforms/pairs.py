"""The recipes of an image's partners: every geometric step of the image's, and none of its colour changes."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torchvision.transforms import InterpolationMode

from datamodules.decode.masks import as_colour
from datamodules.errors import OptionError
from datamodules.kernel.filters import Filter
from datamodules.kernel.passes import Form, Output, Step
from datamodules.transforms.recipe import Part, Recipe
from datamodules.transforms.recognise import geometry, known_name

_GEOMETRIC = frozenset(
    "CenterCrop ElasticTransform Pad RandomAffine RandomCrop RandomHorizontalFlip RandomPerspective RandomResize "
    "RandomResizedCrop RandomRotation RandomShortestSize RandomVerticalFlip RandomZoomOut Resize ScaleJitter".split()
)
_PHOTOMETRIC = frozenset(
    "ColorJitter ConvertImageDtype GaussianBlur GaussianNoise Grayscale Identity JPEG Normalize PILToTensor RGB "
    "RandomAdjustSharpness RandomAutocontrast RandomChannelPermutation RandomEqualize RandomErasing RandomGrayscale "
    "RandomInvert RandomPhotometricDistort RandomPosterize RandomSolarize ToDtype ToImage ToPILImage ToPureTensor "
    "ToTensor".split()
)
_AUGMENTING = frozenset(
    "AugMix AugMixAugment AutoAugment ElasticTransform RandAugment RandomAffine RandomHorizontalFlip RandomPerspective "
    "RandomRotation RandomVerticalFlip TrivialAugmentWide".split()
)
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")


def conditioning_recipe(parts: Iterable[Part]) -> Recipe:
    return _ending_in(_geometry_of(parts), Output(Form.FLOATS, scale=(1 / 255,)))


def mask_recipe(parts: Iterable[Part], ignore_index: int) -> Recipe:
    fill = as_colour(ignore_index)

    def for_mask(part: Part) -> Part:
        if part.after is None:
            return replace(part, transform=_nearest(part.transform, fill))
        steps = (replace(step, filter=Filter.NEAREST, fill=step.fill and fill) for step in part.steps)
        return replace(part, steps=tuple(steps))

    return _ending_in([for_mask(part) for part in _geometry_of(parts)], Output(Form.IDS))


def _ending_in(parts: list[Part], output: Output) -> Recipe:
    return Recipe.of([*parts, Part(_unreachable, 0, after=output)])


def _unreachable(image: Any) -> Any:
    raise TypeError(f"a geometric step gave {type(image).__name__} instead of a PIL image")


def _geometry_of(parts: Iterable[Part]) -> list[Part]:
    kept = []
    for part in parts:
        if part.steps:
            kept.append(replace(part, after=Output()))
        elif part.after is None and _is_geometric(part.transform):
            steps: list[Step] = geometry(part.transform, Output()) or []
            # A step that draws nothing may be fused here even though the image's is not.
            fusable = steps and not any(step.random for step in steps)
            kept.append(replace(part, steps=tuple(steps), after=Output()) if fusable else part)
    return kept


def changes_only_colour(transform: Any) -> bool:
    return _is_all_among(transform, _PHOTOMETRIC)


def only_augments(transform: Any) -> bool:
    """Whether an image has the same size and scale of values without this step."""
    return _is_all_among(transform, _PHOTOMETRIC | _AUGMENTING)


def _is_all_among(transform: Any, names: frozenset[str]) -> bool:
    if known_name(transform) in _CONTAINERS:
        return all(_is_all_among(each, names) for each in transform.transforms)
    return known_name(transform) in names


def _is_geometric(transform: Any) -> bool:
    if _is_all_among(transform, _GEOMETRIC) or changes_only_colour(transform):
        return not changes_only_colour(transform)
    raise OptionError(
        f"{type(transform).__name__} is not known to change only geometry or only colour, so it could misalign "
        "the pair. Apply it in sample_transform, which gets the whole sample."
    )


def _nearest(transform: Any, fill: tuple[int, int, int]) -> Any:
    """A copy that draws the same parameters, but neither blends class ids nor pads with one."""
    twin = copy.deepcopy(transform)
    if known_name(twin) in _CONTAINERS:
        for index, each in enumerate(twin.transforms):
            twin.transforms[index] = _nearest(each, fill)
    if hasattr(twin, "interpolation"):
        twin.interpolation = InterpolationMode.NEAREST
    if hasattr(twin, "fill"):
        twin.fill, twin._fill = fill, {"others": list(fill)}  # version 1 reads the first, version 2 the second
    return twin
