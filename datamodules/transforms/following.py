"""Drawing a run of fused steps for one sample whose followers have a say, and moving those."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from datamodules.kernel.boxes import crop_by_boxes
from datamodules.kernel.geometry import HEIGHT, LEFT, PADDING, TOP, WIDTH, Move, Padding
from datamodules.kernel.picture import Size
from datamodules.kernel.steps import Drawer, Parameters, Step
from datamodules.transforms.motions import Follower, motions
from datamodules.transforms.shapes import Shapes

Followers = Mapping[str, Follower]
_OF_ANY_SIZE = (Move.RANDOM_AREA, Move.CROP_BY_BOXES, Move.ZOOM_OUT)
_CROPS_AND_PADS = (*_OF_ANY_SIZE, Move.CENTER_CROP, Move.RANDOM_CROP, Move.PAD, Move.PAD_TO_FIT)


def follow(
    steps: Sequence[Step], draw: Drawer, size: Size, seed: int, followers: Followers
) -> tuple[Parameters, dict[str, Follower]]:
    """The parameters for an image of this size, and its followers after all the steps."""
    moved, now = dict(followers), size
    objects = next((name for name, each in moved.items() if isinstance(each, Shapes)), "")
    grid = math.lcm(*(each.grid for each in moved.values()))
    given: dict[int, Sequence[int]] = {}
    parameters = draw.one(size, seed)
    for index, step in enumerate(steps):
        if isinstance(shapes := moved.get(objects), Shapes):
            if step.least_box:
                moved[objects] = shapes.without_small(*step.least_box)
            elif step.move is Move.CROP_BY_BOXES:
                crop = crop_by_boxes(shapes.boxes, *now, np.array(step.arguments), step.number, np.uint64(seed))
                if any(crop):
                    moved[objects], given[index] = shapes.centred_in(*crop), (*crop, Padding.CONSTANT)
                    parameters = draw.one(size, seed, given)
        if grid > 1 and step.move in _CROPS_AND_PADS:
            window = parameters.windows[0, index, [TOP, LEFT, HEIGHT, WIDTH, PADDING]]
            window[:2] -= window[:2] % grid
            if step.move in _OF_ANY_SIZE:
                window[2:4] = np.maximum(grid, window[2:4] - window[2:4] % grid)
            given[index] = window.tolist()
            parameters = draw.one(size, seed, given)
        if step.moves:
            for motion in motions(steps, index, now, parameters):
                moved, now = {name: each.moved(motion) for name, each in moved.items()}, motion.size
    return parameters, moved
