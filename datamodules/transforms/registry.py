"""All that we know of each transform class, in one row. Only exact types count: a subclass may do anything."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from omegaconf import ListConfig
from torchvision.transforms import v2

from datamodules.system.settings import settings_of
from datamodules.transforms import evaluation, lowering
from datamodules.transforms.evaluation import Framing
from datamodules.transforms.lowering import Lowered, NotFusableError, State

Transform = Callable[..., Any]


class Effect(Enum):
    CONVERTS = auto()  # changes the image's type, or the scale of its values
    COLOURS = auto()
    MOVES = auto()
    SIZES = auto()  # moves pixels, and decides the size
    MIXED = auto()  # a policy, of colour steps and moves
    SEQUENCE = auto()  # runs all the steps that it holds, with a probability if it has one
    CHOICE = auto()  # runs one of them
    SHUFFLE = auto()  # runs them in any order
    UNKNOWN = auto()


CONTAINERS = (Effect.SEQUENCE, Effect.CHOICE, Effect.SHUFFLE)


def _never(step: Any) -> bool:
    return False


def _always(step: Any) -> bool:
    return True


def _ranges(*names: str) -> Callable[[Any], bool]:
    """Random if one of these attributes is a range that is wider than a point."""
    return lambda step: any(len(set(getattr(step, name) or [0])) > 1 for name in names)


def _affine_is_random(step: Any) -> bool:
    shear = [*(step.shear or (0, 0)), 0, 0]
    return _ranges("degrees", "scale")(step) or any(step.translate or ()) or shear[0:4:2] != shear[1:4:2]


def _rebuilt_as_v2(step: Any) -> Any:
    """Version 1 cannot give its parameters apart from its work. Both versions name their arguments alike."""
    if isinstance(step, v2.Transform):
        return step
    kind = getattr(v2, type(step).__name__)
    return kind(**{name: getattr(step, name) for name in inspect.signature(kind).parameters})


def _timm_crop_as_v2(step: Any) -> Any:
    modes = step.interpolation if isinstance(step.interpolation, tuple | list) else [step.interpolation]
    return v2.RandomChoice([v2.RandomResizedCrop(step.size, step.scale, step.ratio, mode) for mode in modes])


@dataclass(frozen=True)
class Op:
    """`varies` says whether an instance, where it applies at all, draws its parameters. None is found out by trial."""

    effect: Effect
    lower: Callable[[Any, State], Lowered] = lowering.not_fusable
    varies: Callable[[Any], bool] | None = _never
    for_eval: Callable[[Any, Framing], list[Any] | None] = evaluation.dropped  # in place of an instance that varies
    as_v2: Callable[[Any], Any] = _rebuilt_as_v2  # to draw a move's parameters once for several fields
    has_probability: bool = False  # it applies with the probability `p`
    takes_pil: bool = False  # and no tensor
    gives_pil: bool = False
    retypes: bool = False  # its result may be other than bytes in the form that it got
    marks: bool | None = None  # whether its result is a tv_tensors.Image; None if as before
    normalizes: bool = False
    reads_mask: bool = False  # its parameters depend on the mask
    fills_with_label: bool = False  # its fill for masks is a class, not padding


_TO_TENSOR = Op(Effect.CONVERTS, lowering.to_tensor, takes_pil=True, retypes=True)
_PIL_TO_TENSOR = Op(Effect.CONVERTS, lowering.pil_to_tensor, takes_pil=True, retypes=True)
_TO_DTYPE = Op(Effect.CONVERTS, lowering.to_dtype, retypes=True)
_COLOUR_AT_TIMES = Op(Effect.COLOURS, has_probability=True)
_RANDOM_COLOUR = Op(Effect.COLOURS, varies=_always)
_RANDOM_SIZE = Op(Effect.SIZES, varies=_always, for_eval=evaluation.unknowable)
_POLICY = Op(Effect.MIXED, varies=_always)

_TORCHVISION = {
    "ToTensor": _TO_TENSOR,
    "PILToTensor": _PIL_TO_TENSOR,
    "ToImage": Op(Effect.CONVERTS, lowering.to_image, retypes=True, marks=True),
    "ToPureTensor": Op(Effect.CONVERTS, lowering.identity, marks=False),
    "ToPILImage": Op(Effect.CONVERTS, lowering.to_pil_image, gives_pil=True, retypes=True),
    "ToDtype": _TO_DTYPE,
    "ConvertImageDtype": _TO_DTYPE,
    "Normalize": Op(Effect.CONVERTS, lowering.normalize, normalizes=True),
    "Identity": Op(Effect.COLOURS, lowering.identity),
    "Grayscale": Op(Effect.COLOURS, lowering.grayscale),
    "RGB": Op(Effect.COLOURS, lowering.rgb),
    "LinearTransformation": Op(Effect.COLOURS),
    "ColorJitter": Op(Effect.COLOURS, varies=_ranges("brightness", "contrast", "saturation", "hue")),
    "GaussianBlur": Op(Effect.COLOURS, varies=_ranges("sigma")),
    "JPEG": Op(Effect.COLOURS, varies=_ranges("quality")),
    "GaussianNoise": _RANDOM_COLOUR,
    "RandomChannelPermutation": _RANDOM_COLOUR,
    "RandomPhotometricDistort": _RANDOM_COLOUR,
    "RandomErasing": _RANDOM_COLOUR,
    "RandomAdjustSharpness": _COLOUR_AT_TIMES,
    "RandomAutocontrast": _COLOUR_AT_TIMES,
    "RandomEqualize": _COLOUR_AT_TIMES,
    "RandomGrayscale": _COLOUR_AT_TIMES,
    "RandomInvert": _COLOUR_AT_TIMES,
    "RandomPosterize": _COLOUR_AT_TIMES,
    "RandomSolarize": _COLOUR_AT_TIMES,
    "Resize": Op(Effect.SIZES, lowering.resize),
    "CenterCrop": Op(Effect.SIZES, lowering.center_crop),
    "Pad": Op(Effect.SIZES, lowering.pad),
    "RandomCrop": Op(Effect.SIZES, lowering.random_crop, _always, evaluation.for_crop),
    "RandomResizedCrop": Op(Effect.SIZES, lowering.random_resized_crop, _always, evaluation.for_resized_crop),
    "RandomResize": _RANDOM_SIZE,
    "RandomShortestSize": Op(Effect.SIZES, varies=_ranges("min_size"), for_eval=evaluation.unknowable),
    "ScaleJitter": Op(Effect.SIZES, varies=_ranges("scale_range"), for_eval=evaluation.unknowable),
    "RandomHorizontalFlip": Op(Effect.MOVES, lowering.flip_columns, has_probability=True),
    "RandomVerticalFlip": Op(Effect.MOVES, lowering.flip_rows, has_probability=True),
    "RandomRotation": Op(Effect.MOVES, varies=_ranges("degrees")),
    "RandomAffine": Op(Effect.MOVES, varies=_affine_is_random),
    "RandomPerspective": Op(Effect.MOVES, varies=_always, has_probability=True),
    "RandomZoomOut": Op(Effect.MOVES, varies=_always, has_probability=True),
    "ElasticTransform": Op(Effect.MOVES, varies=_always),
    "AugMix": _POLICY,
    "AutoAugment": _POLICY,
    "RandAugment": _POLICY,
    "TrivialAugmentWide": _POLICY,
    "Compose": Op(Effect.SEQUENCE),
    "RandomApply": Op(Effect.SEQUENCE, has_probability=True),
    "RandomChoice": Op(Effect.CHOICE),
    "RandomOrder": Op(Effect.SHUFFLE),
}
_TIMM = {
    "ToTensor": Op(Effect.CONVERTS, lowering.to_unscaled_tensor, takes_pil=True, retypes=True),
    "MaybeToTensor": _TO_TENSOR,
    "MaybePILToTensor": _PIL_TO_TENSOR,
    "RandomResizedCropAndInterpolation": Op(
        Effect.SIZES, lowering.random_resized_crop, _always, evaluation.for_resized_crop, _timm_crop_as_v2
    ),
    "RandomErasing": _RANDOM_COLOUR,
    "AugMixAugment": _POLICY,
    "AutoAugment": _POLICY,
    "RandAugment": _POLICY,
}


def _albumentations(effect: Effect, **more: Any) -> Op:
    return Op(effect, has_probability=True, **more)


_FIXED_CONVERSION, _FIXED_SIZE = _albumentations(Effect.CONVERTS), _albumentations(Effect.SIZES)
_ERASES = _albumentations(Effect.COLOURS, varies=_always, fills_with_label=True)
_ERASES_OBJECTS = _albumentations(Effect.COLOURS, varies=_always, fills_with_label=True, reads_mask=True)
_ALBUMENTATIONS = {
    **dict.fromkeys(("ToFloat", "FromFloat", "ToTensorV2"), _FIXED_CONVERSION),
    **dict.fromkeys(("Resize", "SmallestMaxSize", "LongestMaxSize", "CenterCrop", "Crop", "Pad"), _FIXED_SIZE),
    **dict.fromkeys(("CoarseDropout", "GridDropout", "PixelDropout", "Erasing", "XYMasking"), _ERASES),
    **dict.fromkeys(("MaskDropout", "ConstrainedCoarseDropout"), _ERASES_OBJECTS),
    **dict.fromkeys(("Compose", "ReplayCompose", "Sequential"), _albumentations(Effect.SEQUENCE)),
    **dict.fromkeys(("OneOf", "OneOrOther", "SomeOf", "RandomOrder"), _albumentations(Effect.CHOICE)),
    "Normalize": _albumentations(Effect.CONVERTS, normalizes=True),
    "Lambda": _albumentations(Effect.UNKNOWN, varies=None),
    "CLAHE": _albumentations(Effect.COLOURS, varies=_ranges("clip_limit"), for_eval=evaluation.for_clahe),
    "PadIfNeeded": _albumentations(
        Effect.SIZES, varies=lambda step: step.position == "random", for_eval=evaluation.for_padding
    ),
    "RandomCrop": _albumentations(Effect.SIZES, varies=_always, for_eval=evaluation.for_albumentations_crop),
    "CropNonEmptyMaskIfExists": _albumentations(
        Effect.SIZES, varies=_always, for_eval=evaluation.for_albumentations_crop, reads_mask=True
    ),
    "RandomResizedCrop": _albumentations(
        Effect.SIZES, varies=_always, for_eval=evaluation.for_albumentations_resized_crop
    ),
}
# Albumentations has a hundred more, whose base class tells their effect.
_ALBUMENTATIONS_BASES = {
    "ImageOnlyTransform": _albumentations(Effect.COLOURS, varies=None),
    "DualTransform": _albumentations(Effect.MOVES, varies=None),
}
_LIBRARIES = {
    "torchvision.transforms.": _TORCHVISION,
    "timm.data.": _TIMM,
    "albumentations.": _ALBUMENTATIONS,
    "datamodules.transforms.": {"Cover": Op(Effect.SIZES, lowering.cover)},
}
_UNKNOWN = Op(Effect.UNKNOWN)


def op_of(step: object) -> Op:
    kind = type(step)
    rows = next((rows for prefix, rows in _LIBRARIES.items() if kind.__module__.startswith(prefix)), {})
    if kind.__name__ in rows:
        return rows[kind.__name__]
    if not is_albumentations(step):
        return _UNKNOWN
    bases = (_ALBUMENTATIONS_BASES.get(base.__name__) for base in kind.__mro__ if rows)
    return next(filter(None, bases), _ALBUMENTATIONS["Lambda"])


def lower(step: object, state: State) -> Lowered | None:
    """None if the step must run unchanged."""
    try:
        return op_of(step).lower(step, state)
    except NotFusableError:
        return None


def is_albumentations(transform: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


def probability(step: Any) -> float:
    """That the step applies at all."""
    return float(step.p) if op_of(step).has_probability else 1.0


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def flatten(transform: Any) -> Iterator[Any]:
    """The steps that run one after another. An Albumentations pipeline counts as one."""
    if (op := op_of(transform)).effect is Effect.SEQUENCE and not op.has_probability:
        transform = transform.transforms
    if isinstance(transform, list | tuple | ListConfig) or type(transform) is torch.nn.Sequential:
        for part in transform:
            yield from flatten(part)
    elif transform is not None and type(transform) is not torch.nn.Identity:
        yield transform


def leaves(transform: Any) -> Iterator[Any]:
    """Every step that may run, within whatever containers."""
    for step in flatten(transform):
        if op_of(step).effect in CONTAINERS:
            yield from leaves(list(step.transforms))
        else:
            yield step


def compiled_settings(transform: Any) -> list[object]:
    """All of a transform that a program copies. The user's own steps run as they are, so only their place counts."""
    return [id(step) if op_of(step) is _UNKNOWN else _settings(step) for step in flatten(transform)]


def _settings(step: Any) -> object:
    if op_of(step).effect in CONTAINERS:
        return getattr(step, "p", None), compiled_settings(list(step.transforms))
    arguments = inspect.signature(type(step)).parameters
    return settings_of({name: value for name, value in vars(step).items() if name in arguments}, 2)


def may_move(transform: Any) -> bool:
    return any(op_of(step).effect not in (Effect.CONVERTS, Effect.COLOURS) for step in leaves(transform))
