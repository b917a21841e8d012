"""All that we know of each transform class, in one row. Only exact types count: a subclass may do anything."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from omegaconf import ListConfig
from torchvision.transforms import v2

from datamodules.kernel.edits import Tree
from datamodules.system.settings import settings_of
from datamodules.transforms import editing, evaluation, lowering, policies, processors, wrappers
from datamodules.transforms.evaluation import Framing
from datamodules.transforms.lowering import Lowered, State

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
    VIEWS = auto()  # runs each of them on the same image, and gives a list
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


def _jitter_is_random(step: Any) -> bool:
    """Even fixed factors come in a random order."""
    return _ranges(*editing.JITTERS)(step) or sum(getattr(step, name) is not None for name in editing.JITTERS) > 1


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
    edit: Callable[[Any, State], Tree] = lowering.not_fusable  # where `lower` cannot, as within a container
    stands_for: Callable[[Any], Any] | None = None  # the known steps that do the same
    unchanged: Callable[[Any], Any] | None = None  # the transform to call, if the step itself is none
    as_v2: Callable[[Any], Any] = _rebuilt_as_v2  # to draw a move's parameters once for several fields
    has_probability: bool = False  # it applies with the probability `p`
    takes_pil: bool = False  # and no tensor
    gives_pil: bool = False
    retypes: bool = False  # its result may be other than bytes in the form that it got
    marks: bool | None = None  # whether its result is a tv_tensors.Image; None if as before
    normalizes: bool = False
    reads_boxes: bool = False  # it cannot run without them
    reads_mask: bool = False  # its parameters depend on the mask
    fills_with_label: bool = False  # its fill for masks is a class, not padding


_TO_TENSOR = Op(Effect.CONVERTS, lowering.to_tensor, takes_pil=True, retypes=True)
_PIL_TO_TENSOR = Op(Effect.CONVERTS, lowering.pil_to_tensor, takes_pil=True, retypes=True)
_TO_DTYPE = Op(Effect.CONVERTS, lowering.to_dtype, retypes=True)


def _colour_at_times(edit: Callable[[Any, State], Tree]) -> Op:
    return Op(Effect.COLOURS, edit=edit, has_probability=True)


def _random_colour(edit: Callable[[Any, State], Tree]) -> Op:
    return Op(Effect.COLOURS, varies=_always, edit=edit)


def _policy(edit: Callable[[Any, State], Tree] = lowering.not_fusable) -> Op:
    return Op(Effect.MIXED, varies=_always, edit=edit)


def _wrapper(stands_for: Callable[[Any], Any]) -> Op:
    return Op(Effect.UNKNOWN, stands_for=stands_for)


_TORCHVISION = {
    "ToTensor": _TO_TENSOR,
    "PILToTensor": _PIL_TO_TENSOR,
    "ToImage": Op(Effect.CONVERTS, lowering.to_image, retypes=True, marks=True),
    "ToPureTensor": Op(Effect.CONVERTS, lowering.identity, marks=False),
    "ToPILImage": Op(Effect.CONVERTS, lowering.to_pil_image, gives_pil=True, retypes=True),
    "ToDtype": _TO_DTYPE,
    "ConvertImageDtype": _TO_DTYPE,
    "Normalize": Op(Effect.CONVERTS, lowering.normalize, edit=editing.normalize, normalizes=True),
    "Identity": Op(Effect.COLOURS, lowering.identity, edit=editing.nothing),
    "Grayscale": Op(Effect.COLOURS, lowering.grayscale, edit=editing.grayscale),
    "RGB": Op(Effect.COLOURS, lowering.rgb),
    "LinearTransformation": Op(Effect.COLOURS),
    "ColorJitter": Op(
        Effect.COLOURS, varies=_jitter_is_random, for_eval=evaluation.for_jitter, edit=editing.color_jitter
    ),
    "GaussianBlur": Op(Effect.COLOURS, varies=_ranges("sigma"), edit=editing.gaussian_blur),
    "JPEG": Op(Effect.COLOURS, varies=_ranges("quality")),
    "GaussianNoise": _random_colour(editing.gaussian_noise),
    "RandomChannelPermutation": _random_colour(editing.channel_permutation),
    "RandomPhotometricDistort": _random_colour(editing.photometric_distort),
    "RandomErasing": _random_colour(editing.random_erasing),
    "RandomAdjustSharpness": _colour_at_times(editing.sharpness),
    "RandomAutocontrast": _colour_at_times(editing.autocontrast),
    "RandomEqualize": _colour_at_times(editing.equalize),
    "RandomGrayscale": _colour_at_times(editing.random_grayscale),
    "RandomInvert": _colour_at_times(editing.invert),
    "RandomPosterize": _colour_at_times(editing.posterize),
    "RandomSolarize": _colour_at_times(editing.solarize),
    "Resize": Op(Effect.SIZES, lowering.resize),
    "CenterCrop": Op(Effect.SIZES, lowering.center_crop),
    "Pad": Op(Effect.SIZES, lowering.pad),
    "RandomCrop": Op(Effect.SIZES, lowering.random_crop, _always, evaluation.for_crop),
    "RandomResizedCrop": Op(Effect.SIZES, lowering.random_resized_crop, _always, evaluation.for_resized_crop),
    "RandomResize": Op(Effect.SIZES, lowering.random_resize, _always, evaluation.unknowable),
    "RandomShortestSize": Op(Effect.SIZES, lowering.random_shortest_size, _ranges("min_size"), evaluation.unknowable),
    "ScaleJitter": Op(Effect.SIZES, lowering.scale_jitter, _ranges("scale_range"), evaluation.unknowable),
    "RandomHorizontalFlip": Op(Effect.MOVES, lowering.flip_columns, edit=editing.flip_columns, has_probability=True),
    "RandomVerticalFlip": Op(Effect.MOVES, lowering.flip_rows, edit=editing.flip_rows, has_probability=True),
    "RandomRotation": Op(Effect.MOVES, varies=_ranges("degrees"), edit=editing.rotation),
    "RandomAffine": Op(Effect.MOVES, lowering.zoom, _affine_is_random, edit=editing.affine),
    "RandomPerspective": Op(Effect.MOVES, varies=_always, edit=editing.perspective, has_probability=True),
    "RandomZoomOut": Op(Effect.MOVES, lowering.zoom_out, _always, has_probability=True),
    "RandomIoUCrop": Op(Effect.MOVES, lowering.crop_by_boxes, _always, reads_boxes=True),
    "SanitizeBoundingBoxes": Op(Effect.MOVES, lowering.sanitize, as_v2=lambda step: v2.Identity(), reads_boxes=True),
    "ClampBoundingBoxes": Op(Effect.COLOURS, lowering.identity),
    "ElasticTransform": Op(Effect.MOVES, varies=_always),
    "AugMix": _policy(),
    "AutoAugment": _policy(policies.auto_augment),
    "RandAugment": _policy(policies.rand_augment),
    "TrivialAugmentWide": _policy(policies.trivial_augment),
    "ImageClassification": _wrapper(wrappers.classification_preset),
    "SemanticSegmentation": _wrapper(wrappers.segmentation_preset),
    "Compose": Op(Effect.SEQUENCE),
    "RandomApply": Op(Effect.SEQUENCE, lowering.at_times, has_probability=True),
    "RandomChoice": Op(Effect.CHOICE),
    "RandomOrder": Op(Effect.SHUFFLE),
}
_TIMM = {
    "ToTensor": Op(Effect.CONVERTS, lowering.to_unscaled_tensor, takes_pil=True, retypes=True),
    "MaybeToTensor": _TO_TENSOR,
    "MaybePILToTensor": _PIL_TO_TENSOR,
    "RandomResizedCropAndInterpolation": Op(
        Effect.SIZES, lowering.random_resized_crop, _always, evaluation.for_resized_crop, as_v2=_timm_crop_as_v2
    ),
    "RandomErasing": _random_colour(editing.timm_erasing),
    "AugMixAugment": _policy(),
    "AugmentOp": _policy(policies.timm_operation),
    "AutoAugment": _policy(policies.timm_auto_augment),
    "RandAugment": _policy(policies.timm_rand_augment),
}
_OPEN_CLIP = {
    "MaybeToTensor": _TO_TENSOR,
    "MaybeConvertMode": Op(Effect.COLOURS, lowering.convert_mode),
    "_convert_to_rgb": Op(Effect.COLOURS, lowering.convert_mode),
    "color_jitter": _wrapper(wrappers.open_clip_at_times),
    "gray_scale": _wrapper(wrappers.open_clip_at_times),
}
_LIGHTLY = {
    **dict.fromkeys(
        (
            "ToTensor RandomRotateDegrees BYOLView1Transform BYOLView2Transform DINOViewTransform IBOTViewTransform "
            "MSNViewTransform SimCLRViewTransform SimSiamViewTransform SwaVViewTransform VICRegViewTransform"
        ).split(),
        _wrapper(wrappers.held_transform),
    ),
    "GaussianBlur": Op(Effect.COLOURS, varies=_always, edit=editing.lightly_blur, takes_pil=True),
    "RandomSolarization": _wrapper(wrappers.lightly_solarization),
    "RandomRotate": _wrapper(wrappers.lightly_rotation),
}
_VIEWS = Op(Effect.VIEWS, varies=_always, for_eval=evaluation.unknowable)
_IMAGE_PROCESSOR = Op(Effect.UNKNOWN, stands_for=processors.steps_of, unchanged=processors.PixelValues)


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
    **dict.fromkeys(("BBoxSafeRandomCrop", "AtLeastOneBBoxRandomCrop"), _albumentations(Effect.MOVES, varies=_always)),
    "RandomSizedBBoxSafeCrop": _albumentations(Effect.SIZES, varies=_always, for_eval=evaluation.unknowable),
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
    "open_clip.": _OPEN_CLIP,
    "lightly.transforms.": _LIGHTLY,
    "datamodules.transforms.": {
        "Cover": Op(Effect.SIZES, lowering.cover),
        "FloorCenterCrop": Op(Effect.SIZES, lowering.floor_center_crop),
        "Letterbox": Op(Effect.SIZES, lowering.letterbox),
        "Mosaic": Op(Effect.SIZES, lowering.mosaic, _always, evaluation.for_mosaic),
        "Views": _VIEWS,
    },
}
_UNKNOWN = Op(Effect.UNKNOWN)


def op_of(step: object) -> Op:
    kind: Any = step if inspect.isfunction(step) else type(step)
    rows = next((rows for prefix, rows in _LIBRARIES.items() if str(kind.__module__).startswith(prefix)), {})
    if kind.__name__ in rows:
        return rows[kind.__name__]
    # lightly has thirty transforms that only choose the views for one base class.
    if rows is _LIGHTLY and callable(step) and type(step).__call__.__qualname__ == "MultiViewTransform.__call__":
        return _VIEWS
    if processors.is_image_processor(step):
        return _IMAGE_PROCESSOR
    if not is_albumentations(step):
        return _UNKNOWN
    bases = (_ALBUMENTATIONS_BASES.get(base.__name__) for base in kind.__mro__ if rows)
    return next(filter(None, bases), _ALBUMENTATIONS["Lambda"])


def is_albumentations(transform: object) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


def probability(step: Any) -> float:
    """That the step applies at all."""
    return float(step.p) if op_of(step).has_probability else 1.0


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def flatten(transform: Any, unwrap: bool = True) -> Iterator[Any]:
    """The steps that run one after another. An Albumentations pipeline counts as one.

    Unless told not to `unwrap`, a library's wrapper gives way to the steps that it stands for.
    """
    op = op_of(transform)
    if op.effect is Effect.SEQUENCE and not op.has_probability:
        transform = transform.transforms
    elif op.stands_for and unwrap:
        transform = [op.stands_for(transform)]
    elif op.unchanged:
        transform = op.unchanged(transform)
    if isinstance(transform, list | tuple | ListConfig) or type(transform) is torch.nn.Sequential:
        for part in transform:
            yield from flatten(part, unwrap)
    elif transform is not None and type(transform) is not torch.nn.Identity:
        yield transform


def views_of(transform: Any) -> tuple[list[Any], list[Any]] | None:
    """If the last step makes views: the steps before it, and each view's transform."""
    *shared, last = [None, *flatten(transform, unwrap=False)]
    return (shared[1:], list(last.transforms)) if op_of(last).effect is Effect.VIEWS else None


def first_view(transform: Any) -> Any:
    """The transform itself, unless it makes views."""
    views = views_of(transform)
    return [views[0], views[1][0]] if views else transform


def leaves(transform: Any) -> Iterator[Any]:
    """Every step that may run, within whatever containers."""
    for step in flatten(transform):
        if op_of(step).effect in (*CONTAINERS, Effect.VIEWS):
            yield from leaves(list(step.transforms))
        else:
            yield step


def compiled_settings(transform: Any) -> list[object]:
    """All of a transform that a program copies. The user's own steps run as they are, so only their place counts."""
    steps = flatten(transform)
    return [id(getattr(step, "processor", step)) if op_of(step) is _UNKNOWN else _settings(step) for step in steps]


def _settings(step: Any) -> object:
    if op_of(step).effect in (*CONTAINERS, Effect.VIEWS):
        return getattr(step, "p", None), compiled_settings(list(step.transforms))
    arguments = inspect.signature(type(step)).parameters
    return settings_of({name: value for name, value in vars(step).items() if name in arguments}, 5)


def may_move(transform: Any) -> bool:
    return any(op_of(step).effect not in (Effect.CONVERTS, Effect.COLOURS) for step in leaves(transform))
