"""Batches with objects, in the forms that torchvision's detectors, DETR and YOLO take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.ops import box_convert

from datamodules.collate import Collate, Key, Pad
from datamodules.errors import OptionError
from datamodules.options import TargetFormat
from datamodules.table.fields import IMAGE
from datamodules.table.split import Role, Split

TARGETS = "targets"  # in a tuple: a dict for each image, with those of these fields that it has
PER_OBJECT = ("boxes", "labels", "masks", "keypoints", "iscrowd", "area")


def detection_tuple(target_format: TargetFormat, split: Split) -> tuple[str, ...] | None:
    return (IMAGE, TARGETS) if target_format == "torchvision" and split.role is not Role.PREDICT else None


def with_targets(fields: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Of a sample, or of a batch."""
    own = {name: fields[name] for name in PER_OBJECT if name in fields}
    if TARGETS in fields or "boxes" not in own:
        return fields
    is_batch = isinstance(own["boxes"], list)
    return {
        **fields,
        TARGETS: [dict(zip(own, each, strict=True)) for each in zip(*own.values(), strict=True)] if is_batch else own,
    }


def places_in(sample: Any) -> dict[str, Any]:
    """Of a sample with objects: copies of what shows whether the user's code has moved them."""
    if not isinstance(sample, Mapping) or not isinstance(sample.get("boxes"), tv_tensors.BoundingBoxes):
        return {}
    places = {name: sample[name].tolist() for name in ("boxes", "keypoints", "to_original") if name in sample}
    return {**places, "size": tuple(sample["boxes"].canvas_size)}


def after_moves(sample: Any, before: Mapping[str, Any], option: str) -> Any:
    """If a box is in a new place, its keypoints must be too, and the old way back to the file's pixels is gone."""
    now = places_in(sample)
    if not now or (now["size"] == before["size"] and all(box in before["boxes"] for box in now["boxes"])):
        return sample
    if now.get("keypoints") and now["keypoints"] == before.get("keypoints") and sample["keypoints"][..., 2].any():
        raise OptionError(f"{option} moved the boxes, but not their keypoints. Move both, or do so in train_transform.")
    is_outdated = now.get("to_original") == before.get("to_original")
    return {name: value for name, value in sample.items() if name != "to_original" or not is_outdated}


@dataclass
class Detections(Collate):
    """What belongs to the objects stays a list, even where the images happen to have equally many.

    If it is `bare`, a DETR batch has nothing but the model's own arguments.
    """

    target_format: TargetFormat = "torchvision"
    bare: bool = False

    def combined(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        objects = {name: list(fields[name]) for name in PER_OBJECT if name in fields}
        batch = super().combined({name: values for name, values in fields.items() if name not in (IMAGE, *objects)})
        images = fields[IMAGE]
        if self.target_format == "torchvision":
            return {IMAGE: list(images), **objects, **batch}
        if not isinstance(images[0], torch.Tensor):
            raise OptionError(f'target_format="{self.target_format}" needs a transform that ends in a tensor.')
        sizes = torch.tensor([each.shape[-2:] for each in images])
        if isinstance(images, torch.Tensor):
            padded, is_pixel = images, None
        else:
            padded, is_pixel = Pad().within(self.workspace).tensors(IMAGE, list(images)).values()
        if "masks" in objects:
            objects["masks"] = [_padded(each, padded.shape[-2:]) for each in objects["masks"]]
        if self.target_format == "yolo":
            return batch | _for_yolo(padded, objects)
        pixel_mask = (
            torch.ones(len(padded), *padded.shape[-2:], dtype=torch.int64) if is_pixel is None else is_pixel.long()
        )
        inputs = {"pixel_values": padded, "pixel_mask": pixel_mask, "labels": _for_detr(objects, sizes, batch)}
        return inputs if self.bare else batch | inputs


def _padded(masks: torch.Tensor, size: torch.Size) -> torch.Tensor:
    padding = 0, size[1] - masks.shape[2], 0, size[0] - masks.shape[1]
    return torch.nn.functional.pad(masks.as_subclass(torch.Tensor), padding)


def _as_fractions(boxes: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    fractions: torch.Tensor = box_convert(boxes.as_subclass(torch.Tensor), "xyxy", "cxcywh") / size.flip(0).repeat(2)
    return fractions


def _for_detr(objects: dict[Key, list[Any]], sizes: torch.Tensor, batch: Mapping[Key, Any]) -> list[dict[str, Any]]:
    """Boxes are fractions of their own image, not of the padded one, as the models of `transformers` have them."""
    labels = []
    for slot, size in enumerate(sizes):
        own = {name: values[slot] for name, values in objects.items()}
        own |= {"class_labels": own.pop("labels"), "boxes": _as_fractions(own["boxes"], size), "size": size}
        for ours, theirs in (("original_size", "orig_size"), ("image_id", "image_id")):
            if isinstance(batch.get(ours), torch.Tensor):
                own[theirs] = batch[ours][slot]
        labels.append(own)
    return labels


def _for_yolo(images: torch.Tensor, objects: dict[Key, list[Any]]) -> dict[str, Any]:
    """The objects of all the images, end to end."""
    size, counts = torch.tensor(images.shape[-2:]), torch.tensor([len(each) for each in objects["labels"]])
    joined = {name: torch.cat([each.as_subclass(torch.Tensor) for each in values]) for name, values in objects.items()}
    if "keypoints" in joined:
        joined["keypoints"][..., :2] /= size.flip(0)
    return {
        "img": images,
        "batch_idx": torch.arange(len(images)).repeat_interleave(counts),
        "cls": joined.pop("labels")[:, None],
        "bboxes": _as_fractions(joined.pop("boxes"), size),
        **joined,
    }
