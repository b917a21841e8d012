"""RandAugment, TrivialAugmentWide and AutoAugment, torchvision's and timm's, as trees of edits."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchvision.transforms import v2

from datamodules.kernel.edits import Amount, Edit, Group, Kernel, Tree
from datamodules.kernel.matrices import Warp
from datamodules.kernel.steps import Form
from datamodules.transforms.editing import INVERT, NOTHING, Style, rotated, warp_style
from datamodules.transforms.lowering import NotFusableError, State, in_form

_AUTO_AUGMENT_BINS = 10
_SIDE = 1 << 10  # to ask for distances at; a power of two, so that dividing by it is exact
_ENHANCERS = {
    "brightness": Kernel.BRIGHTNESS,
    "color": Kernel.SATURATION,
    "contrast": Kernel.CONTRAST,
    "sharpness": Kernel.SHARPNESS,
}
_LEVEL_EDITS = {"posterize": Kernel.POSTERIZE, "solarize": Kernel.SOLARIZE}
_PLAIN_EDITS: dict[str, Tree] = {
    "identity": NOTHING,
    "autocontrast": Edit(Kernel.AUTOCONTRAST),
    "equalize": Edit(Kernel.EQUALIZE),
    "invert": INVERT,
}


class _Bins(NamedTuple):
    """The magnitudes of one of torchvision's operations. `relative` ones are shares of the image's side."""

    magnitudes: list[float]
    signed: bool
    relative: bool


def rand_augment(transform: Any, state: State) -> Tree:
    space = _space(transform, transform.num_magnitude_bins)
    style = _style(transform, state)
    members = tuple(_operation(name, bins, transform.magnitude, style) for name, bins in space.items())
    return Group(members, picks=transform.num_ops)


def trivial_augment(transform: Any, state: State) -> Tree:
    style = _style(transform, state)
    members = [
        Group(tuple(_operation(name, bins, at, style) for at in range(max(1, len(bins.magnitudes)))), picks=1)
        for name, bins in _space(transform, transform.num_magnitude_bins).items()
    ]
    return Group(tuple(members), picks=1)


def auto_augment(transform: Any, state: State) -> Tree:
    space, style = _space(transform, _AUTO_AUGMENT_BINS), _style(transform, state)
    policies = [
        Group(tuple(Group((_operation(name, space[name], at, style),), chance) for name, chance, at in policy))
        for policy in (transform._policies if isinstance(transform, v2.Transform) else transform.policies)
    ]
    return Group(tuple(policies), picks=1)


def _style(transform: Any, state: State) -> Style:
    in_form(state, Form.PIL, Form.BYTES)
    return warp_style(transform.interpolation, transform.fill, state)


def _space(transform: Any, bins: int) -> dict[str, _Bins]:
    """From the transform's own table, since the two versions round differently."""
    space, at_twice_the_size = _table(transform, bins, _SIDE), _table(transform, bins, 2 * _SIDE)
    return {
        name: _Bins(magnitudes, signed, magnitudes != at_twice_the_size[name][0])
        for name, (magnitudes, signed) in space.items()
    }


def _table(transform: Any, bins: int, side: int) -> dict[str, tuple[list[float], bool]]:
    if isinstance(transform, v2.Transform):
        table = {
            name: (make(bins, side, side), signed) for name, (make, signed) in transform._AUGMENTATION_SPACE.items()
        }
        table["Solarize"] = 255 * table["Solarize"][0].double(), False
    elif "image_size" in inspect.signature(transform._augmentation_space).parameters:
        table = transform._augmentation_space(bins, (side, side))
    else:
        table = transform._augmentation_space(bins)
    return {
        name: (values.tolist() if values is not None and values.ndim else [], signed)
        for name, (values, signed) in table.items()
    }


def _operation(name: str, bins: _Bins, at: int, style: Style) -> Tree:
    name = name.lower()
    if name in _PLAIN_EDITS:
        return _PLAIN_EDITS[name]
    if not 0 <= at < len(bins.magnitudes):
        raise NotFusableError
    magnitude = bins.magnitudes[at] / (_SIDE if bins.relative else 1)
    amount = Amount(magnitude, magnitude, signed=bins.signed)
    if name in _ENHANCERS:
        return Edit(_ENHANCERS[name], (amount._replace(base=1),))
    if name in _LEVEL_EDITS:
        return Edit(_LEVEL_EDITS[name], (amount,))
    return _warp(name, amount, style, bins.relative, whole=True)


def _warp(name: str, amount: Amount, style: Style, relative: bool, whole: bool) -> Edit:
    if name == "rotate":
        return rotated(style, amount)
    pair = (amount, 0) if name.endswith("x") else (0, amount)
    if name in ("shearx", "sheary"):
        return Edit(Kernel.WARP, (*style, Warp.SHEAR, *pair))
    if name in ("translatex", "translatey"):
        return Edit(Kernel.WARP, (*style, Warp.SHIFT, *pair, relative, whole))
    raise NotFusableError


def timm_rand_augment(transform: Any, state: State) -> Tree:
    members = tuple(timm_operation(each, state) for each in transform.ops)
    if transform.choice_weights is None:
        return Group(members, picks=transform.num_layers)
    weights = tuple(map(float, transform.choice_weights))
    if sum(map(bool, weights)) < transform.num_layers:
        raise NotFusableError
    return Group(members, picks=transform.num_layers, repeats=False, weights=weights)


def timm_auto_augment(transform: Any, state: State) -> Tree:
    return Group(
        tuple(Group(tuple(timm_operation(each, state) for each in policy)) for policy in transform.policy), picks=1
    )


def timm_operation(operation: Any, state: State) -> Tree:
    in_form(state, Form.PIL)
    if not type(operation).__module__.startswith("timm."):
        raise NotFusableError
    return Group((_timm_edit(operation, state),), operation.prob)


def _timm_edit(operation: Any, state: State) -> Tree:
    name = _timm_name(operation.aug_fn).replace("_", "")
    if name in _PLAIN_EDITS:
        return _PLAIN_EDITS[name]
    amount = _timm_amount(operation)
    kernels = {**_ENHANCERS, **_LEVEL_EDITS, "solarizeadd": Kernel.SOLARIZE_ADD, "gaussianblur": Kernel.BOX_BLURS}
    if name in kernels:
        return Edit(kernels[name], (amount,))
    if name == "desaturate":
        least, most = max(0.0, 1 - amount.most), min(1.0, 1 - amount.least)
        return Edit(
            Kernel.SATURATION, (amount._replace(base=1 - amount.base, scale=-amount.scale, least=least, most=most),)
        )
    if name == "gaussianblurrand" and amount.low == amount.high:
        factor = min(max(amount.base + amount.scale * amount.low, amount.least), amount.most)
        return Edit(Kernel.BOX_BLURS, (Amount(0.1, 2 * factor),))
    modes = operation.kwargs["resample"]
    styles = [
        warp_style(mode, operation.kwargs["fillcolor"], state)
        for mode in (modes if isinstance(modes, tuple | list) else [modes])
    ]
    relative, name = name.endswith("rel"), name.removesuffix("rel").removesuffix("abs")
    return Group(tuple(_warp(name, amount, style, relative, whole=False) for style in styles), picks=1)


def _timm_amount(operation: Any) -> Amount:
    """timm draws a level, which is 1 at magnitude 10, and has a function to make each operation's argument of it."""
    level, spread = operation.magnitude / 10, operation.magnitude_std / 10
    highest = (operation.magnitude_max or 10) / 10
    if spread == math.inf and level > highest:
        raise NotFusableError
    if spread == math.inf:
        drawn = Amount(0, level)
    elif spread > 0:
        drawn = Amount(0, highest, mean=level, deviation=spread)
    else:
        level = min(max(level, 0), highest)
        drawn = Amount(level, level)
    name = _timm_name(operation.level_fn).removesuffix("_level_to_arg").lstrip("_")
    mappings = _timm_mappings({**operation.hparams, **getattr(operation.level_fn, "keywords", {})})
    if name not in mappings:
        raise NotFusableError
    return drawn._replace(**mappings[name])


def _timm_mappings(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    least, most = settings.get("min_val", 0.0), settings.get("max_val", 1.0)
    return {
        "rotate": {"scale": 30, "signed": True},
        "shear": {"scale": 0.3, "signed": True},
        "translate_abs": {"scale": settings.get("translate_const", 0), "signed": True},
        "translate_rel": {"scale": settings.get("translate_pct", 0.45), "signed": True},
        "enhance": {"base": 0.1, "scale": 1.8},
        "enhance_increasing": {"base": 1, "scale": 0.9, "signed": True, "least": 0.1},
        "minmax": {"base": least, "scale": most - least, "least": least, "most": most},
        "posterize": {"scale": 4, "whole": True},
        "posterize_increasing": {"base": 4, "scale": -4, "whole": True},
        "posterize_original": {"base": 4, "scale": 4, "whole": True},
        "solarize": {"scale": 256, "whole": True},
        "solarize_increasing": {"base": 256, "scale": -256, "whole": True},
        "solarize_add": {"scale": 110, "whole": True, "most": 128},
    }


def _timm_name(function: Any) -> str:
    """Of one of timm's own functions, which may be a partial."""
    function = getattr(function, "func", function)
    if not getattr(function, "__module__", "").startswith("timm."):
        raise NotFusableError
    return str(function.__name__)
