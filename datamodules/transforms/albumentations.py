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
from datamodules.transforms.planes import Map
from datamodules.transforms.registry import leaves, name_of, op_of
from datamodules.transforms.shapes import Shapes

TRIAL_SIDE, _TRIALS = 256, 8
_LINEAR = 1  # cv2.INTER_LINEAR


class Albumentations:
    """The library keeps its parameters to itself, so each partner but one mask takes a further run under one seed."""

    def __init__(self, pipeline: Any, kinds: Mapping[str, Kind], ignore_index: int) -> None:
        pipeline = _for_our_objects(pipeline) if Kind.OBJECTS in kinds.values() else pipeline
        self._pipeline = _padding_masks_with(ignore_index, pipeline)
        self._zero_padded = _padding_masks_with(0, pipeline)
        self._kinds, self._ignore_index = kinds, ignore_index
        readers = [name_of(step) for step in leaves(pipeline) if op_of(step).reads_mask]
        if readers and (len(kinds) > 2 or not {Kind.IMAGE, Kind.MASK}.issuperset(kinds.values())):
            raise OptionError(
                f"{summarize(readers)} would misalign the conditioning image or second mask. "
                "Apply it in sample_transform."
            )
        # A guide goes through as a mask, which gets the geometry only, but is blended like an image.
        self._smooth = copy.deepcopy(pipeline)
        if hasattr(self._smooth, "set_mask_interpolation"):
            self._smooth.set_mask_interpolation(_LINEAR)

    def __call__(self, images: dict[str, Any], seed: int) -> dict[str, Any]:
        shapes = next((each for each in images.values() if isinstance(each, Shapes)), None)
        # Every run gets the boxes, since a crop may depend on them.
        places = {} if shapes is None else _places(shapes)

        def run(pipeline: Any, image: Any = images[IMAGE], **partners: Any) -> Any:
            return _run(pipeline, {"image": np.array(image), **places, **partners}, seed)

        out: dict[str, Any] = {}
        for name, value in images.items():
            kind, result = self._kinds[name], None
            if kind is Kind.MASK:
                result = run(self._pipeline, mask=self._as_ids(value))
                out[name] = torch.as_tensor(result["mask"]).long()
            elif kind is Kind.GUIDE:
                result = run(self._smooth, mask=value.permute(1, 2, 0).contiguous().numpy())
                out[name] = _partner_channels_first(result)
            elif isinstance(value, Map):
                out[name] = value.by_index(np.asarray(run(self._zero_padded, mask=value.indices)["mask"]))
            elif isinstance(value, Shapes):
                result = run(self._zero_padded, **({"masks": value.masks()} if value.silhouettes else {}))
                out[name] = _moved_shapes(value, result)
            elif kind is Kind.SCALED:
                raise OptionError('A "scaled" partner cannot follow Albumentations. Use torchvision\'s steps.')
            elif name != IMAGE:
                out[name] = _channels_first(run(self._pipeline, value)["image"])
            if result and IMAGE not in out:
                out[IMAGE] = _channels_first(result["image"])
        return out if IMAGE in out else {IMAGE: _channels_first(run(self._pipeline)["image"]), **out}

    def _as_ids(self, mask: torch.Tensor) -> Any:
        ids = mask.numpy()
        in_bytes = all(0 <= each <= 255 for each in (ids.min(), ids.max(), self._ignore_index))
        return ids.astype(np.uint8 if in_bytes else np.int32)  # some of OpenCV takes only bytes


def _padding_masks_with(value: int, pipeline: Any) -> Any:
    twin = copy.deepcopy(pipeline)
    for step in leaves(twin):
        if getattr(step, "fill_mask", None) is not None and not op_of(step).fills_with_label:
            step.fill_mask = value
    return twin


def _for_our_objects(pipeline: Any) -> Any:
    """With our formats in place of the user's, whose limits on small boxes stay."""
    library = require("albumentations", "the transform")
    own = getattr(getattr(pipeline, "processors", {}).get("bboxes"), "params", None)
    limits = {name: value for name, value in vars(own).items() if name.startswith(("min_", "max_"))} if own else {}
    steps, chance = (pipeline.transforms, pipeline.p) if isinstance(pipeline, library.Compose) else ([pipeline], 1)
    boxes, points = library.BboxParams("pascal_voc", **limits), library.KeypointParams("xy", remove_invisible=False)
    return library.Compose(copy.deepcopy(list(steps)), boxes, points, p=chance)


def _places(shapes: Shapes) -> dict[str, Any]:
    """Each box and point ends in its number, since some may be dropped."""
    return {
        name: np.column_stack([each, np.arange(len(each))]).astype(np.float32)
        for name, each in (("bboxes", shapes.boxes), ("keypoints", shapes.points()))
    }


def _moved_shapes(shapes: Shapes, result: Any) -> Shapes:
    boxes, points = np.zeros_like(shapes.boxes), np.full_like(shapes.points(), -1)
    for array, name in ((boxes, "bboxes"), (points, "keypoints")):
        rows = np.asarray(result[name]).reshape(-1, array.shape[1] + 1)
        if len(set(rows[:, -1].tolist())) < len(rows):
            raise OptionError(
                "An Albumentations step made copies of objects, as a mirrored border or a shuffled grid does. "
                "Leave that out."
            )
        array[rows[:, -1].astype(np.int64)] = rows[:, :-1]
    height, width = _channels_first(result["image"]).shape[1:]
    masks = None
    if shapes.silhouettes is not None:
        masks = np.asarray(result.get("masks", ()), np.uint8).reshape(-1, height, width)
    return shapes.replaced((height, width), boxes, points, masks)


def _partner_channels_first(result: Any) -> torch.Tensor:
    moved = torch.as_tensor(result["mask"])
    return moved.permute(2, 0, 1) if moved.shape[:2] == _channels_first(result["image"]).shape[1:] else moved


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
    if isinstance(image, torch.Tensor):
        return image
    return torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
