"""Classes of other libraries that only wrap known steps. Each function gives the steps that one stands for."""

from typing import Any

import torch
from torchvision.transforms import v2


def to_floats(mean: Any, std: Any, scale: bool = True) -> list[Any]:
    """From a PIL image or a tensor."""
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=scale), v2.Normalize(mean, std), v2.ToPureTensor()]


def classification_preset(preset: Any) -> list[Any]:
    """What `weights.transforms()` gives for torchvision's classifiers."""
    return [*_resize_of(preset), v2.CenterCrop(preset.crop_size), *to_floats(preset.mean, preset.std)]


def segmentation_preset(preset: Any) -> list[Any]:
    return [*_resize_of(preset), *to_floats(preset.mean, preset.std)]


def _resize_of(preset: Any) -> list[Any]:
    size = preset.resize_size
    return [v2.Resize(size, preset.interpolation, antialias=preset.antialias)] if size else []


def held_transform(wrapper: Any) -> Any:
    return wrapper.transform


def lightly_solarization(wrapper: Any) -> Any:
    return v2.RandomSolarize(wrapper.threshold, wrapper.prob)


def lightly_rotation(wrapper: Any) -> Any:
    return v2.RandomApply([v2.RandomRotation((wrapper.angle, wrapper.angle))], wrapper.prob)


def open_clip_at_times(wrapper: Any) -> Any:
    return v2.RandomApply([wrapper.transf], wrapper.p)
