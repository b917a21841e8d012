"""Painted scenes, written in each format of objects. An object is a triangle in its class's colour, on black."""

import json
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw

from datamodules import DetectionDataModule
from tests.data import encode, write

CLASSES = {"red": 3, "green": 7, "blue": 90}  # with sparse ids; each has a channel of its own
KEYPOINTS = ["top", "left_foot", "right_foot"]
COUNT = 12


@cache
def scene(number):
    """The image, and for each object its class, XYXY box and corners. Every fourth scene is empty."""
    random = np.random.default_rng(number)
    width, height = 96 + 8 * (number % 3), 64 + 16 * (number % 2)
    layers, objects = [Image.new("L", (width, height)) for _ in CLASSES], []
    for at in random.permutation(3)[: 0 if number % 4 == 3 else random.integers(1, 4)].tolist():
        x, y, across, down = random.integers((2, 2, 20, 20), (width - 42, height - 42, 40, 40)).tolist()
        corners = [(x + across // 2, y), (x, y + down), (x + across, y + down)]
        ImageDraw.Draw(layers[at]).polygon([(a - 0.5, b - 0.5) for a, b in corners], 255)
        objects.append((list(CLASSES)[at], [x, y, x + across, y + down], corners))
    return Image.merge("RGB", layers), objects


def coco_document(numbers):
    annotations = [
        {
            "image_id": 100 + number,
            "category_id": CLASSES[name],
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            "area": (x1 - x0) * (y1 - y0) / 2,
            "iscrowd": 0,
            "segmentation": [np.ravel(corners).tolist()],
            "keypoints": [value for corner in corners for value in (*corner, 2)],
            "num_keypoints": 3,
        }
        for number in numbers
        for name, (x0, y0, x1, y1), corners in scene(number)[1]
    ]
    return {
        "images": [
            {"id": 100 + n, "file_name": f"{n}.png", "width": scene(n)[0].width, "height": scene(n)[0].height}
            for n in numbers
        ],
        "annotations": [{"id": id, **each} for id, each in enumerate(annotations[::-1], 1)][::-1],
        "categories": [{"id": id, "name": name, "keypoints": KEYPOINTS} for name, id in CLASSES.items()],
    }


def pictures(folder, numbers=range(COUNT)):
    return {f"{folder}/{number}.png": encode(scene(number)[0]) for number in numbers}


def coco(root, document=None, count=COUNT):
    document = document or coco_document(range(count))
    write(root, pictures("images", range(count)) | {"annotations/instances_default.json": json.dumps(document)})
    return root / "annotations/instances_default.json"


def yolo_lines(number, form="box"):
    image, objects = scene(number)
    lines = []
    for name, box, corners in objects:
        (x0, y0), (x1, y1) = np.reshape(box, (2, 2)) / image.size
        centred, points = (
            [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0],
            (np.array(corners) / image.size).ravel().tolist(),
        )
        numbers = {"box": centred, "polygon": points, "pose": centred + points}[form]
        lines.append(" ".join([str(list(CLASSES).index(name)), *(f"{each:.7f}" for each in numbers)]) + "\n")
    return "".join(lines)


def voc_xml(number, more=""):
    image, objects = scene(number)
    sides = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}.0</xmax><ymax>{}</ymax></bndbox>"
    part = f"<part><name>hand</name>{sides.format(1, 1, 2, 2)}</part>"
    listed = "".join(
        f"<object>{part}<name>{name}</name>{more}{sides.format(*box)}</object>" for name, box, _ in objects
    )
    size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
    return f"<annotation><filename>other.jpg</filename>{size}{listed}</annotation>"


def module(*places, **options):
    plain = {"as_tuple": None, "val_split": 0, "shuffle": False, "num_workers": 0, "batch_size": 5}
    return DetectionDataModule(*places, **{**plain, **options})


def number_of(id):
    return int(id.rpartition("/")[2].partition(".")[0])


def samples(data, split="train", augment=False):
    batches = data.dataloader(split, augment)
    return [{key: values[at] for key, values in batch.items()} for batch in batches for at in range(len(batch["id"]))]


def assert_scenes(data, numbers, split="train", number_of=number_of):
    """The split has just these scenes, each with its own objects."""
    seen = {number_of(each["id"]): each for each in samples(data, split)}
    assert sorted(seen) == list(numbers)
    for number, sample in seen.items():
        objects = scene(number)[1]
        assert [data.classes[label] for label in sample["labels"]] == [name for name, _, _ in objects]
        expected = torch.tensor([box for _, box, _ in objects], dtype=torch.float32).reshape(-1, 4)
        assert torch.allclose(sample["boxes"], expected, atol=1e-3)
