"""Fitting a whole image into a frame, alone or with three others."""

from collections.abc import Sequence
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from datamodules.errors import OptionError
from datamodules.kernel.picture import Size
from datamodules.options import height_and_width


def _size(size: int | Sequence[int]) -> Size:
    if (sides := height_and_width(size)) is None:
        raise OptionError("Give a size: a side, or a height and a width.")
    return sides


class Letterbox(v2.Transform):
    """A transform that resizes an image to fit `size` with its aspect ratio kept, and pads it evenly to that.

    Args:
        size: A side, or a height and a width.
        fill: The grey level or colour of the padding, from 0 to 255. None does not pad.

    Examples:
        >>> Letterbox(640)(Image.new("RGB", (500, 375))).size
        (640, 640)
    """

    def __init__(self, size: int | Sequence[int], fill: int | Sequence[int] | None = 114) -> None:
        super().__init__()
        self.size, self.fill = _size(size), fill
        self.interpolation, self.antialias = InterpolationMode.BILINEAR, True

    def make_params(self, inputs: list[Any]) -> dict[str, Any]:
        own = v2.query_size(inputs)
        scale = min(wanted / side for wanted, side in zip(self.size, own, strict=True))
        return {"size": [max(1, int(side * scale + 0.5)) for side in own]}

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        resized = v2.functional.resize(value, params["size"], self.interpolation)
        if self.fill is None:
            return resized
        rows, columns = (wanted - side for wanted, side in zip(self.size, params["size"], strict=True))
        fill: Any = [self.fill] if isinstance(self.fill, int) else list(self.fill)
        if isinstance(value, tv_tensors.Mask):
            fill = 0
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            fill = [level / 255 for level in fill]
        return v2.functional.pad(resized, [columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2], fill)


class Mosaic:
    """A first step that lays four samples round a random centre, on a canvas of twice `size`.

    Each is resized to fit `size`. The other three are drawn from the training set by the sample's seed, so a resumed
    run gets the same. Derived evaluation has a `Letterbox` in its place.

    Args:
        size: A side, or a height and a width.
        p: The probability of a mosaic. Otherwise the sample lies alone, in the middle of the canvas.
        until_epoch: From this epoch on, counted from 0, every sample lies alone.
        fill: The grey level or colour of the canvas.

    Examples:
        >>> steps = [Mosaic(640, until_epoch=90), v2.RandomAffine(0, (0.05, 0.05), (0.5, 1.5)), v2.CenterCrop(640)]
    """

    def __init__(
        self, size: int | Sequence[int], p: float = 1.0, until_epoch: int | None = None, fill: int | Sequence[int] = 114
    ) -> None:
        if not 0 <= p <= 1:
            raise OptionError(f"Mosaic needs a p from 0 to 1, not {p!r}.")
        self.size, self.p, self.until_epoch, self.fill = _size(size), p, until_epoch, fill

    def __call__(self, *inputs: Any) -> Any:
        raise OptionError("Mosaic needs the other samples, so it must be the first step of a module's train_transform.")

    def __repr__(self) -> str:
        return f"Mosaic({self.size}, p={self.p}, until_epoch={self.until_epoch})"
