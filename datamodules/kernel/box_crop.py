"""The crop of SSD, as torchvision's RandomIoUCrop draws it."""

import numpy as np
import numpy.typing as npt

from datamodules.kernel.picture import Box
from datamodules.system.hashing import scramble, uniform
from datamodules.system.jit import jit

_MOST_ROUNDS = 50  # torchvision would go on for ever if no crop can suit


@jit()
def crop_by_boxes(
    boxes: npt.NDArray[np.float64],
    height: int,
    width: int,
    arguments: npt.NDArray[np.float64],
    number: int,
    seed: np.uint64,
) -> Box:
    """Top, left, height and width; all zero to leave the image as it is.

    The arguments are the least and most scale, the least and most aspect ratio, the trials, the probability, and then
    the overlaps to choose from.
    """
    least, most, narrowest, widest = arguments[0], arguments[1], arguments[2], arguments[3]
    step_key, overlaps = scramble(np.uint64(number), seed), arguments[6:]
    for attempt in range(_MOST_ROUNDS if len(boxes) and uniform(step_key, 0) < arguments[5] else 0):
        key = scramble(np.uint64(1 + attempt), step_key)
        wanted = overlaps[int(uniform(key, 0) * len(overlaps))]
        if wanted >= 1:
            break
        for trial in range(int(arguments[4])):
            columns = int(width * (least + (most - least) * uniform(key, 4 * trial + 1)))
            rows = int(height * (least + (most - least) * uniform(key, 4 * trial + 2)))
            if rows < 1 or columns < 1 or not narrowest <= columns / rows <= widest:
                continue
            left, top = (
                int((width - columns) * uniform(key, 4 * trial + 3)),
                int((height - rows) * uniform(key, 4 * trial + 4)),
            )
            for at in range(len(boxes)):
                x0, y0, x1, y1 = boxes[at, 0], boxes[at, 1], boxes[at, 2], boxes[at, 3]
                if left < (x0 + x1) / 2 < left + columns and top < (y0 + y1) / 2 < top + rows:
                    shared = (min(x1, left + columns) - max(x0, left)) * (min(y1, top + rows) - max(y0, top))
                    if shared >= wanted * ((x1 - x0) * (y1 - y0) + rows * columns - shared):
                        return top, left, rows, columns
    return 0, 0, 0, 0
