"""Which torchvision transforms the kernel can stand in for. Only exact types count: a subclass may do anything."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from omegaconf import ListConfig
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode

from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import Op, Padding
from datamodules.kernel.passes import Colour, Form, Output, Step

Transform = Callable[..., Any]

_LIBRARIES = ("torchvision.transforms.", "timm.data.")
_ALIASES = {
    "RandomResizedCropAndInterpolation": "RandomResizedCrop",
    "MaybeToTensor": "ToTensor",
    "MaybePILToTensor": "PILToTensor",
}
_PILLOW_FILTERS = {0: Filter.NEAREST, 1: Filter.LANCZOS, 2: Filter.BILINEAR, 3: Filter.BICUBIC}


class _NotFusableError(Exception):
    """The transform is known, but has a setting that the kernel lacks."""


def known_name(transform: object) -> str:
    """The name of a torchvision or timm transform, and "" for any other."""
    kind = type(transform)
    return _ALIASES.get(kind.__name__, kind.__name__) if kind.__module__.startswith(_LIBRARIES) else ""


def flatten(transform: Any) -> Iterator[Transform]:
    if known_name(transform) == "Compose":
        transform = transform.transforms
    if isinstance(transform, list | tuple | ListConfig) or type(transform) is torch.nn.Sequential:
        for part in transform:
            yield from flatten(part)
    elif transform is not None and type(transform) is not torch.nn.Identity:
        yield transform


def geometry(transform: Any, before: Output) -> list[Step] | None:
    """The steps of a crop, resize, pad or flip that is given an image in the state `before`."""
    try:
        match known_name(transform):
            case "RandomHorizontalFlip":
                return [Step(Op.FLIP_COLUMNS, (transform.p,))]
            case "RandomVerticalFlip":
                return [Step(Op.FLIP_ROWS, (transform.p,))]
            case "CenterCrop":
                return [Step(Op.CENTER_CROP, _pair(transform.size), fill=_fill(0, before))]
            case "Pad":
                return [_pad(transform.padding, transform, before)]
            case "RandomCrop":
                return _random_crop(transform, before)
            case "Resize":
                return [_resize(transform, before)]
            case "RandomResizedCrop":
                area = Step(Op.RANDOM_AREA, (*transform.scale, *transform.ratio))
                return [area, Step(Op.RESIZE, _pair(transform.size), filter=_filter(transform, before))]
    except _NotFusableError:
        pass
    return None


def conversion(transform: Any, before: Output, marked: bool) -> Output | None:
    """The state of an image after a step that changes its type or colours in a way that the kernel has.

    A `marked` image is a tv_tensors.Image by now.
    """
    floats = replace(before, form=Form.FLOATS, scale=(1 / 255,))
    match known_name(transform), before.form:
        case "ToTensor", Form.PIL:
            return floats
        case "ToImage" | "PILToTensor", Form.PIL:
            return replace(before, form=Form.BYTES)
        case ("ToImage" | "ToPureTensor" | "Identity", _) | ("ToPILImage", Form.PIL):
            return before
        case "ToPILImage", Form.BYTES if transform.mode is None:
            return replace(before, form=Form.PIL)
        case "ToDtype" | "ConvertImageDtype", Form.BYTES | Form.FLOATS:
            kind = tv_tensors.Image if marked else torch.Tensor
            dtype = transform.dtype.get(kind) if isinstance(transform.dtype, dict) else transform.dtype
            if dtype == before.dtype:
                return before
            if dtype == torch.float32:
                return floats if getattr(transform, "scale", True) else replace(floats, scale=(1.0,))
        case "Normalize", Form.FLOATS:
            mean, std = (
                torch.as_tensor(each, dtype=torch.float64).flatten() for each in (transform.mean, transform.std)
            )
            if {len(mean), len(std)} <= {1, 3} and std.all():
                return before.normalised(mean.tolist(), std.tolist())
        case "Grayscale", _ if not _is_normalised(before):
            return replace(before, grey=True, channels=transform.num_output_channels)
        case "RGB", _:
            return replace(before, channels=3)
    return None


def _is_normalised(state: Output) -> bool:
    return len(state.scale) > 1 or any(state.shift)


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (int(value[0]), int(value[-1]))


def _resize(transform: Any, before: Output) -> Step:
    size = [transform.size] if isinstance(transform.size, int) else transform.size
    if size is None:
        raise _NotFusableError
    if len(size) == 2:
        return Step(Op.RESIZE, _pair(size), filter=_filter(transform, before))
    return Step(Op.RESIZE_SHORTER, (size[0], transform.max_size or 0), filter=_filter(transform, before))


def _filter(transform: Any, before: Output) -> Filter:
    mode = transform.interpolation
    name = mode.value if isinstance(mode, InterpolationMode) else mode
    found = Filter.__members__.get(name.upper().removesuffix("-EXACT")) if isinstance(name, str) else None
    found = _PILLOW_FILTERS.get(name) if isinstance(name, int) else found
    if found is None:
        raise _NotFusableError
    # On tensors, "nearest" is shifted by half a pixel, antialiasing is optional, and floats may overshoot.
    smooth = found is Filter.BILINEAR or (found is Filter.BICUBIC and before.form is Form.BYTES)
    if before.form is not Form.PIL and not (smooth and getattr(transform, "antialias", False)):
        raise _NotFusableError
    return found


def _fill(value: Any, before: Output) -> Colour:
    levels = [value or 0] if value is None or isinstance(value, int | float) else value
    if isinstance(levels, dict) or len(levels) not in (1, 3):
        raise _NotFusableError
    # On floats, only black means the same before and after scaling.
    if before.form is Form.FLOATS and (any(levels) or _is_normalised(before)):
        raise _NotFusableError
    if not all(0 <= level <= 255 for level in levels) or (before.grey and len(set(levels)) > 1):
        raise _NotFusableError
    return int(levels[0]), int(levels[len(levels) // 2]), int(levels[-1])


def _pad(widths: int | Sequence[int], transform: Any, before: Output) -> Step:
    sides = [widths] if isinstance(widths, int) else list(widths)
    if min(sides) < 0:
        raise _NotFusableError
    padding = Padding[transform.padding_mode.upper()]
    fill = _fill(transform.fill, before) if padding is Padding.CONSTANT else (0, 0, 0)
    return Step(Op.PAD, (*(sides * 4)[:4], padding), fill=fill)


def _random_crop(transform: Any, before: Output) -> list[Step]:
    steps = []
    if transform.padding is not None:
        sides = transform.padding
        # Version 2 keeps the four sides as left, right, top, bottom.
        if ".v2" in type(transform).__module__:
            sides = [sides[0], sides[2], sides[1], sides[3]]
        steps.append(_pad(sides, transform, before))
    if transform.pad_if_needed:
        if transform.padding_mode != "constant":
            raise _NotFusableError
        steps.append(Step(Op.PAD_TO_FIT, _pair(transform.size), fill=_fill(transform.fill, before)))
    return [*steps, Step(Op.RANDOM_CROP, _pair(transform.size))]
