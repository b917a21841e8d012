"""What one call of the kernel does: a `Pass` moves pixels, edits them, and makes an output of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from datamodules.kernel import copying, editing, resample, store, warp
from datamodules.kernel.bits import Bytes
from datamodules.kernel.edits import ARGUMENTS, Actions, Kernel
from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import HEIGHT, WIDTH, Indices, Move
from datamodules.kernel.picture import PLACE_VALUES, Box, Picture, Size, stacked_layouts
from datamodules.kernel.steps import Colour, Form, Output, Parameters, Step, cacheable_steps
from datamodules.kernel.store import Array, Floats

MOST_REDUCTION = 8

_MOST_PIXELS_BETWEEN = 1 << 18  # two passes, so that they stay in the CPU's cache
_FREE = (Move.FLIP_COLUMNS, Move.FLIP_ROWS, Move.STAY)
_LUMA = (0.299, 0.587, 0.114)
# A reduced-scale decode leaves the typical crop, and the smallest, this much larger than the output. With less than
# 3, detailed photographs come out more than half a grey level from a full decode, on average.
_HEADROOM, _LEAST_HEADROOM = 4.0, 1.75


def split_into_passes(steps: Sequence[Step], output: Output, first: int = 0) -> tuple["Pass", ...]:
    """As few passes as can hold the steps from `first` on, and at least one; the last makes `output`."""
    # Steps before a resize change how its weights round. So they go with the same resize, with a cache or without.
    cached = cacheable_steps(steps)
    cut_at = cached if any(step.resizes for step in steps[cached:]) else None
    passes = [Pass((), Output(), first)]
    for index, step in enumerate(steps[first:], first):
        so_far = passes[-1].steps
        if so_far and (index == cut_at or not _can_follow(so_far, step)):
            # Flips cost a resize nothing, and without them the pass before is a plain copy.
            kept = len(so_far)
            while (
                step.resizes
                and index != cut_at
                and passes[-1].only_copies
                and so_far[kept - 1].move in _FREE
                and kept > 1
            ):
                kept -= 1
            passes[-1] = replace(passes[-1], steps=so_far[:kept])
            passes.append(Pass((*so_far[kept:], step), Output(), index - len(so_far) + kept))
        else:
            passes[-1] = replace(passes[-1], steps=(*so_far, step))
    return *passes[:-1], replace(passes[-1], output=output)


def _can_follow(steps: Sequence[Step], step: Step) -> bool:
    edited = [each for each in steps if each.edits_bytes]
    if step.move is Move.STAY:
        return not (edited and step.edits_bytes and step.reads != replace(edited[0].reads, grey=False))
    fills = {each.fill for each in steps} - {None}
    # A random area stays with its resize, so that a pass's size never depends on the seed.
    if (step.resizes or step.move is Move.RANDOM_AREA) and (fills or any(each.resizes for each in steps)):
        return False
    return not edited and not (step.fill and fills - {step.fill})


@dataclass(frozen=True)
class Pass:
    """Moves with at most one resize, no padding before it, and one fill; then edits. Its steps start at `first`."""

    steps: tuple[Step, ...] = ()
    output: Output = field(default_factory=Output)
    first: int = 0

    def render(self, memory: Bytes, layouts: Indices, parameters: Parameters, slots: Indices, out: Array) -> None:
        """Render the pictures into their slots of `out`: N×C×H×W, contiguous or channels last."""
        interleaved = not out.flags.c_contiguous
        memory = memory.view()
        memory.flags.writeable = False  # else Numba compiles the kernel twice
        target = out.transpose(0, 2, 3, 1) if interleaved else out
        windows = np.ascontiguousarray(parameters.windows[:, self._span])
        if self._byte_kernels:
            edits = *self._reads, self._actions(parameters), editing.addresses(self._byte_kernels, False)
            editing.render_edited(
                windows, self._blends, *edits, self._colours, memory, layouts, slots, target, interleaved
            )
        else:
            resample.render(windows, self._blends, self._colours, memory, layouts, slots, target, interleaved)
        if self._float_kernels:
            kernels = editing.addresses(self._float_kernels, True)
            if editing.has_work(parameters.actions, kernels):
                editing.edit_floats(parameters.actions, kernels, slots, out)

    def render_one(self, picture: Picture, parameters: Parameters, out: Array, slot: int = 0) -> None:
        layouts = np.array([picture.layout()], np.int64)
        self.render(picture.pixels.reshape(-1), layouts, parameters, np.array([slot], np.int64), out)

    def __call__(self, picture: Picture, parameters: Parameters) -> Picture:
        """The result, for an output of uint8 pixels. It may be the picture's own memory."""
        is_idle = self._only_edits and not editing.has_work(
            parameters.actions, editing.addresses(self._byte_kernels, False)
        )
        if (self.only_copies or is_idle) and self.output == Output() and picture.is_whole:
            windows = parameters.windows[0, self._span]
            if (pixels := copying.copied(picture.pixels, windows, self._fill)) is not None:
                return Picture.of(pixels, picture.original)
        pixels = np.empty(
            (1, *self.size_after(picture.size, parameters), self.depth(picture.pixels.shape[2])), np.uint8
        )
        self.render_one(picture, parameters, pixels.transpose(0, 3, 1, 2))
        return Picture.of(pixels[0], picture.original)

    @cached_property
    def only_copies(self) -> bool:
        return not any(step.resizes or step.edit for step in self.steps)

    @cached_property
    def _only_edits(self) -> bool:
        """Then a sample that draws none of the edits stays as it is."""
        return bool(self._byte_kernels) and all(
            step.move is Move.STAY and step.reads == Output() for step in self.steps
        )

    def depth(self, channels: int) -> int:
        """The channels of the result, for a picture with so many."""
        return self.output.depth(self._reads[1] or channels)

    def size_after(self, size: Size, parameters: Parameters) -> Size:
        if not self.steps:
            return size
        last = parameters.windows[0, self._span.stop - 1]
        return int(last[HEIGHT]), int(last[WIDTH])

    def needed(self, size: Size, reduction: int, parameters: Parameters) -> Box:
        return resample.extent(parameters.windows[0, self._span], *size, reduction)

    def reduction(self, size: Size) -> int:
        """How much smaller an image may be decoded. The random crop has no say, so the cache can keep the result."""
        if not self._may_be_reduced or min(size) < 128:
            return 1
        room = self._shrinkage(size, 0.5) / _HEADROOM
        if room >= 2:
            room = min(room, self._shrinkage(size, 0.0) / _LEAST_HEADROOM)
        return MOST_REDUCTION if room >= MOST_REDUCTION else 4 if room >= 4 else 2 if room >= 2 else 1

    def warm_up(self) -> None:
        """Compile, or load from Numba's cache, all that `render` may call."""
        out = np.empty((0, 1, 1, 1), self.output.numpy_dtype)
        none, actions = np.empty(0, np.int64), np.zeros((0, 1, ARGUMENTS + warp.STYLE))
        self.render(np.empty(0, np.uint8), none.reshape(0, 1), Parameters(none.reshape(0, 1, 1), actions), none, out)
        if self._float_kernels:
            editing.edit_floats(actions, editing.addresses(self._float_kernels, True), none, out)

    def _shrinkage(self, size: Size, quantile: float) -> float:
        """By how much the resize shrinks a crop whose area lies `quantile` of the way from the least to the most."""
        height, width = float(size[0]), float(size[1])
        for step in self.steps:
            if step.move is Move.RANDOM_AREA:
                least, most, narrowest, widest = step.arguments
                area = height * width * (least + quantile * (most - least))
                height, width = min(height, math.sqrt(area / widest)), min(width, math.sqrt(area * narrowest))
            elif step.move is Move.RANDOM_CROP:
                height, width = step.arguments
            elif step.move is Move.CROP_BY_BOXES:
                height, width = height * step.arguments[0], width * step.arguments[0]
            elif step.resizes:
                return 1.0 if step.move is Move.ZOOM else _least_shrinkage(step, height, width)
        return 1.0

    def _actions(self, parameters: Parameters) -> Actions:
        if self._warp_style is None:
            return parameters.actions
        actions = parameters.actions.copy()  # of which only the warps will run
        actions[:, :, ARGUMENTS : ARGUMENTS + warp.STYLE] = self._warp_style
        return actions

    @cached_property
    def _span(self) -> slice:
        return slice(self.first, self.first + len(self.steps))

    @cached_property
    def _blends(self) -> bool:
        return any(filter is not Filter.NEAREST for step in self.steps for filter in step.filters)

    @cached_property
    def _may_be_reduced(self) -> bool:
        return any(Filter.NEAREST not in step.filters for step in self.steps)

    @cached_property
    def _warp_style(self) -> tuple[float, ...] | None:
        return next(((Filter.NEAREST, *step.fill) for step in self.steps if step.edit and step.fill), None)

    @cached_property
    def _byte_kernels(self) -> tuple[frozenset[Kernel], ...]:
        return self._by_step([step.kernels if step.edits_bytes else frozenset() for step in self.steps])

    @cached_property
    def _float_kernels(self) -> tuple[frozenset[Kernel], ...]:
        return self._by_step([step.kernels if step.edits_floats else frozenset() for step in self.steps])

    def _by_step(self, kernels: list[frozenset[Kernel]]) -> tuple[frozenset[Kernel], ...]:
        earlier: list[frozenset[Kernel]] = [frozenset()] * self.first
        return (*earlier, *kernels) if any(kernels) else ()

    @cached_property
    def _reads(self) -> tuple[Floats, int]:
        """The colours and channels in which the edits of bytes get a picture."""
        reads = next((step.reads for step in self.steps if step.edits_bytes), Output())
        return _colours(reads, self._fill), reads.channels or 0

    @cached_property
    def _colours(self) -> Floats:
        return _colours(self.output, self._fill)

    @property
    def _fill(self) -> Colour | None:
        return next((step.fill for step in self.steps if step.fill), None)


def render_all(
    passes: Sequence[Pass], memory: Bytes, layouts: Indices, parameters: Parameters, slots: Indices, out: Array
) -> None:
    """As `Pass.render`, for one pass after another. Small pictures that are alike go through each of them together."""
    first, *later = passes
    if not later:
        first.render(memory, layouts, parameters, slots, out)
        return
    sizes, channels = parameters.sizes_after(later[0].first - 1), layouts[:, resample.CHANNELS]
    count, height, width = len(layouts), int(sizes[0, 0]), int(sizes[0, 1])
    are_alike = (sizes == sizes[0]).all() and (channels == channels[0]).all()
    if count > 1 and not (are_alike and count * height * width <= _MOST_PIXELS_BETWEEN):
        step = max(1, _MOST_PIXELS_BETWEEN // (height * width)) if are_alike else 1
        for some in (slice(at, at + step) for at in range(0, count, step)):
            render_all(passes, memory, layouts[some], parameters.take(some), slots[some], out)
        return
    pixels = np.empty((count, height, width, first.depth(int(channels[0]))), np.uint8)
    first.render(memory, layouts, parameters, np.arange(count), pixels.transpose(0, 3, 1, 2))
    render_all(later, pixels.reshape(-1), stacked_layouts(pixels, np.arange(count)), parameters, slots, out)


def _colours(output: Output, fill: Colour | None) -> Floats:
    colours = np.zeros((4, 3), np.float32)
    colours[store.PAD_WITH] = fill or 0
    colours[store.MIX] = PLACE_VALUES if output.form is Form.IDS else _LUMA if output.grey else 0
    colours[store.SCALE], colours[store.SHIFT] = output.scale, output.shift
    return colours


def _least_shrinkage(resize: Step, height: float, width: float) -> float:
    first, second, *rest = resize.arguments
    if resize.move is Move.JITTER_SCALE:
        return max(height / first, width / second) / max(rest)
    if resize.move is Move.RESIZE_TO_FIT:
        return max(height / first, width / second)
    if resize.move in (Move.RESIZE, Move.RESIZE_TO_COVER):
        return min(height / first, width / second)
    shorter = {Move.RESIZE_SHORTER: first, Move.RANDOM_SHORTER: second}.get(resize.move) or max(rest)
    return min(height, width) / shorter
