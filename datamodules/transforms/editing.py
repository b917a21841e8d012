"""How a colour step or a warp becomes a tree of edits.

Each function takes the transform and the state of the image that it gets, as those of `lowering` do. A probability `p`
is the registry's to add.
"""

import math
from collections.abc import Sequence
from itertools import permutations
from typing import Any

from torchvision.transforms import v2

from datamodules.kernel.edits import KEY, Amount, Edit, Group, Kernel, Tree
from datamodules.kernel.filters import Filter
from datamodules.kernel.matrices import CENTRE, Warp
from datamodules.kernel.noise import Patch
from datamodules.kernel.steps import Form
from datamodules.transforms.lowering import NotFusableError, State, fill_colour, filter_named, in_form, mean_and_std

Style = tuple[float, ...]  # of a warp: its filter and fill

NOTHING = Group()
INVERT = Edit(Kernel.SOLARIZE, (0,))
_GREY = Edit(Kernel.SATURATION, (0,))
_ANY_CHANNEL_ORDER = Group(tuple(Edit(Kernel.PERMUTE, order) for order in permutations(range(3))), picks=1)
JITTERS = {
    "brightness": Kernel.BRIGHTNESS,
    "contrast": Kernel.CONTRAST,
    "saturation": Kernel.SATURATION,
    "hue": Kernel.HUE,
}
_PLAIN: Style = (Filter.NEAREST, 0, 0, 0)


def nothing(transform: Any, state: State) -> Tree:
    return NOTHING


def color_jitter(transform: Any, state: State) -> Tree:
    members = tuple(_jitter(transform, name) for name in JITTERS if getattr(transform, name) is not None)
    return Group(members, picks=len(members), repeats=False) if members else NOTHING


def photometric_distort(transform: Any, state: State) -> Tree:
    brightness, contrast, saturation, hue = (Group((_jitter(transform, name),), transform.p) for name in JITTERS)
    orders = Group((contrast, saturation, hue)), Group((saturation, hue, contrast))
    return Group((brightness, Group(orders, picks=1), Group((_ANY_CHANNEL_ORDER,), transform.p)))


def _jitter(transform: Any, name: str) -> Edit:
    low, high = getattr(transform, name)
    least, most = (-0.5, 0.5) if name == "hue" else (0, math.inf)
    if not least <= low <= high <= most:  # for torchvision to refuse
        raise NotFusableError
    return Edit(JITTERS[name], (Amount(low, high),))


def channel_permutation(transform: Any, state: State) -> Tree:
    return _ANY_CHANNEL_ORDER


def random_grayscale(transform: Any, state: State) -> Tree:
    return _GREY


def grayscale(transform: Any, state: State) -> Tree:
    if transform.num_output_channels != 3:
        raise NotFusableError
    return _GREY


def invert(transform: Any, state: State) -> Tree:
    return INVERT


def solarize(transform: Any, state: State) -> Tree:
    white = 1 if state.output.form is Form.FLOATS else 255
    if transform.threshold > white and state.output.form is not Form.PIL:
        raise NotFusableError
    return Edit(Kernel.SOLARIZE, (transform.threshold * (255 // white),))


def posterize(transform: Any, state: State) -> Tree:
    in_form(state, Form.PIL, Form.BYTES)  # floats are cut at other places
    if transform.bits not in range(1, 9):
        raise NotFusableError
    return Edit(Kernel.POSTERIZE, (transform.bits,))


def autocontrast(transform: Any, state: State) -> Tree:
    return Edit(Kernel.AUTOCONTRAST)


def equalize(transform: Any, state: State) -> Tree:
    return Edit(Kernel.EQUALIZE)


def sharpness(transform: Any, state: State) -> Tree:
    if transform.sharpness_factor < 0:
        raise NotFusableError
    return Edit(Kernel.SHARPNESS, (transform.sharpness_factor,))


def gaussian_blur(transform: Any, state: State) -> Tree:
    return Edit(Kernel.GAUSSIAN_BLUR, (_between(transform.sigma), *transform.kernel_size))


def lightly_blur(transform: Any, state: State) -> Tree:
    in_form(state, Form.PIL)
    return Group((Edit(Kernel.BOX_BLURS, (_between(transform.sigmas),)),), transform.prob)


def gaussian_noise(transform: Any, state: State) -> Tree:
    on_bytes = in_form(state, Form.BYTES, Form.FLOATS).form is Form.BYTES
    if transform.sigma < 0 or (on_bytes and not transform.clip):
        raise NotFusableError
    white = 255 if on_bytes else 1
    bounds = (0, white) if transform.clip else (-math.inf, math.inf)
    return Edit(Kernel.NOISE, (KEY, transform.mean * white, transform.sigma * white, *bounds, on_bytes))


def random_erasing(transform: Any, state: State) -> Tree:
    if state.output.form is Form.PIL and not isinstance(transform, v2.Transform):
        raise NotFusableError
    value = transform.value
    is_random = value is None or isinstance(value, str)
    values = [0] if is_random else [value] if isinstance(value, int | float) else list(value)
    fits_bytes = not is_random and all(0 <= each <= 255 for each in values)
    if len(values) not in (1, 3) or not (fits_bytes or state.output.form is Form.FLOATS):
        raise NotFusableError
    patch = Patch.RANDOM_PIXELS if is_random else Patch.CONSTANT
    erase = Edit(Kernel.ERASE, (KEY, 1, *transform.scale, *transform.ratio, patch, *(values * 3)[:3]))
    return Group((erase,), transform.p)


def timm_erasing(transform: Any, state: State) -> Tree:
    in_form(state, Form.FLOATS)
    patch = (
        Patch.RANDOM_PIXELS if transform.per_pixel else Patch.RANDOM_COLOUR if transform.rand_color else Patch.CONSTANT
    )
    count = Amount(transform.min_count, transform.max_count + 1, whole=True)
    shape = transform.min_area, transform.max_area, *map(math.exp, transform.log_aspect_ratio)
    return Group((Edit(Kernel.ERASE, (KEY, count, *shape, patch, 0, 0, 0)),), transform.probability)


def normalize(transform: Any, state: State) -> Tree:
    in_form(state, Form.FLOATS)
    mean, std = mean_and_std(transform)
    return Edit(Kernel.NORMALIZE, (max(len(mean), len(std)), *(mean * 3)[:3], *(std * 3)[:3]))


def flip_columns(transform: Any, state: State) -> Tree:
    return Edit(Kernel.WARP, (*_PLAIN, Warp.FLIP, True, False))


def flip_rows(transform: Any, state: State) -> Tree:
    return Edit(Kernel.WARP, (*_PLAIN, Warp.FLIP, False, True))


def rotation(transform: Any, state: State) -> Tree:
    if transform.expand:
        raise NotFusableError
    return rotated(_style_of(transform, state), _between(transform.degrees), transform.center)


def rotated(style: Style, anticlockwise: Amount, centre: Sequence[float] | None = None) -> Edit:
    clockwise = anticlockwise._replace(scale=-anticlockwise.scale)
    return Edit(Kernel.WARP, (*style, Warp.AFFINE, clockwise, 0, 0, 1, 0, 0, *(centre or (CENTRE, CENTRE))))


def affine(transform: Any, state: State) -> Tree:
    shifts = [Amount(-most, most) for most in transform.translate or (0, 0)]
    shear = [*(transform.shear or ()), 0, 0, 0, 0]
    amounts = (
        _between(transform.degrees),
        *shifts,
        _between(transform.scale or (1, 1)),
        _between(shear[:2]),
        _between(shear[2:4]),
    )
    return Edit(
        Kernel.WARP, (*_style_of(transform, state), Warp.AFFINE, *amounts, *(transform.center or (CENTRE, CENTRE)))
    )


def perspective(transform: Any, state: State) -> Tree:
    corners = [Amount(0, 1)] * 8
    return Edit(Kernel.WARP, (*_style_of(transform, state), Warp.PERSPECTIVE, transform.distortion_scale, *corners))


def warp_style(mode: Any, fill: Any, state: State) -> Style:
    filter = filter_named(mode)
    # What Pillow or torchvision refuses is left for them to refuse.
    most = Filter.BICUBIC if state.output.form is Form.PIL else Filter.BILINEAR
    if filter > most:
        raise NotFusableError
    return filter, *fill_colour(fill, state)


def _style_of(transform: Any, state: State) -> Style:
    return warp_style(transform.interpolation, transform.fill, state)


def _between(bounds: Sequence[float]) -> Amount:
    return Amount(float(bounds[0]), float(bounds[-1]))
