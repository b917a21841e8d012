"""The two published detection recipes, as we and their own loaders run them."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torchvision import datasets
from torchvision.transforms import InterpolationMode, v2

import datamodules as dms
from benchmarks.peers import CORES, stock

SIDE = 640


def rt_detr() -> Any:
    return v2.Compose(
        [
            v2.RandomPhotometricDistort(p=0.5),
            v2.RandomZoomOut(fill=0),
            v2.RandomApply([v2.RandomIoUCrop()], 0.8),
            v2.SanitizeBoundingBoxes(),
            v2.RandomHorizontalFlip(),
            v2.Resize((SIDE, SIDE)),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.SanitizeBoundingBoxes(),
        ]
    )


def mosaic() -> list[Any]:
    """With the amounts that Ultralytics has by default. Its shifts are shares of the output, not of the canvas."""
    return [
        dms.Mosaic(SIDE),
        v2.RandomAffine(0, (0.05, 0.05), (0.5, 1.5), interpolation=InterpolationMode.BILINEAR, fill=114),
        v2.CenterCrop(SIDE),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(brightness=0.4, saturation=0.7, hue=0.015),
        v2.SanitizeBoundingBoxes(2),
        v2.ToImage(),
    ]


def coco_detection(root: Path, batch_size: int, on_tensors: bool) -> Iterable[Any]:
    """As torchvision's tutorial has it. It advises tensors, and RT-DETR's own code uses PIL images."""
    transform = v2.Compose([v2.ToImage(), rt_detr()]) if on_tensors else rt_detr()
    plain = datasets.CocoDetection(root / "images", str(root / "objects.json"), transforms=transform)
    wrapped = datasets.wrap_dataset_for_transforms_v2(plain, ("boxes", "labels"))
    return stock(wrapped, batch_size, collate_fn=lambda samples: tuple(zip(*samples, strict=True)))


def ultralytics(root: Path, batch_size: int, cache: bool) -> Iterable[Any]:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", NO_ALBUMENTATIONS_UPDATE="1")
    os.environ["YOLO_CONFIG_DIR"] = str(root)
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset
    from ultralytics.data.augment import Albumentations

    data = {"names": dict(enumerate((root / "classes.txt").read_text().splitlines())), "channels": 3}
    config = get_cfg(overrides={"imgsz": SIDE, "cache": "ram" if cache else False})
    dataset = build_yolo_dataset(config, str(root / "images"), batch_size, data)
    # It adds blurs of its own wherever Albumentations happens to be installed.
    dataset.transforms.transforms[:] = [
        each for each in dataset.transforms.transforms if not isinstance(each, Albumentations)
    ]
    return build_dataloader(dataset, batch_size, CORES, pin_memory=False)


def write_coco_sized(path: Path, sample: Path, images: int = 118_287, objects: int = 860_001) -> None:
    """As many images and objects as train2017 has, by repeating those of a sample."""
    document = json.loads(sample.read_text())
    own, annotations = document["images"], document["annotations"]
    with path.open("w") as out:
        listed = [{**own[n % len(own)], "id": n} for n in range(images)]
        out.write(json.dumps({"categories": document["categories"], "images": listed})[:-1] + ', "annotations": [')
        for n in range(objects):
            out.write(
                "," * bool(n)
                + json.dumps(
                    {**annotations[n % len(annotations)], "id": n, "image_id": n * 7919 % images}, separators=",:"
                )
            )
        out.write("]}")
