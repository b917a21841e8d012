"""A transform, compiled once for the fields of a split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from datamodules.errors import OptionError
from datamodules.kernel.picture import Size
from datamodules.kernel.steps import Form
from datamodules.table.fields import IMAGE, OBJECTS, Kind
from datamodules.table.samples import SampleViews
from datamodules.transforms.letterbox import Mosaic
from datamodules.transforms.pipeline import Pipeline
from datamodules.transforms.registry import (
    Effect,
    Transform,
    first_view,
    flatten,
    is_albumentations,
    leaves,
    may_move,
    name_of,
    op_of,
    views_of,
)
from datamodules.transforms.stages import Kinds
from datamodules.transforms.views import Views

_NUMBERS_PER_VIEW = 1 << 16


@dataclass(frozen=True)
class Program:
    """If it `has_views`, there is a pipeline for each and its result is a list. Otherwise there is one.

    With a `mosaic`, the pipelines start from its canvas.
    """

    transforms: tuple[Transform, ...]
    kinds: Kinds
    pipelines: tuple[Pipeline, ...]
    has_views: bool = False
    mosaic: Mosaic | None = None

    @classmethod
    def compile(
        cls,
        transform: Any,
        kinds: Kinds | None = None,
        *,
        takes: Form = Form.PIL,
        ignore_index: int = 255,
        lead: Transform | None = None,
        fuse: bool = True,
    ) -> "Program":
        """`kinds` are those of the fields in the image's frame. `lead` is a step that comes before the transform."""
        kinds = {IMAGE: Kind.IMAGE, **(kinds or {})}
        pixels = {name: kind for name, kind in kinds.items() if kind.is_pixels or kind.follows}
        unwrap = fuse or len(pixels) > 1  # partners can follow only the steps within a wrapper
        views = views_of(transform)
        shared, own = views or (transform, [None])
        # Steps are numbered from the transform's first, so that a lead does not change what they draw. Those before
        # the views have the same numbers in each, and so the same draws.
        first = list(enumerate((*flatten(lead), *flatten(shared, unwrap)), start=int(lead is None)))
        mosaic = first[0][1] if first and isinstance(first[0][1], Mosaic) else None
        if mosaic and not fuse:
            first = first[1:]
        if views and Kind.OBJECTS in kinds.values():
            raise OptionError("Views cannot share one set of boxes. Make them in train_sample_transform.")
        if mosaic and set(pixels) - {IMAGE, OBJECTS}:
            raise OptionError("Mosaic joins images and their objects, but no masks, maps or other images.")
        pipelines = []
        for view, each in enumerate(own, start=1):
            steps = [*first, *enumerate(flatten(each, unwrap), start=view * _NUMBERS_PER_VIEW)]
            after_mosaic = steps[1:] if mosaic and fuse else steps
            _check([step for _, step in after_mosaic], kinds)
            pipelines.append(Pipeline.compile(steps, pixels, takes, ignore_index, fuse, views is not None))
        return cls((*flatten(lead), *flatten(transform)), pixels, tuple(pipelines), views is not None, mosaic)

    def __call__(self, image: Any, seed: int) -> Any:
        """Transform an image that is an object already."""
        return self.result([pipeline(image, seed) for pipeline in self.pipelines])

    def result(self, views: list[Any]) -> Any:
        """What the user gets, of a value for each pipeline."""
        return SampleViews(views) if self.has_views else views[0]

    @cached_property
    def for_tensors(self) -> "Program":
        return replace(self, pipelines=tuple(each.for_tensors for each in self.pipelines))

    @cached_property
    def moves(self) -> bool:
        return may_move(self.transforms)

    @cached_property
    def user_code(self) -> list[str]:
        """The names of the steps that the kernel does not do."""
        return [name for each in self.pipelines for name in each.user_code]

    @cached_property
    def fills_batches(self) -> bool:
        """Whether the kernel's output is the final tensor."""
        return all(each.fills_batches for each in self.pipelines)

    @cached_property
    def fixed_sizes(self) -> list[Size] | None:
        """Each pipeline's, if all have one."""
        sizes = [each.fixed_size for each in self.pipelines if each.fixed_size]
        return sizes if len(sizes) == len(self.pipelines) else None

    def in_bytes(self) -> "Program":
        return replace(self, pipelines=tuple(each.in_bytes() for each in self.pipelines))


def _check(transforms: Sequence[Transform], kinds: Kinds) -> None:
    for number, step in enumerate(transforms, start=1):
        if not callable(step):
            raise OptionError(f"A transform must be callable, but {step!r} is not. Is _target_ missing?")
        if isinstance(step, Views):
            raise OptionError(
                "Views must be the last step. Put later steps in each view, or in train_sample_transform."
            )
        if is_albumentations(step) and number < len(transforms):
            raise OptionError("Put all the Albumentations steps in one albumentations.Compose, as the last step.")
    if any(isinstance(step, Mosaic) for step in leaves(transforms)):
        raise OptionError(
            "Mosaic must be the first step, outside any container, and takes no buckets. It has its own p."
        )
    coordinates = {name: kind for name, kind in kinds.items() if kind.is_coordinates}
    if coordinates and may_move(transforms):
        raise left_behind(coordinates, transforms)
    if sum(kind.is_pixels or kind.follows for kind in kinds.values()) > 1:
        for step in leaves([each for each in transforms if not is_albumentations(each)]):
            if name_of(step) == "ConvertBoundingBoxFormat":
                raise OptionError("Leave ConvertBoundingBoxFormat out: target_format decides the form of the boxes.")
            if op_of(step).effect in (Effect.MIXED, Effect.UNKNOWN):
                raise OptionError(
                    f"{name_of(step)} is not known to change only geometry or only colour, so it could misalign "
                    "the pair, or the boxes. Write it as torchvision's own steps. Or apply it to the whole sample in "
                    "train_sample_transform or eval_sample_transform, which get what the rest of the transform gives."
                )


def left_behind(coordinates: Mapping[Any, Kind], transforms: Any) -> OptionError:
    """If none of the transforms may move pixels, it is collation that does."""
    mover = next((name_of(step) for step in leaves(transforms) if may_move(step)), "collation")
    name, kind = next(iter(coordinates.items()))
    as_values = ", ".join(f'"{each}": "value"' for each in coordinates)
    return OptionError(
        f"The field {name!r} may hold {kind.value} on the image, which would stay behind if {mover} moves its pixels. "
        'Boxes follow once they have a format, as in columns={"boxes": "bbox"}, box_format="xywh". Otherwise, '
        "give a train_transform that only converts or recolours, with no image_size or buckets, and move both in "
        "train_sample_transform and eval_sample_transform. If the field need not move, say so with "
        f"kinds={{{as_values}}}."
    )


def form_taken_by(transform: Any) -> Form:
    """The form in which a transform expects to get pixels that come as an array."""
    steps = list(flatten(first_view(transform)))
    ops = [op_of(step) for step in steps]
    wants_pil = any(op.takes_pil for op in ops) and not ops[0].gives_pil
    return Form.PIL if wants_pil or any(map(is_albumentations, steps)) else Form.BYTES
