"""Runs an Albumentations pipeline on an image and its partners, seeded for each sample."""

import copy
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from datamodules.errors import OptionError, summarize
from datamodules.table.fields import CONDITIONING, IMAGE, MASK

_LINEAR = 1  # cv2.INTER_LINEAR
_READ_THE_MASK = {"CropNonEmptyMaskIfExists", "MaskDropout", "ConstrainedCoarseDropout"}


def is_albumentations(transform: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


class Albumentations:
    def __init__(self, pipeline: Any, fields: Collection[str], ignore_index: int) -> None:
        self._pipeline, self._ignore_index = copy.deepcopy(pipeline), ignore_index
        for step in _steps(self._pipeline):
            # A dropout's fill is a label of the user's choice; any other is padding.
            if getattr(step, "fill_mask", None) is not None and not re.search("Dropout|Erasing|Masking", _name(step)):
                step.fill_mask = ignore_index
        if CONDITIONING in fields and (readers := _READ_THE_MASK.intersection(map(_name, _steps(pipeline)))):
            raise OptionError(
                f"{summarize(readers)} would misalign the conditioning image. Apply it in sample_transform."
            )
        # A conditioning image goes through as a mask, which gets the geometry only, but is blended like an image.
        self._smooth = copy.deepcopy(pipeline)
        if hasattr(self._smooth, "set_mask_interpolation"):
            self._smooth.set_mask_interpolation(_LINEAR)

    def __call__(self, images: dict[str, Any], seed: int) -> dict[str, Any]:
        inputs = {"image": np.array(images[IMAGE])}
        if MASK in images:
            ids = images[MASK].numpy()
            in_bytes = all(0 <= each <= 255 for each in (ids.min(), ids.max(), self._ignore_index))
            inputs["mask"] = ids.astype(np.uint8 if in_bytes else np.int32)  # some of OpenCV takes only bytes
        result = _run(self._pipeline, inputs, seed)
        out = {IMAGE: _channels_first(result["image"])}
        if MASK in images:
            out[MASK] = torch.as_tensor(result["mask"]).long()
        if CONDITIONING in images:
            inputs["mask"] = images[CONDITIONING].permute(1, 2, 0).contiguous().numpy()
            moved = torch.as_tensor(_run(self._smooth, inputs, seed)["mask"])
            out[CONDITIONING] = moved.permute(2, 0, 1) if moved.shape[:2] == out[IMAGE].shape[1:] else moved
        return out


def _steps(transform: Any) -> Iterator[Any]:
    yield transform
    for each in getattr(transform, "transforms", ()):
        yield from _steps(each)


def _name(step: Any) -> str:
    return type(step).__name__


def _run(pipeline: Any, inputs: dict[str, Any], seed: int) -> Any:
    pipeline.set_random_seed(seed & 0xFFFFFFFF)
    return pipeline(**inputs)


def _channels_first(image: Any) -> torch.Tensor:
    return (
        image if isinstance(image, torch.Tensor) else torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
    )
