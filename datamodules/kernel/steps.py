"""What transforms are lowered to: `Step`s, the `Output` that their pixels turn into, and the `Parameters` they draw."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch

from datamodules.kernel import edits, geometry
from datamodules.kernel.edits import Actions, EditTable, Kernel, Tree, kernels_in
from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import (
    FIRST_ARGUMENT,
    HEIGHT,
    LAST_RESIZE,
    LEAST_ARGUMENTS,
    WIDTH,
    Indices,
    Move,
    Windows,
)
from datamodules.kernel.picture import Size
from datamodules.system.hashing import Hashes

Colour = tuple[float, float, float]

_SIZE_KEPT = (Move.FLIP_COLUMNS, Move.FLIP_ROWS, Move.ZOOM, Move.STAY)
_SIZE_GIVEN = (Move.RESIZE, Move.CENTER_CROP, Move.RANDOM_CROP)
_SIZE_DRAWN = (
    Move.RANDOM_SHORTER,
    Move.SHORTER_OF_SEVERAL,
    Move.JITTER_SCALE,
    Move.RANDOM_AREA,
    Move.ZOOM_OUT,
    Move.CROP_BY_BOXES,
)
_RANDOM = (*_SIZE_DRAWN, Move.ZOOM, Move.RANDOM_CROP, Move.FLIP_COLUMNS, Move.FLIP_ROWS)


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

    @property
    def numpy_dtype(self) -> str:
        return str(self.dtype).removeprefix("torch.")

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
    """A move, or else an `edit`, which stays in place."""

    move: Move = Move.STAY
    arguments: tuple[float, ...] = ()
    number: int = 0  # which transform it came from; with the seed, this decides its random draws
    filters: tuple[Filter, ...] = (Filter.NEAREST,)  # one, or two to choose from
    fill: Colour | None = None  # set if the step may pad. With an edit, its warps take this and the nearest pixel
    edit: Tree | None = None
    reads: Output = Output()  # what the edit gets: floats, or else bytes, which may be made grey or RGB first
    least_box: tuple[float, float] | None = None  # a side and an area, below which objects are dropped

    @property
    def resizes(self) -> bool:
        return self.move <= LAST_RESIZE

    @property
    def is_fixed(self) -> bool:
        """Whether it is geometry that draws nothing."""
        return self.move not in _RANDOM and len(self.filters) == 1 and self.edit is None

    @property
    def draws_size(self) -> bool:
        return self.move in _SIZE_DRAWN

    @property
    def moves(self) -> bool:
        return self.move is not Move.STAY or Kernel.WARP in self.kernels or self.least_box is not None

    @property
    def edits_bytes(self) -> bool:
        return self.edit is not None and not self.edits_floats

    @property
    def edits_floats(self) -> bool:
        return self.reads.form is Form.FLOATS

    @cached_property
    def kernels(self) -> frozenset[Kernel]:
        return frozenset(kernels_in(self.edit) if self.edit else ())


class Parameters(NamedTuple):
    """All that is random about some samples, as numbers."""

    windows: Windows
    actions: Actions

    def sizes_after(self, step: int) -> Indices:
        """Each sample's height and width."""
        return self.windows[:, step, [HEIGHT, WIDTH]]

    def take(self, samples: slice) -> "Parameters":
        return Parameters(self.windows[samples], self.actions[samples])


NO_PARAMETERS = Parameters(np.zeros((1, 0, geometry.WINDOW_WIDTH), np.int64), np.zeros((1, 0, edits.ARGUMENTS)))


class Drawer:
    """Draws the parameters of some steps, in compiled calls for all the samples, or small images would be slow."""

    def __init__(self, steps: Sequence[Step]) -> None:
        arguments = max(LEAST_ARGUMENTS, *(len(step.arguments) for step in steps), 0)
        self._moves = np.zeros((len(steps), FIRST_ARGUMENT + arguments))
        for row, step in zip(self._moves, steps, strict=True):
            values = step.move, step.number, step.filters[0], step.filters[-1], *step.arguments
            row[: len(values)] = values
        trees = {(index, step.number): step.edit for index, step in enumerate(steps) if step.edit}
        self._edits = EditTable.of(list(trees.values()), list(trees)) if trees else None

    def __call__(self, sizes: Indices, seeds: Hashes) -> Parameters:
        actions = edits.draw(seeds, *self._edits) if self._edits else NO_PARAMETERS.actions
        return Parameters(geometry.draw(self._moves, sizes, seeds), actions)

    def one(self, size: Size, seed: int, given: Mapping[int, Sequence[int]] | None = None) -> Parameters:
        """Steps may be `given` their window, by their index: its top, left, height, width and padding."""
        moves = self._moves.copy() if given else self._moves
        if given:
            for index, window in given.items():
                moves[index, 0], moves[index, FIRST_ARGUMENT : FIRST_ARGUMENT + LEAST_ARGUMENTS] = Move.WINDOW, window
        actions = edits.draw(np.array([seed], np.uint64), *self._edits) if self._edits else NO_PARAMETERS.actions
        return Parameters(geometry.draw_one(moves, *size, np.uint64(seed)), actions)


def cacheable_steps(steps: Sequence[Step]) -> int:
    """How many steps at the start are the same in every epoch, if they resize; the cache keeps their result."""
    fixed = list(takewhile(lambda step: step.is_fixed, steps))
    return len(fixed) if any(step.resizes for step in fixed) else 0


def fixed_size(steps: Sequence[Step]) -> Size | None:
    """The size of every result, if it is the same for all images."""
    later: list[Step] = []
    for step in reversed(steps):
        if step.draws_size:
            return None
        if step.move in _SIZE_GIVEN:
            size = int(step.arguments[0]), int(step.arguments[1])
            if not later:
                return size
            last = Drawer(later).one(size, 0).windows[0, -1]
            return int(last[HEIGHT]), int(last[WIDTH])
        if step.move not in _SIZE_KEPT:
            later.insert(0, step)
    return None


def without_needless_fills(steps: Sequence[Step]) -> tuple[Step, ...]:
    """A centre crop that is sure to fit never pads, so it may share a pass with any other fill."""

    def fits(index: int, step: Step) -> bool:
        size = fixed_size(steps[:index]) if step.move is Move.CENTER_CROP else None
        return size is not None and size[0] >= step.arguments[0] and size[1] >= step.arguments[1]

    return tuple(replace(step, fill=None) if fits(index, step) else step for index, step in enumerate(steps))
