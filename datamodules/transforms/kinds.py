"""How geometry applies to each kind of field that lies on an image. Colour steps reach the image alone."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from torchvision.transforms import InterpolationMode

from datamodules.decode.masks import as_colour
from datamodules.kernel.edits import Edit, Kernel
from datamodules.kernel.filters import Filter
from datamodules.kernel.steps import Form, Output, Step
from datamodules.table.fields import Kind


@dataclass(frozen=True)
class Partner:
    """A kind of pixels. If it has a `fill`, its values are ids, which are neither blended nor padded as colours are."""

    output: Output
    fill: tuple[int, int, int] | None = None

    def fused(self, step: Step) -> Step:
        """What the kernel does to this kind, where it does `step` to the image."""
        if not step.moves:
            return Step()
        if step.edit:
            return Step(edit=Edit(Kernel.WARP), fill=self.fill)  # so that the other actions are passed over
        return replace(step, filters=(Filter.NEAREST,), fill=step.fill and self.fill) if self.fill else step

    def unfused(self, step: Any) -> Any:
        """The same for one of torchvision's v2 transforms."""
        twin = copy.deepcopy(step)
        if self.fill and hasattr(twin, "interpolation"):
            twin.interpolation = InterpolationMode.NEAREST
        if self.fill and hasattr(twin, "fill"):
            vars(twin).update(fill=self.fill, _fill={"others": list(self.fill)})
        return twin


def partners(ignore_index: int) -> dict[Kind, Partner]:
    return {
        Kind.GUIDE: Partner(Output(Form.FLOATS, scale=(1 / 255,))),
        Kind.MASK: Partner(Output(Form.IDS), as_colour(ignore_index)),
    }
