"""Fields that follow an image outside the kernel, and the kernel's parameters as the motions that they go through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from datamodules.kernel.edits import ARGUMENTS, KERNEL, STEP, Kernel
from datamodules.kernel.geometry import ONE, ZOOMS, Padding
from datamodules.kernel.matrices import Warp, matrix
from datamodules.kernel.picture import Size
from datamodules.kernel.steps import Parameters, Step
from datamodules.kernel.warp import STYLE

Matrix = npt.NDArray[np.float64]  # 3×3, on x and y from the image's top left corner


class How(Enum):
    RESIZE = auto()
    WINDOW = auto()  # whole pixels, forwards or backwards
    WARP = auto()


class Motion(NamedTuple):
    """`matrix` takes a place before it to the place in its result, which has this `size`."""

    how: How
    matrix: Matrix
    size: Size
    padding: Padding = Padding.CONSTANT

    @classmethod
    def window(cls, top: int, left: int, size: Size) -> "Motion":
        return cls(How.WINDOW, _along_axes(1, -left, 1, -top), size)


class Follower(ABC):
    """One sample's value of a field that follows. It never changes: each method gives another."""

    size: Size  # of the image, as it is now
    grid = 1  # the image's crops must start and end at multiples of this

    @abstractmethod
    def moved(self, motion: Motion) -> Self: ...

    @abstractmethod
    def transformed(self, apply: Callable[[Any], Any]) -> Self:
        """Under a step that runs unchanged. `apply` does it to any of torchvision's types, and pads with zeros."""

    @abstractmethod
    def finished(self) -> Any:
        """What the user gets."""


def motions(steps: Sequence[Step], index: int, size: Size, parameters: Parameters) -> Iterator[Motion]:
    """What one of the steps does to an image that has come to this size."""
    height, width, resizes, _, top, left, down, across, padding = parameters.windows[0, index].tolist()
    if resizes == ZOOMS:
        yield Motion(How.WARP, _along_axes(ONE / down, -left / down, ONE / down, -top / down), size)
    elif resizes:
        yield Motion(How.RESIZE, _along_axes(width / size[1], 0, height / size[0], 0), (height, width))
    elif (height, width, top, left) != (*size, 0, 0):
        shifts = -left if across > 0 else left + 1, -top if down > 0 else top + 1
        yield Motion(How.WINDOW, _along_axes(across, shifts[0], down, shifts[1]), (height, width), Padding(padding))
    if Kernel.WARP in steps[index].kernels:
        for action in parameters.actions[0]:
            if action[KERNEL] == Kernel.WARP and action[STEP] == index:
                kind, arguments = int(action[ARGUMENTS + STYLE]), action[ARGUMENTS + STYLE + 1 :]
                forwards = np.linalg.inv(np.reshape([*matrix(kind, arguments, *size), 1], (3, 3)))
                yield Motion(How.WINDOW if kind == Warp.FLIP else How.WARP, forwards, size)


def _along_axes(across: float, right: float, down: float, lower: float) -> Matrix:
    return np.array([[across, 0, right], [0, down, lower], [0, 0, 1]], np.float64)


def mapped(points: npt.NDArray[Any], matrix: Matrix) -> npt.NDArray[np.float64]:
    """Places, with x and y on the last axis."""
    moved: npt.NDArray[np.float64] = points @ matrix[:, :2].T + matrix[:, 2]
    return moved[..., :2] / moved[..., 2:]


def pillow_coefficients(matrix: Matrix) -> list[float]:
    """For `Image.transform` with `PERSPECTIVE`, which goes from the result back."""
    backwards = np.linalg.inv(matrix)
    coefficients: list[float] = (backwards / backwards[2, 2]).ravel()[:8].tolist()
    return coefficients
