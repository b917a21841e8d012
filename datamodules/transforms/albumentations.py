"""Runs an Albumentations pipeline on an image and its partners, seeded for each sample."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from datamodules.errors import OptionError, summarize
from datamodules.system.optional import require
from datamodules.system.seeding import random_states_kept, reseed
from datamodules.table.fields import IMAGE, Kind
from datamodules.transforms.registry import leaves, name_of, op_of

TRIAL_SIDE, _TRIALS = 256, 8
_LINEAR = 1  # cv2.INTER_LINEAR


class Albumentations:
    """The library keeps its parameters to itself, so each partner but one mask takes a further run under one seed."""

    def __init__(self, pipeline: Any, kinds: Mapping[str, Kind], ignore_index: int) -> None:
        self._pipeline, self._kinds, self._ignore_index = copy.deepcopy(pipeline), kinds, ignore_index
        for step in leaves(self._pipeline):
            if getattr(step, "fill_mask", None) is not None and not op_of(step).fills_with_label:
                step.fill_mask = ignore_index
        readers = [name_of(step) for step in leaves(pipeline) if op_of(step).reads_mask]
        if readers and (len(kinds) > 2 or Kind.GUIDE in kinds.values()):
            raise OptionError(
                f"{summarize(readers)} would misalign the conditioning image or second mask. "
                "Apply it in sample_transform."
            )
        # A guide goes through as a mask, which gets the geometry only, but is blended like an image.
        self._smooth = copy.deepcopy(pipeline)
        if hasattr(self._smooth, "set_mask_interpolation"):
            self._smooth.set_mask_interpolation(_LINEAR)

    def __call__(self, images: dict[str, Any], seed: int) -> dict[str, Any]:
        pixels = np.array(images[IMAGE])
        out: dict[str, Any] = {}
        for name in (name for name in images if self._kinds[name] is Kind.MASK):
            result = _run(self._pipeline, {"image": pixels.copy(), "mask": self._as_ids(images[name])}, seed)
            out = {IMAGE: _channels_first(result["image"]), name: torch.as_tensor(result["mask"]).long()} | out
        out = out or {IMAGE: _channels_first(_run(self._pipeline, {"image": pixels}, seed)["image"])}
        for name in (name for name in images if self._kinds[name] is Kind.GUIDE):
            guide = images[name].permute(1, 2, 0).contiguous().numpy()
            moved = torch.as_tensor(_run(self._smooth, {"image": pixels, "mask": guide}, seed)["mask"])
            out[name] = moved.permute(2, 0, 1) if moved.shape[:2] == out[IMAGE].shape[1:] else moved
        return out

    def _as_ids(self, mask: torch.Tensor) -> Any:
        ids = mask.numpy()
        in_bytes = all(0 <= each <= 255 for each in (ids.min(), ids.max(), self._ignore_index))
        return ids.astype(np.uint8 if in_bytes else np.int32)  # some of OpenCV takes only bytes


def compose_like(pipeline: Any, steps: list[Any]) -> Any:
    """Other steps, for the same boxes, keypoints and further targets as `pipeline`."""
    targets = {name: each.params for name, each in getattr(pipeline, "processors", {}).items()}
    further = vars(pipeline).get("_additional_targets")
    compose = require("albumentations", "the transform").Compose
    return compose(copy.deepcopy(steps), targets.get("bboxes"), targets.get("keypoints"), further)


def trial_results(step: Any) -> list[Any]:
    """What one step makes of one square image under several seeds."""
    image = np.random.default_rng(0).integers(0, 256, (TRIAL_SIDE, TRIAL_SIDE, 3), dtype=np.uint8)
    pipeline, results = compose_like(step, [step]), []
    with random_states_kept():
        for seed in range(_TRIALS):
            reseed(seed << 32)
            results.append(np.asarray(_run(pipeline, {"image": image.copy()}, seed)["image"]))
    return results


def _run(pipeline: Any, inputs: dict[str, Any], seed: int) -> Any:
    pipeline.set_random_seed(seed & 0xFFFFFFFF)
    return pipeline(**inputs)


def _channels_first(image: Any) -> torch.Tensor:
    return (
        image if isinstance(image, torch.Tensor) else torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
    )
