"""Lowering any transform that the registry knows, containers included."""

from dataclasses import replace
from typing import Any

from datamodules.kernel.editing import FOR_FLOATS
from datamodules.kernel.edits import Group, Tree, kernels_in
from datamodules.kernel.steps import Form, Output, Step
from datamodules.transforms.lowering import Lowered, NotFusableError, State
from datamodules.transforms.registry import CONTAINERS, Effect, flatten, is_albumentations, op_of, probability


def lower(step: object, state: State) -> Lowered | None:
    """As moves or a change of output where that can be, else as edits. None if the step must run unchanged."""
    for way in (_as_moves, _as_edits):
        try:
            return way(step, state)
        except NotFusableError:
            continue
    return None


def _as_moves(step: object, state: State) -> Lowered:
    lowered = op_of(step).lower(step, state)
    if state.stored and lowered != ([], state.output):
        raise NotFusableError
    return lowered


def _as_edits(step: object, state: State) -> Lowered:
    tree, output = _tree(step, state), state.output
    kernels = set(kernels_in(tree))
    if not kernels:
        return Lowered([], output)
    if output.form is Form.FLOATS and kernels <= FOR_FLOATS:
        return Lowered([Step(edit=tree, reads=output)], output)
    # Floats from 0 to 1 are still grey levels, so the edits can come before they are made.
    are_levels = output.scale == (1 / 255,) and output.shift == (0,) and not state.stored
    if output.form is Form.FLOATS and (not are_levels or kernels & FOR_FLOATS):
        raise NotFusableError
    reads = Output(grey=output.grey, channels=output.channels)
    return Lowered([Step(edit=tree, reads=reads)], replace(output, grey=False))


def _tree(step: Any, state: State) -> Tree:
    op = op_of(step)
    if is_albumentations(step):
        raise NotFusableError
    if op.effect not in CONTAINERS:
        tree = op.edit(step, state)
        return Group((tree,), probability(step)) if op.has_probability else tree
    members = tuple(Group(tuple(_tree(each, state) for each in flatten(member))) for member in step.transforms)
    if op.effect is Effect.CHOICE:
        return Group(members, picks=1, weights=None if step.p is None else tuple(step.p))
    if op.effect is Effect.SHUFFLE:
        return Group(members, picks=len(members), repeats=False)
    return Group(members, probability(step))
