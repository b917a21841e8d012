"""Small drawn data sets, one in each common layout, to try the package on."""

import colorsys
import io
import json
import math
import random
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from datamodules.errors import OptionError
from datamodules.system.files import PathLike, absolute, write_csv

Corners = list[tuple[float, float]]

# Each shape as the distances of its corners from its centre, evenly spaced in angle.
SHAPES = {
    "circle": [0.85] * 40,
    "flower": [0.72 + 0.28 * math.cos(step * math.pi / 5) for step in range(80)],
    "square": [1.0] * 4,
    "star": [1.0, 0.42] * 5,
    "triangle": [1.0] * 3,
}
_CLASSES = ("circle", "star", "triangle")
_SIDE, _SMOOTHING = 64, 3
_MARK = ".drawn"


def draw_demo(folder: PathLike = "demo") -> Path:
    """Draw the data that the manual's examples use, unless it is there. It takes a few seconds and 5 MB.

    Args:
        folder: A new or empty one.

    Examples:
        >>> data = ImageFolderDataModule(draw_demo() / "shapes")
    """
    root = absolute(folder)
    if (root / _MARK).exists():
        return root
    if root.exists() and any(root.iterdir()):
        raise OptionError(f"{root} has other files. Name a new folder for the demo data.")
    _classes(root)
    _pairs(root)
    _scenes(root)
    (root / _MARK).touch()
    return root


def draw_shape(name: str, chance: random.Random, light_on_dark: bool = True) -> tuple[Image.Image, Corners]:
    """A picture of one shape, and its corners. A small set is learnt only if all are `light_on_dark`."""

    def colour(lightness: float) -> tuple[int, ...]:
        return tuple(round(255 * level) for level in colorsys.hls_to_rgb(chance.random(), lightness, 0.7))

    side, radii = _SIDE * _SMOOTHING, SHAPES[name]
    ground, ink = chance.sample([chance.uniform(0.15, 0.35), chance.uniform(0.65, 0.85)], 2)
    ground, ink = sorted((ground, ink)) if light_on_dark else (ground, ink)
    image = Image.new("RGB", (side, side), colour(ground))
    draw = ImageDraw.Draw(image)
    for _ in range(5):
        draw.line(
            [chance.uniform(0, side) for _ in range(4)], colour(ground + chance.uniform(-0.1, 0.1)), _SMOOTHING * 2
        )
    x, y, size = side * chance.uniform(0.42, 0.58), side * chance.uniform(0.42, 0.58), side * chance.uniform(0.24, 0.38)
    start = chance.uniform(0, math.tau)
    polar = [(radius * size, start + math.tau * at / len(radii)) for at, radius in enumerate(radii)]
    corners = [(x + reach * math.cos(angle), y + reach * math.sin(angle)) for reach, angle in polar]
    draw.polygon(corners, colour(ink))
    return image.reduce(_SMOOTHING), [(x / _SMOOTHING, y / _SMOOTHING) for x, y in corners]


def _classes(root: Path) -> None:
    """The same images as class folders, a manifest, conversations and shards."""
    chance, rows = random.Random(0), []
    for number in range(600):
        name = _CLASSES[number % len(_CLASSES)]
        draw_shape(name, chance)[0].save(_made(root / f"shapes/{name}/{number:03}.jpg"), quality=90)
        rows.append((f"shapes/{name}/{number:03}.jpg", name, f"site {number // 30}"))
    write_csv(root / "labels.csv", ("image", "shape", "site"), rows)
    talks = [
        {"image": path, "conversations": [_turn("human", "<image>\nWhat is this?"), _turn("gpt", f"It is a {name}.")]}
        for path, name, _ in rows[:60]
    ]
    (root / "conversations.json").write_text(json.dumps(talks, indent=1))
    for shard, members in {"train-000": rows[:240], "train-001": rows[240:480], "val-000": rows[480:]}.items():
        with tarfile.open(_made(root / f"shards/{shard}.tar"), "w") as archive:
            for path, name, _ in members:
                for suffix, data in ((".jpg", (root / path).read_bytes()), (".cls", b"%d" % _CLASSES.index(name))):
                    info = tarfile.TarInfo(Path(path).stem + suffix)
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))


def _pairs(root: Path) -> None:
    chance = random.Random(1)
    for number in range(120):
        name = _CLASSES[number % len(_CLASSES)]
        (image, corners), outline, mask = draw_shape(name, chance), *(Image.new("L", (_SIDE, _SIDE)) for _ in range(2))
        ImageDraw.Draw(outline).polygon(corners, outline=255)
        ImageDraw.Draw(mask).polygon(corners, 1 + _CLASSES.index(name))
        files = {"outlines/images": image, "outlines/conditioning_images": outline}
        for folder, picture in (files | {"segments/images": image, "segments/masks": mask}).items():
            picture.save(_made(root / folder / f"{number:03}.png"))
        _made(root / f"outlines/prompts/{number:03}.txt").write_text(f"a {name}, flat colours, thin lines")
        np.save(_made(root / f"outlines/depths/{number:03}.npy"), np.where(np.asarray(mask), 1, 5).astype(np.float16))


def _scenes(root: Path) -> None:
    """Four shapes to an image, with COCO's annotations."""
    chance, images = random.Random(2), []
    objects: list[dict[str, Any]] = []
    for number in range(80):
        scene = Image.new("RGB", (2 * _SIDE, 2 * _SIDE))
        for corner in ((0, 0), (_SIDE, 0), (0, _SIDE), (_SIDE, _SIDE)):
            tile, corners = draw_shape(name := chance.choice(_CLASSES), chance)
            scene.paste(tile, corner)
            points = np.add(corners, corner).round(1)
            box = [*points.min(axis=0), *np.ptp(points, axis=0).round(1)]
            known = {"id": len(objects) + 1, "image_id": number, "category_id": 1 + _CLASSES.index(name), "iscrowd": 0}
            objects.append(known | {"bbox": box, "area": box[2] * box[3], "segmentation": [points.ravel().tolist()]})
        scene.save(_made(root / f"scenes/images/{number:03}.jpg"), quality=90)
        images.append({"id": number, "file_name": f"{number:03}.jpg", "width": scene.width, "height": scene.height})
    categories = [{"id": number, "name": name} for number, name in enumerate(_CLASSES, start=1)]
    document = {"images": images, "annotations": objects, "categories": categories}
    (root / "scenes/instances.json").write_text(json.dumps(document))


def _turn(role: str, text: str) -> dict[str, str]:
    return {"from": role, "value": text}


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
