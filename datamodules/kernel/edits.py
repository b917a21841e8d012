"""Edits change an image's pixels and keep its size. A tree says which may happen, and `draw` picks a sample's actions.

Every colour step, warp, policy and container is such a tree, so the draw knows none of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from datamodules.system.hashing import Hashes, scramble, uniform
from datamodules.system.jit import inline, inner, jit

Arguments = npt.NDArray[np.float64]
Actions = npt.NDArray[np.float64]  # for each sample, rows of the columns below; those that are left over are zeros

KERNEL, STEP, ARGUMENTS = range(3)


class Kernel(IntEnum):
    """What an edit can do, and the arguments that it takes."""

    BRIGHTNESS = 1  # factor
    CONTRAST = 2  # factor
    SATURATION = 3  # factor
    HUE = 4  # share of a turn
    SHARPNESS = 5  # factor
    SOLARIZE = 6  # the lowest level to invert
    SOLARIZE_ADD = 7  # what to add to the levels below 128, up to 128
    POSTERIZE = 8  # bits to keep
    AUTOCONTRAST = 9
    EQUALIZE = 10
    PERMUTE = 11  # the old channel for each new one
    GAUSSIAN_BLUR = 12  # sigma, the kernel's width and height
    BOX_BLURS = 13  # sigma
    WARP = 14  # Filter, three levels of fill, Warp, and that one's arguments
    ERASE = 15  # key, count, least and most share of the area, least and most aspect ratio, Patch, three values
    NOISE = 16  # key, mean, deviation, least and most result, whether it adds whole numbers
    NORMALIZE = 17  # the channels that it needs, three means, three deviations


class Amount(NamedTuple):
    """A random argument: `base + scale * x`, held between `least` and `most`.

    `x` is uniform from `low` to `high`. With a `deviation`, it is normal round `mean` instead, and held between those
    two. The product loses its fraction if it is `whole`, and is negated half of the time if it is `signed`.
    """

    low: float
    high: float
    mean: float = 0.0
    deviation: float = 0.0
    scale: float = 1.0
    whole: bool = False
    signed: bool = False
    base: float = 0.0
    least: float = -math.inf
    most: float = math.inf


KEY = Amount(0, 2**53, whole=True)  # for a kernel that draws more, by the image's size


@dataclass(frozen=True)
class Edit:
    kernel: Kernel
    arguments: tuple[float | Amount, ...] = ()


@dataclass(frozen=True)
class Group:
    """With a `probability`, all of its members in order, or else so many `picks` of them by their `weights`."""

    members: tuple["Edit | Group", ...] = ()
    probability: float = 1.0
    picks: int | None = None
    repeats: bool = True  # whether a member may be picked again
    weights: tuple[float, ...] | None = None


Tree = Edit | Group


def kernels_in(tree: Tree) -> Iterator[Kernel]:
    """Those that may run."""
    if isinstance(tree, Edit):
        yield tree.kernel
    elif tree.probability > 0:
        for member in tree.members:
            yield from kernels_in(member)


# The columns of `nodes`. An edit's arguments, or a group's members, are COUNT rows from FIRST on.
_KERNEL, _FIRST, _COUNT, _PROBABILITY, _PICKS, _REPEATS, _WEIGHT = range(7)
_IN_ORDER = -1


class EditTable(NamedTuple):
    """Trees as the arguments of `draw`. The first nodes are their roots, with a row of `steps` for each."""

    steps: npt.NDArray[np.int64]  # the step's index, and its number in the transform
    nodes: npt.NDArray[np.float64]
    amounts: npt.NDArray[np.float64]
    most_actions: int
    most_arguments: int
    most_pending: int

    @classmethod
    def of(cls, trees: Sequence[Tree], steps: Sequence[tuple[int, int]]) -> "EditTable":
        queue = [(tree, 1.0) for tree in trees]
        nodes: list[tuple[float, ...]] = []
        amounts: list[Amount] = []
        for tree, weight in queue:  # which grows, breadth first, so that a group's members lie together
            if isinstance(tree, Edit):
                nodes.append((tree.kernel, len(amounts), len(tree.arguments), 1, 0, 0, weight))
                amounts += [each if isinstance(each, Amount) else Amount(each, each) for each in tree.arguments]
            else:
                picks = _IN_ORDER if tree.picks is None else tree.picks
                nodes.append((0, len(queue), len(tree.members), tree.probability, picks, tree.repeats, weight))
                queue += zip(tree.members, tree.weights or [1.0] * len(tree.members), strict=True)
        return cls(
            np.array(steps, np.int64),
            np.array(nodes, np.float64),
            np.array(amounts, np.float64).reshape(-1, len(Amount._fields)),
            sum(map(_most_actions, trees)),
            max((len(tree.arguments) for tree, _ in queue if isinstance(tree, Edit)), default=0),
            max(map(_most_pending, trees)),
        )


def _most_actions(tree: Tree) -> int:
    if isinstance(tree, Edit):
        return 1
    counts = [_most_actions(member) for member in tree.members]
    return sum(counts) if tree.picks is None else tree.picks * max(counts)


def _most_pending(tree: Tree) -> int:
    if isinstance(tree, Edit):
        return 1
    return (tree.picks or len(tree.members)) + max(map(_most_pending, tree.members), default=1)


@jit(error_model="numpy")  # too brief to be worth passing the GIL around
def draw(
    seeds: Hashes,
    steps: npt.NDArray[np.int64],
    nodes: npt.NDArray[np.float64],
    amounts: npt.NDArray[np.float64],
    most_actions: int,
    most_arguments: int,
    most_pending: int,
) -> Actions:
    """What happens to each sample, in order. The other arguments are an EditTable."""
    actions = np.zeros((len(seeds), most_actions, ARGUMENTS + most_arguments))
    pending = np.empty(most_pending, np.int64)  # a stack of nodes
    for sample in range(len(seeds)):
        done = 0
        for root in range(len(steps)):
            step_key = scramble(np.uint64(steps[root, 1]), seeds[sample])
            pending[0], size, visits = root, 1, 0
            while size:
                size, visits = size - 1, visits + 1
                node, key = pending[size], scramble(np.uint64(visits), step_key)
                first, count = int(nodes[node, _FIRST]), int(nodes[node, _COUNT])
                if nodes[node, _KERNEL]:
                    actions[sample, done, KERNEL], actions[sample, done, STEP] = nodes[node, _KERNEL], steps[root, 0]
                    for at in range(count):
                        actions[sample, done, ARGUMENTS + at] = _amount(amounts, first + at, key, 3 * at)
                    done += 1
                elif uniform(key, 0) < nodes[node, _PROBABILITY]:
                    size = _push_members(nodes, node, key, pending, size)
    return actions


@inline(error_model="numpy")
def _amount(amounts: npt.NDArray[np.float64], row: int, key: np.uint64, number: int) -> float:
    low, high, mean, deviation = amounts[row, 0], amounts[row, 1], amounts[row, 2], amounts[row, 3]
    value = low
    if deviation:
        radius = math.sqrt(-2 * math.log(1 - uniform(key, number)))
        value = min(max(mean + deviation * radius * math.cos(2 * math.pi * uniform(key, number + 1)), low), high)
    elif low != high:
        value += (high - low) * uniform(key, number)
    value *= amounts[row, 4]
    if amounts[row, 5]:
        value = np.trunc(value)
    if amounts[row, 6] and uniform(key, number + 2) < 0.5:
        value = -value
    return float(min(max(amounts[row, 7] + value, amounts[row, 8]), amounts[row, 9]))


@inner(error_model="numpy")
def _push_members(
    nodes: npt.NDArray[np.float64], group: int, key: np.uint64, pending: npt.NDArray[np.int64], size: int
) -> int:
    """Push those that run, with the first on top, and give the stack's new size."""
    first, count, picks = int(nodes[group, _FIRST]), int(nodes[group, _COUNT]), int(nodes[group, _PICKS])
    if picks == _IN_ORDER:
        for member in range(count):
            pending[size + count - 1 - member] = first + member
        return size + count
    weights, total = np.empty(count), 0.0
    for member in range(count):
        weights[member] = nodes[first + member, _WEIGHT]
        total += weights[member]
    for pick in range(picks):
        rest, picked = total * uniform(key, 1 + pick), 0
        for member in range(count):
            if weights[member] and rest >= 0:
                rest, picked = rest - weights[member], member
        pending[size + picks - 1 - pick] = first + picked
        if not nodes[group, _REPEATS]:
            total, weights[picked] = total - weights[picked], 0
    return size + picks
