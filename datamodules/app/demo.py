"""A small image folder of shapes, drawn on first use."""

import colorsys
import math
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from datamodules.modules.image_folder import ImageFolderDataModule
from datamodules.sources import index_folder
from datamodules.system.files import PathLike, absolute, replacing
from datamodules.system.progress import track

_SIDE, _SMOOTHING = 64, 3
_COUNTS = {"train": 600, "val": 60, "test": 60}  # of each shape
# Each shape as the distances of its corners from its centre, evenly spaced in angle.
_SHAPES = {
    "circle": [0.85] * 40,
    "flower": [0.72 + 0.28 * math.cos(step * math.pi / 5) for step in range(80)],
    "square": [1.0] * 4,
    "star": [1.0, 0.42] * 5,
    "triangle": [1.0] * 3,
}


@dataclass(eq=False, repr=False)
class DemoDataModule(ImageFolderDataModule):
    """With no `root`, the images go in the user's cache folder."""

    root: PathLike = ""

    def __post_init__(self) -> None:
        self.root = self.root or index_folder.home() / "demo"
        super().__post_init__()

    def prepare_data(self) -> None:
        if self.is_set_up:
            return
        root = absolute(self.root)
        files = [
            (split, shape, number) for split, count in _COUNTS.items() for shape in _SHAPES for number in range(count)
        ]
        for split, shape, number in track(files, "Drawing the demo images"):
            if not (path := Path(root, split, shape, f"{number:04}.jpg")).exists():
                with replacing(path) as partial:
                    _draw(_SHAPES[shape], random.Random(f"{split} {shape} {number}")).save(partial, "JPEG", quality=90)


def _draw(radii: list[float], chance: random.Random) -> Image.Image:
    def colour(lightness: float) -> tuple[int, ...]:
        return tuple(round(255 * level) for level in colorsys.hls_to_rgb(chance.random(), lightness, 0.7))

    side = _SIDE * _SMOOTHING
    ground, ink = chance.sample([chance.uniform(0.15, 0.35), chance.uniform(0.65, 0.85)], 2)
    image = Image.new("RGB", (side, side), colour(ground))
    draw = ImageDraw.Draw(image)
    for _ in range(5):
        draw.line(
            [chance.uniform(0, side) for _ in range(4)], colour(ground + chance.uniform(-0.1, 0.1)), _SMOOTHING * 2
        )
    x, y, size = side * chance.uniform(0.42, 0.58), side * chance.uniform(0.42, 0.58), side * chance.uniform(0.24, 0.38)
    start = chance.uniform(0, math.tau)
    corners = [(radius * size, start + math.tau * at / len(radii)) for at, radius in enumerate(radii)]
    draw.polygon([(x + reach * math.cos(angle), y + reach * math.sin(angle)) for reach, angle in corners], colour(ink))
    return image.reduce(_SMOOTHING)
