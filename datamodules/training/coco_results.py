"""A detector's outputs as COCO's results: in the pixels of the original images, and under their own ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from datamodules.errors import OptionError
from datamodules.table import Table
from datamodules.table.fields import ID
from datamodules.table.objects import BACKGROUND
from datamodules.transforms.motions import mapped
from datamodules.transforms.silhouettes import Placement, encoded, rasterised

_MASK_THRESHOLD, _MOST_OVERHANG = 0.5, 1.5


def coco_results(outputs: Any, batch: Any, table: Table) -> list[dict[str, Any]]:
    if not isinstance(batch, Mapping) or "original_size" not in batch:
        raise OptionError("COCO's results need data with boxes, in batches that are dicts. Otherwise name a .csv file.")
    if not isinstance(batch.get("to_original"), torch.Tensor):
        raise OptionError("A sample transform moved the boxes, so the original pixels are lost. Use eval_transform.")
    if not are_detections(outputs):
        raise OptionError("For COCO's results, predict_step must return boxes, labels and scores for each image.")
    if len(outputs) != len(batch[ID]):
        raise OptionError(f"predict_step returned the detections of {len(outputs)} images, not of {len(batch[ID])}.")
    category_ids, image_ids = category_ids_of(table), batch.get("image_id", batch[ID])
    image_ids = image_ids.tolist() if isinstance(image_ids, torch.Tensor) else image_ids
    results, labels = [], [label for label, name in enumerate(table.classes or ()) if name != BACKGROUND]
    for slot, output in enumerate(outputs):
        matrix, (height, width) = _array(batch["to_original"][slot]), batch["original_size"][slot].tolist()
        corners = mapped(_array(output["boxes"]).reshape(-1, 4)[:, [(0, 1), (2, 1), (2, 3), (0, 3)]], matrix).clip(
            0, (width, height)
        )
        starts = corners.min(axis=1)
        for label in set(output["labels"].tolist()) - set(labels):
            raise OptionError(f"predict_step returned the label {label}, but objects have {labels[0]} to {labels[-1]}.")
        columns = {
            "category_id": [category_ids[label] for label in output["labels"].tolist()],
            "bbox": np.hstack([starts, corners.max(axis=1) - starts]).round(3).tolist(),
            "score": _array(output["scores"]).round(6).tolist(),
        }
        if "masks" in output:
            _check_masks(output["masks"], output["boxes"])
            masks = [
                (_array(each) > _MASK_THRESHOLD).astype(np.uint8).reshape(each.shape[-2:]) for each in output["masks"]
            ]
            placement = Placement(matrix, Placement.whole((height, width)).region)
            columns["segmentation"] = [encoded(rasterised([each], [placement], (height, width))[0]) for each in masks]
        if "keypoints" in output:
            points = _array(output["keypoints"])
            points[..., :2] = mapped(points[..., :2], matrix)
            columns["keypoints"] = [each.ravel().round(3).tolist() for each in points]
        results += [
            {"image_id": image_ids[slot], **dict(zip(columns, row, strict=True))}
            for row in zip(*columns.values(), strict=True)
        ]
    return results


def category_ids_of(table: Table) -> list[int]:
    """For each label: the source's own id, or else the class's place, counted from 1."""
    own = {name: id for leaf in table.leaves.values() if leaf.objects for name, id in leaf.objects.category_ids.items()}
    classes = list(table.classes or ())
    start = 0 if BACKGROUND in classes else 1
    return [own.get(name, int(name) if name.isdecimal() else place) for place, name in enumerate(classes, start)]


def are_detections(outputs: Any) -> bool:
    keys = {"boxes", "labels", "scores"}
    return isinstance(outputs, Sequence) and all(isinstance(each, Mapping) and keys <= each.keys() for each in outputs)


def _check_masks(masks: torch.Tensor, boxes: torch.Tensor) -> None:
    """Some heads give a small mask for each box, which has yet to be laid on the image."""
    if len(boxes) and (_array(boxes)[:, 2:].max(axis=0) > _MOST_OVERHANG * np.array(masks.shape[:-3:-1])).any():
        raise OptionError(
            f"predict_step returned masks of {tuple(masks.shape[-2:])}. Give them the batch's image size."
        )


def _array(tensor: torch.Tensor) -> np.ndarray[Any, np.dtype[np.float64]]:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()
