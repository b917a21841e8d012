"""MixUp, in place."""

import numpy as np

from datamodules.kernel.store import Floats
from datamodules.system.jit import jit

_BLOCK = 4096  # values of each image at a time, so that the one before is still in the CPU's nearest cache


@jit(nogil=True)
def mix_with_previous(images: Floats, share: float) -> None:
    """Each row keeps its `share`, and takes the rest from what the row before it was. The first follows the last."""
    count, size = images.shape
    own, other = np.float32(share), np.float32(1 - share)
    previous = np.empty(_BLOCK, np.float32)
    for start in range(0, size, _BLOCK):
        length = min(_BLOCK, size - start)
        for at in range(length):
            previous[at] = images[count - 1, np.uint64(start + at)]
        for row in range(count):
            for at in range(length):
                value = images[row, np.uint64(start + at)]
                images[row, np.uint64(start + at)] = own * value + other * previous[at]
                previous[at] = value
