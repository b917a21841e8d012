"""Work on one sample's boxes, which would take NumPy a dozen calls for each step."""

import numpy as np
import numpy.typing as npt

from datamodules.kernel.picture import Box
from datamodules.system.hashing import scramble, uniform
from datamodules.system.jit import jit

Floats = npt.NDArray[np.float64]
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
    """SSD's crop, as torchvision's RandomIoUCrop draws it: top, left, height and width, or zeros for none.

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


@jit()
def move_boxes(boxes: Floats, matrix: Floats, height: int, width: int) -> Floats:
    """The box round each one's corners under the matrix, clipped to the frame."""
    moved = np.empty((len(boxes), 4))
    for at in range(len(boxes)):
        left, top, right, bottom = float(width), float(height), 0.0, 0.0
        for corner in range(4):
            x, y = boxes[at, 2 * (corner % 2)], boxes[at, 1 + 2 * (corner // 2)]
            depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2]
            across = (matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]) / depth
            down = (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]) / depth
            left, top, right, bottom = min(left, across), min(top, down), max(right, across), max(bottom, down)
        moved[at, 0], moved[at, 1] = max(left, 0.0), max(top, 0.0)
        moved[at, 2], moved[at, 3] = min(right, width), min(bottom, height)
    return moved


@jit()
def large_enough(boxes: Floats, side: float, area: float) -> tuple[npt.NDArray[np.bool_], bool]:
    """Which are, and whether all are."""
    kept, count = np.empty(len(boxes), np.bool_), 0
    for at in range(len(boxes)):
        width, height = boxes[at, 2] - boxes[at, 0], boxes[at, 3] - boxes[at, 1]
        kept[at] = min(width, height) >= side and width * height >= area
        count += kept[at]
    return kept, count == len(boxes)


def warm_up() -> None:
    """Compile, or load from Numba's cache, before threads or processes each do so."""
    large_enough(move_boxes(np.empty((0, 4)), np.eye(3), 1, 1), 0.0, 0.0)
