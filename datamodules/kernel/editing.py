"""A pass with edits, in one call: resample into planes that stay in the CPU's cache, edit those, and store them.

Kernels are called through their addresses, so that a recipe compiles only those that it uses.
"""

from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
from numba import types

from datamodules.kernel import blur, colour, noise, warp
from datamodules.kernel.bits import Bytes
from datamodules.kernel.edits import ARGUMENTS, KERNEL, STEP, Actions, Kernel
from datamodules.kernel.geometry import Indices, Windows
from datamodules.kernel.resample import CHANNELS, render
from datamodules.kernel.simd import finish_streaming
from datamodules.kernel.store import MIX, Array, Floats, image_shape, mix, store_run
from datamodules.system.jit import address_of, caller, inline, jit

Addresses = npt.NDArray[np.intp]  # by step and Kernel; 0 where an action is not this pass's to do

_FUNCTIONS: dict[Kernel, Any] = {
    Kernel.BRIGHTNESS: colour.brightness,
    Kernel.CONTRAST: colour.contrast,
    Kernel.SATURATION: colour.saturation,
    Kernel.HUE: colour.hue,
    Kernel.SHARPNESS: colour.sharpness,
    Kernel.SOLARIZE: colour.solarize,
    Kernel.SOLARIZE_ADD: colour.solarize_add,
    Kernel.POSTERIZE: colour.posterize,
    Kernel.AUTOCONTRAST: colour.autocontrast,
    Kernel.EQUALIZE: colour.equalize,
    Kernel.PERMUTE: colour.permute,
    Kernel.GAUSSIAN_BLUR: blur.gaussian_blur,
    Kernel.BOX_BLURS: blur.box_blurs,
    Kernel.WARP: warp.warp,
    Kernel.ERASE: noise.erase,
    Kernel.NOISE: noise.add_noise,
    Kernel.NORMALIZE: noise.normalize,
}
FOR_FLOATS = frozenset({Kernel.ERASE, Kernel.NOISE, Kernel.NORMALIZE})

_ON_BYTES, _ON_FLOATS = (types.uint8[:, :, ::1], types.float64[::1]), (types.float32[:, :, :], types.float64[::1])
_call_on_bytes, _call_on_floats = caller(_ON_BYTES), caller(_ON_FLOATS)


@cache  # and not kept with a pass, which may go to another process
def addresses(kernels: tuple[frozenset[Kernel], ...], on_floats: bool) -> Addresses:
    """Compile, or load, the kernels of each step."""
    table = np.zeros((len(kernels), max(Kernel) + 1), np.intp)
    for step, own in enumerate(kernels):
        for kernel in own:
            table[step, kernel] = address_of(_FUNCTIONS[kernel], _ON_FLOATS if on_floats else _ON_BYTES)
    return table


@jit(nogil=True, error_model="numpy")
def render_edited(
    windows: Windows,
    blends: bool,
    before: Floats,
    channels: int,
    actions: Actions,
    kernels: Addresses,
    after: Floats,
    memory: Bytes,
    layouts: Indices,
    slots: Indices,
    out: Array,
    interleaved: bool,
) -> None:
    """As `render`. The edits get so many `channels`, or with 0 the picture's, in the colours `before`."""
    shape = image_shape(out, interleaved)
    _, height, width = shape
    area, flat = height * width, out.reshape(-1)
    levels, first = np.empty(3 * area, np.uint8), np.zeros(1, np.int64)
    for index in range(len(layouts)):
        if not 0 <= slots[index] < len(out):
            raise ValueError("the picture does not fit its place in the batch")
        depth = channels or layouts[index, CHANNELS]
        image = levels[: depth * area].reshape(1, depth, height, width)
        render(windows[index : index + 1], blends, before, memory, layouts[index : index + 1], first, image, False)
        for number in range(actions.shape[1]):
            address = _address(kernels, actions, index, number)
            if address:
                _call_on_bytes(address, image[0], actions[index, number, ARGUMENTS:])
        if depth == 3 and after[MIX, 0]:
            planes = np.empty(3 * area, np.float32)
            for at in range(3 * area):
                planes[at] = levels[at]
            mix(planes, area, after)
            store_run(planes, 0, area, after, flat, shape, interleaved, slots[index], 0)
        else:
            store_run(levels, area if depth == 3 else 0, area, after, flat, shape, interleaved, slots[index], 0)
    finish_streaming()


@jit(nogil=True)
def edit_floats(actions: Actions, kernels: Addresses, slots: Indices, out: Floats) -> None:
    """Do the actions of picture `i` to `out[slots[i]]`, which is C×H×W in any layout."""
    for index in range(len(slots)):
        for number in range(actions.shape[1]):
            address = _address(kernels, actions, index, number)
            if address:
                _call_on_floats(address, out[slots[index]], actions[index, number, ARGUMENTS:])


@jit()
def has_work(actions: Actions, kernels: Addresses) -> bool:
    """To ask before letting go of the GIL, which may take long to get back."""
    for index in range(len(actions)):
        for number in range(actions.shape[1]):
            if _address(kernels, actions, index, number):
                return True
    return False


@inline()
def _address(kernels: Addresses, actions: Actions, index: int, number: int) -> int:
    step = int(actions[index, number, STEP])
    address: int = kernels[step, int(actions[index, number, KERNEL])] if step < len(kernels) else 0
    return address
