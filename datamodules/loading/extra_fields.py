"""What a batch may say about its own making, such as the sizes and crops that SDXL is conditioned on."""

from collections.abc import Collection

import numpy as np
import numpy.typing as npt

from datamodules.errors import OptionError
from datamodules.kernel.edits import Kernel
from datamodules.kernel.geometry import ACROSS, DOWN, HEIGHT, LEFT, RESIZES, TOP, WIDTH, Move, Windows
from datamodules.system.hashing import Hashes
from datamodules.table.columns import Rows
from datamodules.table.fields import Kind
from datamodules.transforms.program import Program

ORIGINAL_SIZE, CROP_TOP_LEFT, FLIPPED, INDEX = "original_size", "crop_top_left", "flipped", "index"


def check_program(names: Collection[str], program: Program) -> None:
    """A crop is known only where the kernel makes all of it, by resizes, windows and flips."""
    if program.mosaic and ORIGINAL_SIZE in names:
        raise OptionError("A Mosaic has no one original_size. Take that out of extra_fields.")
    if not (wanted := [name for name in (CROP_TOP_LEFT, FLIPPED) if name in names]):
        return
    pipeline = program.pipelines[0]
    obstacles = {
        "fuse=False": not pipeline.fuse,
        "Views": program.has_views,
        "a Mosaic": program.mosaic,
        "boxes or a scaled partner": not {Kind.OBJECTS, Kind.SCALED}.isdisjoint(program.kinds.values()),
        "a step that turns or warps": any(
            step.move is Move.ZOOM or Kernel.WARP in step.kernels for step in pipeline.head.steps
        ),
        f"geometry that comes with or after {', '.join(pipeline.user_code)}, which is not fused": pipeline.joint
        or any(stage.moves for stage in pipeline.rest),
    }
    if obstacle := next((name for name, applies in obstacles.items() if applies), None):
        raise OptionError(
            f"{wanted[0]} cannot be told with {obstacle}. Start the transform with torchvision's resizes, crops and "
            "flips, or take that field out of extra_fields."
        )


def geometry_fields(
    names: Collection[str], program: Program, originals: Rows, seeds: Hashes
) -> dict[str, npt.NDArray[np.int64 | np.bool_]]:
    fields: dict[str, npt.NDArray[np.int64 | np.bool_]] = {ORIGINAL_SIZE: originals}
    if CROP_TOP_LEFT in names or FLIPPED in names:
        corners, mirrored = _corners(originals, program.pipelines[0].head.draw(originals, seeds).windows)
        fields |= {CROP_TOP_LEFT: corners, FLIPPED: mirrored[:, 1].copy()}
    return {name: values for name, values in fields.items() if name in names}


def _corners(originals: Rows, windows: Windows) -> tuple[Rows, npt.NDArray[np.bool_]]:
    """Where each result starts in its whole image, resized and mirrored as it is, and whether each axis is mirrored."""
    size, whole = originals, originals.astype(np.float64)
    corners, mirrored = np.zeros(whole.shape), np.zeros(whole.shape, bool)
    for step in windows.swapaxes(0, 1):
        scale = np.where(step[:, [RESIZES]], step[:, [HEIGHT, WIDTH]] / size, 1)
        size, whole, corners = step[:, [HEIGHT, WIDTH]], whole * scale, corners * scale + step[:, [TOP, LEFT]]
        backwards = step[:, [DOWN, ACROSS]] < 0
        corners, mirrored = np.where(backwards, whole - corners - 1, corners), mirrored ^ backwards
    return corners.round().astype(np.int64), mirrored
