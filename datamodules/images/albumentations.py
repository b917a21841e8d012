"""Runs an Albumentations pipeline on an image and its partners, seeded for each sample."""

import copy
from typing import Any

import numpy as np
import torch

from datamodules.fields import CONDITIONING, IMAGE, MASK
from datamodules.images.masks import ID_LIMIT

_BELOW = -ID_LIMIT - 1000
_LINEAR = 1  # cv2.INTER_LINEAR


def is_albumentations(transform: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


class Albumentations:
    def __init__(self, pipeline: Any, ignore_index: int) -> None:
        self._pipeline, self._ignore_index = copy.deepcopy(pipeline), ignore_index
        # A conditioning image goes through as a mask, which gets the geometry only, but is blended like an image.
        self._smooth = copy.deepcopy(pipeline)
        if hasattr(self._smooth, "set_mask_interpolation"):
            self._smooth.set_mask_interpolation(_LINEAR)

    def __call__(self, images: dict[str, Any], seed: int) -> dict[str, Any]:
        inputs = {"image": np.array(images[IMAGE])}
        if MASK in images:
            # Ids far below zero tell the mask's own pixels from padding, whatever the pipeline fills with.
            inputs["mask"] = (_BELOW - images[MASK].numpy()).astype(np.int32)
        result = _run(self._pipeline, inputs, seed)
        out = {IMAGE: _channels_first(result["image"])}
        if MASK in images:
            mask = torch.as_tensor(result["mask"]).long()
            out[MASK] = torch.where(mask < _BELOW + ID_LIMIT, _BELOW - mask, self._ignore_index)
        if CONDITIONING in images:
            inputs["mask"] = images[CONDITIONING].permute(1, 2, 0).contiguous().numpy()
            moved = torch.as_tensor(_run(self._smooth, inputs, seed)["mask"])
            out[CONDITIONING] = moved.permute(2, 0, 1) if moved.shape[:2] == out[IMAGE].shape[1:] else moved
        return out


def _run(pipeline: Any, inputs: dict[str, Any], seed: int) -> Any:
    pipeline.set_random_seed(seed & 0xFFFFFFFF)
    return pipeline(**inputs)


def _channels_first(image: Any) -> torch.Tensor:
    return (
        image if isinstance(image, torch.Tensor) else torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
    )
