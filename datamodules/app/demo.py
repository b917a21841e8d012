"""A small image folder of shapes, drawn on first use."""

import random
from dataclasses import dataclass
from pathlib import Path

from datamodules.modules.image_folder import ImageFolderDataModule
from datamodules.sources import index_folder
from datamodules.system.files import PathLike, absolute, replacing
from datamodules.system.progress import track
from datamodules.tools.demo import SHAPES, draw_shape

_COUNTS = {"train": 600, "val": 60, "test": 60}  # of each shape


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
            (split, shape, number) for split, count in _COUNTS.items() for shape in SHAPES for number in range(count)
        ]
        for split, shape, number in track(files, "Drawing the demo images"):
            if not (path := Path(root, split, shape, f"{number:04}.jpg")).exists():
                with replacing(path) as partial:
                    draw_shape(shape, random.Random(f"{split} {shape} {number}"), False)[0].save(
                        partial, "JPEG", quality=90
                    )
