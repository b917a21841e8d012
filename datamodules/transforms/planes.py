"""Pixels that follow an image outside the kernel: maps of floats, and partners at a scale of their own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image

from datamodules.errors import DataError, OptionError
from datamodules.kernel.geometry import Padding
from datamodules.kernel.picture import Size
from datamodules.transforms.motions import Follower, How, Motion, pillow_coefficients


@dataclass(frozen=True)
class Map(Follower):
    """H×W floats. Each pixel takes its nearest value, since a blend of two depths is the depth of nothing."""

    values: npt.NDArray[np.float32]

    @property
    def size(self) -> Size:  # type: ignore[override]
        return self.values.shape[0], self.values.shape[1]

    def moved(self, motion: Motion) -> Self:
        return replace(self, values=_moved(self.values, motion, Image.Resampling.NEAREST, np.nan))

    def transformed(self, apply: Callable[[Any], Any]) -> Self:
        return self.by_index(np.asarray(apply(Image.fromarray(self.indices))))

    @property
    def indices(self) -> npt.NDArray[np.int32]:
        """Each pixel's number, from 1, to move as a mask is moved."""
        return np.arange(1, self.values.size + 1, dtype=np.int32).reshape(self.values.shape)

    def by_index(self, indices: npt.NDArray[Any]) -> Self:
        return replace(self, values=np.append(np.float32(np.nan), self.values)[indices])

    def finished(self) -> torch.Tensor:
        return torch.from_numpy(np.array(self.values, order="C"))


@dataclass(frozen=True)
class Scaled(Follower):
    """H×W×3 bytes, `scale` times the size of the image."""

    pixels: npt.NDArray[np.uint8]
    scale: Fraction

    @classmethod
    def beside(cls, pixels: npt.NDArray[np.uint8], size: Size) -> "Scaled":
        scale = Fraction(pixels.shape[0], size[0])
        if scale != Fraction(pixels.shape[1], size[1]) or 1 not in scale.as_integer_ratio():
            raise DataError(
                f"it is {pixels.shape[1]}×{pixels.shape[0]}, and its image's {size[1]}×{size[0]} is no whole multiple "
                "or part of that"
            )
        return cls(pixels, scale)

    @property
    def size(self) -> Size:  # type: ignore[override]
        return int(self.pixels.shape[0] / self.scale), int(self.pixels.shape[1] / self.scale)

    @property
    def grid(self) -> int:  # type: ignore[override]
        return self.scale.denominator

    def moved(self, motion: Motion) -> Self:
        if motion.size[0] % self.grid or motion.size[1] % self.grid:
            raise OptionError(
                f"A step gives an image of {motion.size[1]}×{motion.size[0]}, and its partner is {self.grid} times "
                f"smaller. Use sizes that are multiples of {self.grid}."
            )
        zoom = np.diag([float(self.scale)] * 2 + [1.0])
        size = int(motion.size[0] * self.scale), int(motion.size[1] * self.scale)
        own = motion._replace(matrix=zoom @ motion.matrix @ np.linalg.inv(zoom), size=size)
        return replace(self, pixels=_moved(self.pixels, own, Image.Resampling.BILINEAR, 0))

    def transformed(self, apply: Callable[[Any], Any]) -> Self:
        raise OptionError('A "scaled" partner can only follow steps that are fused. See which those are in fused.md.')

    def finished(self) -> torch.Tensor:
        return torch.from_numpy(self.pixels.transpose(2, 0, 1).astype(np.float32, order="C") / 255)


def _moved(values: npt.NDArray[Any], motion: Motion, filter: Image.Resampling, fill: float) -> npt.NDArray[Any]:
    height, width = motion.size
    if motion.how is How.RESIZE:
        return np.asarray(Image.fromarray(values).resize((width, height), filter))
    if motion.how is How.WARP:
        coefficients = pillow_coefficients(motion.matrix)
        image = Image.fromarray(values).transform(
            (width, height), Image.Transform.PERSPECTIVE, coefficients, filter, fillcolor=fill
        )
        return np.asarray(image)
    for axis, length, (direction, shift) in ((0, height, motion.matrix[1, 1:]), (1, width, motion.matrix[0, ::2])):
        values = values if direction > 0 else np.flip(values, axis)
        start = round(-shift if direction > 0 else values.shape[axis] - shift)
        widths = [(0, 0)] * values.ndim
        widths[axis] = max(0, -start), max(0, start + length - values.shape[axis])
        if any(widths[axis]):
            how: Any = (
                {"constant_values": fill}
                if motion.padding is Padding.CONSTANT
                else {"mode": motion.padding.name.lower()}
            )
            values = np.pad(values, widths, **how)
        values = values.swapaxes(0, axis)[max(0, start) :][:length].swapaxes(0, axis)
    return values
