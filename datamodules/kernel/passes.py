"""What one call of the kernel does: a `Pass` of geometry, and the `Output` that its pixels turn into."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from datamodules.kernel import resample
from datamodules.kernel.bits import Bytes
from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import HEIGHT, STEP_WIDTH, WIDTH, Indices, Move, StepTable, Windows, draw_one
from datamodules.kernel.picture import PLACE_VALUES, Box, Picture, Size

Colour = tuple[float, float, float]

_RESIZES = (Move.RESIZE, Move.RESIZE_SHORTER, Move.RESIZE_TO_COVER)
_FLIPS = (Move.FLIP_COLUMNS, Move.FLIP_ROWS)
_RANDOM = (Move.RANDOM_CROP, Move.RANDOM_AREA, *_FLIPS)
_LUMA = (0.299, 0.587, 0.114)
# A reduced-scale decode leaves the typical crop, and the smallest, this much larger than the output. With less than
# 3, detailed photographs come out more than half a grey level from a full decode, on average.
_HEADROOM, _LEAST_HEADROOM = 4.0, 1.75


class Form(Enum):
    PIL = "a PIL image"
    BYTES = "a uint8 tensor"
    FLOATS = "a float tensor"
    IDS = "an int64 mask"


@dataclass(frozen=True)
class Output:
    """The form of a result; grey levels are multiplied by `scale`, then moved by `shift`."""

    form: Form = Form.PIL
    grey: bool = False
    channels: int | None = None  # None keeps the picture's
    scale: tuple[float, ...] = (1.0,)
    shift: tuple[float, ...] = (0.0,)

    @property
    def dtype(self) -> torch.dtype:
        return {Form.FLOATS: torch.float32, Form.IDS: torch.int64}.get(self.form, torch.uint8)

    def depth(self, channels: int) -> int:
        depth = 1 if self.form is Form.IDS else self.channels or channels
        if len(self.scale) > depth:
            raise ValueError(f"Normalize has {len(self.scale)} means for an image with one channel")
        return depth

    def normalised(self, mean: Iterable[float], std: Iterable[float]) -> "Output":
        means, stds = np.array(list(mean), float), np.array(list(std), float)
        scale, shift = np.broadcast_arrays(self.scale / stds, (self.shift - means) / stds)
        return replace(self, scale=tuple(scale.tolist()), shift=tuple(shift.tolist()))


@dataclass(frozen=True)
class Step:
    move: Move
    arguments: tuple[float, ...]
    number: int = 0  # which transform it came from; with the seed, this decides its random draws
    filter: Filter = Filter.NEAREST
    fill: Colour | None = None  # set if the step may pad

    @property
    def resizes(self) -> bool:
        return self.move in _RESIZES

    @property
    def random(self) -> bool:
        return self.move in _RANDOM


def step_table(steps: Sequence[Step]) -> StepTable:
    rows = np.zeros((len(steps), STEP_WIDTH))
    for row, step in zip(rows, steps, strict=True):
        row[: 2 + len(step.arguments)] = step.move, step.number, *step.arguments
    return rows


def cacheable_steps(steps: Sequence[Step]) -> int:
    """How many steps at the start are the same in every epoch, if they resize; the cache keeps their result."""
    fixed = list(takewhile(lambda step: not step.random, steps))
    return len(fixed) if any(step.resizes for step in fixed) else 0


def split_into_passes(steps: Sequence[Step], output: Output, first: int = 0) -> tuple["Pass", ...]:
    """As few passes as can hold the steps from `first` on, and at least one; the last makes `output`."""
    # Steps before a resize change how its weights round. So they go with the same resize, with a cache or without.
    cached = cacheable_steps(steps)
    cut_at = cached if any(step.resizes for step in steps[cached:]) else None
    passes = [Pass((), Output(), first)]
    for index, step in enumerate(steps[first:], first):
        so_far = passes[-1].steps
        fills = {each.fill for each in so_far} - {None}
        resized = any(each.resizes for each in so_far)
        # A random area stays with its resize, so that a pass's size never depends on the seed.
        resizes = step.resizes or step.move is Move.RANDOM_AREA
        if (resizes and (resized or fills)) or (step.fill and fills - {step.fill}) or (so_far and index == cut_at):
            passes.append(Pass((step,), Output(), index))
        else:
            passes[-1] = replace(passes[-1], steps=(*so_far, step))
    return *passes[:-1], replace(passes[-1], output=output)


@dataclass(frozen=True)
class Pass:
    """Steps with at most one resize, no padding before it, and one fill. Theirs are the windows from `first` on."""

    steps: tuple[Step, ...] = ()
    output: Output = Output()
    first: int = 0

    def render(self, memory: Bytes, layouts: Indices, windows: Windows, slots: Indices, out: npt.NDArray[Any]) -> None:
        """Render the pictures into their slots of `out`: N×C×H×W, contiguous or channels last."""
        interleaved = not out.flags.c_contiguous
        memory = memory.view()
        memory.flags.writeable = False  # else Numba compiles the kernel twice
        target = out.transpose(0, 2, 3, 1) if interleaved else out
        own = np.ascontiguousarray(windows[:, self._span])
        resample.render(own, self._radius, self._colours, memory, layouts, slots, target, interleaved)

    def render_one(self, picture: Picture, windows: Windows, out: npt.NDArray[Any], slot: int = 0) -> None:
        layouts = np.array([picture.layout()], np.int64)
        self.render(picture.pixels.reshape(-1), layouts, windows, np.array([slot], np.int64), out)

    def __call__(self, picture: Picture, windows: Windows) -> Picture:
        """The result, for an output of uint8 pixels."""
        depth = self.output.depth(picture.pixels.shape[2])
        pixels = np.empty((1, *self.size_after(picture.size, windows), depth), np.uint8)
        self.render_one(picture, windows, pixels.transpose(0, 3, 1, 2))
        return Picture.of(pixels[0], picture.original)

    def size_after(self, size: Size, windows: Windows) -> Size:
        if not self.steps:
            return size
        last = windows[0, self._span.stop - 1]
        return int(last[HEIGHT]), int(last[WIDTH])

    def needed(self, size: Size, reduction: int, windows: Windows) -> Box:
        return resample.extent(windows[0, self._span], self._radius, *size, reduction)

    def reduction(self, size: Size) -> int:
        """How much smaller an image may be decoded. The random crop has no say, so the cache can keep the result."""
        if self._radius == Filter.NEAREST or min(size) < 128:
            return 1
        room = min(self._shrinkage(size, 0.5) / _HEADROOM, self._shrinkage(size, 0.0) / _LEAST_HEADROOM)
        return 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1

    def _shrinkage(self, size: Size, quantile: float) -> float:
        """By how much the resize shrinks a crop whose area lies `quantile` of the way from the least to the most."""
        height, width = float(size[0]), float(size[1])
        for step in self.steps:
            a, b, *ratios = (*step.arguments, 0.0)
            if step.move is Move.RANDOM_AREA:
                area = height * width * (a + quantile * (b - a))
                height, width = min(height, math.sqrt(area / ratios[1])), min(width, math.sqrt(area * ratios[0]))
            elif step.move is Move.RANDOM_CROP:
                height, width = a, b
            elif step.resizes:
                return min(height / a, width / (a if step.move is Move.RESIZE_SHORTER else b))
        return 1.0

    @cached_property
    def _span(self) -> slice:
        return slice(self.first, self.first + len(self.steps))

    @cached_property
    def _radius(self) -> int:
        return int(next((step.filter for step in self.steps if step.resizes), Filter.NEAREST))

    @cached_property
    def _colours(self) -> resample.Floats:
        colours = np.zeros((4, 3), np.float32)
        colours[resample.PAD_WITH] = next((step.fill for step in self.steps if step.fill), 0)
        colours[resample.MIX] = PLACE_VALUES if self.output.form is Form.IDS else _LUMA if self.output.grey else 0
        colours[resample.SCALE], colours[resample.SHIFT] = self.output.scale, self.output.shift
        return colours


def fixed_size(steps: Sequence[Step]) -> Size | None:
    """The size of every result, if it is the same for all images."""
    for index, step in reversed(list(enumerate(steps))):
        if step.move in (Move.RESIZE, Move.CENTER_CROP, Move.RANDOM_CROP):
            size = int(step.arguments[0]), int(step.arguments[1])
            if all(later.move in _FLIPS for later in steps[index + 1 :]):
                return size
            last = draw_one(step_table(steps[index + 1 :]), *size, np.uint64(0))[0, -1]
            return int(last[HEIGHT]), int(last[WIDTH])
    return None
