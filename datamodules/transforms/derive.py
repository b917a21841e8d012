"""One side's transform from the other's, so that training and evaluation give the model the same kind of input.

Every fixed step is kept, and every random one is dropped or made central. Where that cannot be told, it is an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torchvision.transforms import v2

from datamodules.errors import OptionError
from datamodules.kernel.picture import Size
from datamodules.system.seeding import MustNotDraw
from datamodules.transforms.albumentations import TRIAL_SIDE, compose_like, trial_results
from datamodules.transforms.evaluation import Framing, resize_options
from datamodules.transforms.program import Program
from datamodules.transforms.registry import (
    CONTAINERS,
    Effect,
    first_view,
    flatten,
    is_albumentations,
    leaves,
    name_of,
    op_of,
    probability,
)

_REMEDY = "Give an eval_transform as well as the train_transform."


def derive_eval_transform(transform: Any, framing: Framing, remedy: str = _REMEDY, guard: bool = True) -> list[Any]:
    """Functions of the user's own are kept. With `guard`, they raise if they turn out to be random."""
    steps = []
    for step in flatten(first_view(transform)):
        fixed = _fixed(step, framing, remedy)
        if is_albumentations(step):
            steps.append(compose_like(step, fixed))
        else:
            steps += [_guarded(each, remedy) for each in fixed] if guard else fixed
    return steps


def _guarded(step: Any, remedy: str) -> Any:
    is_unknown = op_of(step).effect is Effect.UNKNOWN and callable(step)
    return MustNotDraw(step, name_of(step), remedy) if is_unknown else step


def _fixed(step: Any, framing: Framing, remedy: str) -> list[Any]:
    op = op_of(step)
    kept: list[Any] | None
    if probability(step) < 1:
        return []
    if op.effect in CONTAINERS:
        members = [
            [fixed for each in flatten(member) for fixed in _fixed(each, framing, remedy)] for member in step.transforms
        ]
        if op.effect is not Effect.CHOICE or len(members) == 1:
            return [each for member in members for each in member]
        # One of several colour changes or moves is augmentation. One of several sizes or functions may be needed.
        needed = (Effect.SIZES, Effect.CONVERTS, Effect.UNKNOWN)
        kept = None if all(members) and any(op_of(each).effect in needed for each in leaves(members)) else []
    elif op.varies is None:
        kept = _by_trial(step)
    else:
        kept = op.for_eval(step, framing) if op.varies(step) else [step]
    if kept is None:
        raise OptionError(f"{name_of(step)} is random, and what evaluation should do in its place is unknown. {remedy}")
    return kept


def _by_trial(step: Any) -> list[Any] | None:
    try:
        first, *others = trial_results(step)
    except (ValueError, TypeError, KeyError, RuntimeError):  # it needs more than an image
        return None
    if all(np.array_equal(first, each) for each in others):
        return [step]
    keeps_size = all(each.shape[:2] == (TRIAL_SIDE, TRIAL_SIDE) for each in (first, *others))
    return [] if keeps_size and op_of(step).effect is not Effect.UNKNOWN else None


def sizing_steps(transform: Any) -> list[Any]:
    return [step for step in leaves(transform) if op_of(step).effect is Effect.SIZES]


def output_size(transform: Any) -> Size | None:
    """The size of every result, if the transform sets one."""
    transform = first_view(transform)
    steps = sizing_steps(transform)
    if not steps or not is_albumentations(steps[-1]):
        return Program.compile(transform).pipelines[0].fixed_size
    last = steps[-1]
    for names in (("height", "width"), ("min_height", "min_width")):
        if getattr(last, names[0], None):
            return getattr(last, names[0]), getattr(last, names[1])
    return getattr(last, "size", None)


def shorter_side(transform: Any) -> Size | None:
    """As a square, if the last step that sizes is a resize of that side."""
    steps = sizing_steps(transform)
    sides = np.ravel(getattr(steps[-1], "size", None) or ()).tolist() if steps else []
    return (sides[0], sides[0]) if len(sides) == 1 else None


def with_geometry(transform: Any, geometry: Callable[..., Sequence[Any]]) -> list[Any]:
    """The transform with other steps in place of those that size. `geometry` makes them, given their filter."""
    steps: list[Any] = []
    place = 0
    options: dict[str, Any] = {}
    for step in flatten(first_view(transform)):
        if is_albumentations(step):  # which must stay last, so the geometry comes before it
            kept = [each for each in _members(step) if op_of(each).effect is not Effect.SIZES]
            steps.append(compose_like(step, kept))
        elif op_of(step).effect is Effect.SIZES:
            place = len(steps)
            options = resize_options(step) if hasattr(step, "interpolation") else options
        else:
            steps.append(step)
    return [*steps[:place], *geometry(**options), *steps[place:]]


def _members(pipeline: Any) -> list[Any]:
    if op_of(pipeline).effect is not Effect.SEQUENCE or probability(pipeline) < 1:
        return [pipeline]
    return [each for step in pipeline.transforms for each in _members(step)]


def as_callable(steps: list[Any]) -> Any:
    """For code of the user's, which calls it."""
    return steps[0] if len(steps) == 1 else v2.Compose(steps or [v2.Identity()])
