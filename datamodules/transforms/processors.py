"""A Hugging Face image processor as a transform, which gives one image's `pixel_values`."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from datamodules.errors import OptionError
from datamodules.transforms.wrappers import to_floats

_TRIAL_SIZES = ((331, 503), (1201, 350), (40, 31))
_TOLERANCE = 0.75  # grey levels on average, between two libraries' resizes of noise; a shift by a pixel makes several
_CONVNEXT_WARPS_FROM = 384

_found: dict[tuple[type, str], list[Any] | None] = {}


class PixelValues:
    """Runs the processor unchanged."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.__name__ = processor, type(processor).__name__

    def __call__(self, image: Any) -> torch.Tensor:
        outputs = self.processor(image, return_tensors="pt")
        if outputs["pixel_values"].ndim != 4 or len(outputs["pixel_values"]) != 1:
            raise OptionError(
                f"{self.__name__} makes more than one image of each, so it cannot be a transform. "
                "Give it to VisionLanguageDataModule, or call it in a collate_fn."
            )
        values: torch.Tensor = outputs["pixel_values"][0]
        return values


class FloorCenterCrop(v2.CenterCrop):
    """An odd margin's spare pixel is always at the end, where torchvision rounds to even."""

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        spare = [side - wanted for side, wanted in zip(v2.functional.get_size(value), self.size, strict=True)]
        return v2.functional.crop(value, int(spare[0] / 2), int(spare[1] / 2), *self.size)


def is_image_processor(step: object) -> bool:
    kinds = type(step).__mro__
    return any(kind.__name__ == "BaseImageProcessor" and kind.__module__.startswith("transformers.") for kind in kinds)


def steps_of(processor: Any) -> Any:
    """Its resize, crop and normalisation. There are hundreds of kinds, so a trial tells if those are all it does."""
    key = type(processor), processor.to_json_string()
    if key not in _found:
        _found[key] = None
        with suppress(AttributeError, KeyError, OptionError, TypeError, ValueError):  # its settings are of another kind
            steps = [v2.RGB(), *_geometry(processor), *to_floats(*_statistics(processor), scale=False)]
            if type(processor).__module__.startswith("transformers.") and _agree(processor, steps):
                _found[key] = steps
    return _found[key] or PixelValues(processor)


def _geometry(processor: Any) -> list[Any]:
    steps = []
    if processor.do_resize:
        size, mode = dict(processor.size), int(processor.resample)
        shorter, share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
        if shorter and share and shorter < _CONVNEXT_WARPS_FROM:
            steps += [v2.Resize(int(shorter / share), mode), FloorCenterCrop(shorter)]
        elif shorter and not size.get("longest_edge"):  # which each processor rounds in its own way
            steps.append(v2.Resize((shorter, shorter) if share else shorter, mode))
        else:
            steps.append(v2.Resize((size["height"], size["width"]), mode))
    if getattr(processor, "do_center_crop", False):
        steps.append(FloorCenterCrop((processor.crop_size["height"], processor.crop_size["width"])))
    return steps


def _statistics(processor: Any) -> tuple[list[float], list[float]]:
    """For the values as they come, since a processor rescales bytes and floats alike."""
    factor = processor.rescale_factor if processor.do_rescale else 1
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return (np.ravel(mean) / factor).tolist(), (np.ravel(std) / factor).tolist()


def _agree(processor: Any, steps: list[Any]) -> bool:
    level = 1 / min(_statistics(processor)[1])
    for size in _TRIAL_SIZES:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        theirs, ours = PixelValues(processor)(image), v2.Compose(steps)(image)
        if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            return False
        if (theirs - ours).abs().mean() > _TOLERANCE * level:
            return False
    return True
