"""How a known transform becomes moves of the kernel, or a change to the kernel's output.

Each function takes the transform and the state of the image that it gets. It raises NotFusableError for a setting that
the kernel lacks, and the transform then runs unchanged.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import Move, Padding
from datamodules.kernel.steps import Colour, Form, Output, Step

_PILLOW_FILTERS = {0: Filter.NEAREST, 1: Filter.LANCZOS, 2: Filter.BILINEAR, 3: Filter.BICUBIC}


class NotFusableError(Exception):
    """The kernel cannot do this transform to an image in this state."""


class State(NamedTuple):
    """A `marked` image is a tv_tensors.Image by now, which later steps may look for.

    The floats of a `stored` one are in the batch already, so that only edits of floats can follow.
    """

    output: Output
    marked: bool = False
    stored: bool = False

    @property
    def type(self) -> Any:
        """As version 2 of torchvision would see it."""
        return Image.Image if self.output.form is Form.PIL else tv_tensors.Image if self.marked else torch.Tensor


class Lowered(NamedTuple):
    steps: list[Step]
    output: Output


def not_fusable(transform: Any, state: State) -> NoReturn:
    raise NotFusableError


def identity(transform: Any, state: State) -> Lowered:
    return Lowered([], state.output)


def flip_columns(transform: Any, state: State) -> Lowered:
    return Lowered([Step(Move.FLIP_COLUMNS, (transform.p,))], state.output)


def flip_rows(transform: Any, state: State) -> Lowered:
    return Lowered([Step(Move.FLIP_ROWS, (transform.p,))], state.output)


def center_crop(transform: Any, state: State) -> Lowered:
    return Lowered([Step(Move.CENTER_CROP, _pair(transform.size), fill=_padding(0, state))], state.output)


def floor_center_crop(transform: Any, state: State) -> Lowered:
    (step,) = center_crop(transform, state).steps
    return Lowered([replace(step, arguments=(*step.arguments, True))], state.output)


def pad(transform: Any, state: State) -> Lowered:
    return Lowered([_pad(transform.padding, transform, state)], state.output)


def random_crop(transform: Any, state: State) -> Lowered:
    steps = []
    if padding := crop_padding(transform):
        steps.append(_pad(padding, transform, state))
    if transform.pad_if_needed:
        if transform.padding_mode != "constant":
            raise NotFusableError
        steps.append(Step(Move.PAD_TO_FIT, _pair(transform.size), fill=_padding(transform.fill, state)))
    return Lowered([*steps, Step(Move.RANDOM_CROP, _pair(transform.size))], state.output)


def crop_padding(transform: Any) -> Any:
    """A RandomCrop's padding, as Pad takes it. Version 2 keeps the sides as left, right, top, bottom."""
    sides = transform.padding
    return [sides[0], sides[2], sides[1], sides[3]] if sides and isinstance(transform, v2.Transform) else sides


def resize(transform: Any, state: State) -> Lowered:
    size = [transform.size] if isinstance(transform.size, int) else transform.size
    if size is None:
        return _resized(Move.RESIZE_TO_FIT, (transform.max_size, transform.max_size, 0), transform, state)
    if len(size) == 2:
        return _resized(Move.RESIZE, _pair(size), transform, state)
    return _resized(Move.RESIZE_SHORTER, (size[0], transform.max_size or 0), transform, state)


def random_resized_crop(transform: Any, state: State) -> Lowered:
    area = Step(Move.RANDOM_AREA, (*transform.scale, *transform.ratio))
    return Lowered(
        [area, Step(Move.RESIZE, _pair(transform.size), filters=_resize_filters(transform, state.output))], state.output
    )


def random_resize(transform: Any, state: State) -> Lowered:
    return _resized(Move.RANDOM_SHORTER, (transform.min_size, transform.max_size), transform, state)


def random_shortest_size(transform: Any, state: State) -> Lowered:
    arguments = transform.max_size or 0, len(transform.min_size), *transform.min_size
    return _resized(Move.SHORTER_OF_SEVERAL, arguments, transform, state)


def scale_jitter(transform: Any, state: State) -> Lowered:
    width, height = transform.target_size  # in this order, unlike every other size of torchvision's
    return _resized(Move.JITTER_SCALE, (height, width, *transform.scale_range), transform, state)


def _resized(move: Move, arguments: tuple[float, ...], transform: Any, state: State) -> Lowered:
    return Lowered([Step(move, arguments, filters=_resize_filters(transform, state.output))], state.output)


def zoom_out(transform: Any, state: State) -> Lowered:
    fill = _padding(transform.fill, state)
    return Lowered([Step(Move.ZOOM_OUT, (*transform.side_range, transform.p), fill=fill)], state.output)


def cover(transform: Any, state: State) -> Lowered:
    resized = Step(Move.RESIZE_TO_COVER, transform.size, filters=_resize_filters(transform, state.output))
    return Lowered([resized, Step(Move.CENTER_CROP, transform.size)], state.output)


def zoom(transform: Any, state: State) -> Lowered:
    """An affine warp that neither turns nor shears works on rows and columns apart, several times as fast."""
    is_upright = not any([*transform.degrees, *(transform.shear or ())]) and transform.center is None
    if not is_upright or filter_named(transform.interpolation) is not Filter.BILINEAR:
        raise NotFusableError
    arguments = *(transform.scale or (1, 1)), *(transform.translate or (0, 0))
    fill = _padding(transform.fill, state)
    return Lowered([Step(Move.ZOOM, arguments, filters=(Filter.BILINEAR,), fill=fill)], state.output)


def mosaic(transform: Any, state: State) -> Lowered:
    """The reader lays the canvas out. This only tells later steps its size."""
    return Lowered([Step(Move.CENTER_CROP, (2 * transform.size[0], 2 * transform.size[1]))], state.output)


def letterbox(transform: Any, state: State) -> Lowered:
    steps = _resized(Move.RESIZE_TO_FIT, (*transform.size, 0.5), transform, state).steps
    if transform.fill is not None:
        in_form(state, Form.PIL, Form.BYTES)
        steps.append(Step(Move.CENTER_CROP, transform.size, fill=_padding(transform.fill, state)))
    return Lowered(steps, state.output)


def crop_by_boxes(transform: Any, state: State, probability: float = 1.0) -> Lowered:
    shape = transform.min_scale, transform.max_scale, transform.min_aspect_ratio, transform.max_aspect_ratio
    arguments = tuple(map(float, (*shape, transform.trials, probability, *transform.options)))
    return Lowered([Step(Move.CROP_BY_BOXES, arguments)], state.output)


def at_times(transform: Any, state: State) -> Lowered:
    """Of the steps that change the size, only this crop has a probability of its own in the kernel."""
    if [type(each) for each in transform.transforms] != [v2.RandomIoUCrop]:
        raise NotFusableError
    return crop_by_boxes(transform.transforms[0], state, transform.p)


def sanitize(transform: Any, state: State) -> Lowered:
    return Lowered([Step(least_box=(transform.min_size, transform.min_area))], state.output)


def to_tensor(transform: Any, state: State) -> Lowered:
    return Lowered([], replace(in_form(state, Form.PIL), form=Form.FLOATS, scale=(1 / 255,)))


def to_unscaled_tensor(transform: Any, state: State) -> Lowered:
    forms = {torch.float32: Form.FLOATS, torch.uint8: Form.BYTES}
    if transform.dtype not in forms:
        raise NotFusableError
    return Lowered([], replace(in_form(state, Form.PIL), form=forms[transform.dtype]))


def pil_to_tensor(transform: Any, state: State) -> Lowered:
    return Lowered([], replace(in_form(state, Form.PIL), form=Form.BYTES))


def to_image(transform: Any, state: State) -> Lowered:
    return pil_to_tensor(transform, state) if state.output.form is Form.PIL else identity(transform, state)


def to_pil_image(transform: Any, state: State) -> Lowered:
    if state.output.form is Form.BYTES and transform.mode is None:
        return Lowered([], replace(state.output, form=Form.PIL))
    return Lowered([], in_form(state, Form.PIL))


def to_dtype(transform: Any, state: State) -> Lowered:
    before = in_form(state, Form.BYTES, Form.FLOATS)
    dtype = transform.dtype.get(state.type) if isinstance(transform.dtype, dict) else transform.dtype
    if dtype == before.dtype:
        return Lowered([], before)
    if dtype != torch.float32:
        raise NotFusableError
    return Lowered(
        [], replace(before, form=Form.FLOATS, scale=(1 / 255 if getattr(transform, "scale", True) else 1.0,))
    )


def normalize(transform: Any, state: State) -> Lowered:
    return Lowered([], in_form(state, Form.FLOATS).normalised(*mean_and_std(transform)))


def mean_and_std(transform: Any) -> tuple[list[float], list[float]]:
    mean, std = (torch.as_tensor(each, dtype=torch.float64).flatten() for each in (transform.mean, transform.std))
    if not ({len(mean), len(std)} <= {1, 3} and std.all()):
        raise NotFusableError
    return mean.tolist(), std.tolist()


def grayscale(transform: Any, state: State) -> Lowered:
    if _is_normalised(state.output):
        raise NotFusableError
    return Lowered([], replace(state.output, grey=True, channels=transform.num_output_channels))


def rgb(transform: Any, state: State) -> Lowered:
    return Lowered([], replace(state.output, channels=3))


def convert_mode(transform: Any, state: State) -> Lowered:
    if getattr(transform, "mode", "RGB") != "RGB":
        raise NotFusableError
    return Lowered([], replace(in_form(state, Form.PIL), channels=3))


def in_form(state: State, *forms: Form) -> Output:
    if state.output.form not in forms:
        raise NotFusableError
    return state.output


def _is_normalised(state: Output) -> bool:
    return len(state.scale) > 1 or any(state.shift)


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (int(value[0]), int(value[-1]))


def filter_named(mode: Any) -> Filter:
    """From torchvision's member or name, or from Pillow's number."""
    name = mode.value if isinstance(mode, InterpolationMode) else mode
    found = Filter.__members__.get(name.upper().removesuffix("-EXACT")) if isinstance(name, str) else None
    found = _PILLOW_FILTERS.get(name) if isinstance(name, int) else found
    if found is None:
        raise NotFusableError
    return found


def _resize_filters(transform: Any, before: Output) -> tuple[Filter, ...]:
    modes = transform.interpolation
    filters = tuple(map(filter_named, modes if isinstance(modes, tuple | list) else [modes]))  # timm picks one of two
    # On tensors, "nearest" is shifted by half a pixel, antialiasing is optional, and floats may overshoot.
    smooth = {Filter.BILINEAR, Filter.BICUBIC} if before.form is Form.BYTES else {Filter.BILINEAR}
    as_pillows = before.form is Form.PIL or (smooth.issuperset(filters) and getattr(transform, "antialias", False))
    if not as_pillows or len(filters) > 2:
        raise NotFusableError
    return filters


def fill_colour(value: Any, state: State) -> Colour:
    before = state.output
    if isinstance(value, dict):  # by the type of what is filled
        value = value.get(state.type, value.get("others"))
    levels = [value or 0] if value is None or isinstance(value, int | float) else value
    if before.form is Form.FLOATS:
        if _is_normalised(before):  # when even 0 is no whole level
            raise NotFusableError
        levels = [round(level / before.scale[0]) for level in levels]
    if len(levels) not in (1, 3) or not all(0 <= level <= 255 for level in levels):
        raise NotFusableError
    return int(levels[0]), int(levels[len(levels) // 2]), int(levels[-1])


def _padding(value: Any, state: State) -> Colour:
    """A picture is padded before it is made grey or RGB."""
    colour = fill_colour(value, state)
    if state.output.channels is not None and len(set(colour)) > 1:
        raise NotFusableError
    return colour


def _pad(widths: int | Sequence[int], transform: Any, state: State) -> Step:
    sides = [widths] if isinstance(widths, int) else list(widths)
    if min(sides) < 0:
        raise NotFusableError
    padding = Padding[transform.padding_mode.upper()]
    fill = _padding(transform.fill, state) if padding is Padding.CONSTANT else (0, 0, 0)
    return Step(Move.PAD, (*(sides * 4)[:4], padding), fill=fill)
