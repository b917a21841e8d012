"""A transform, compiled once for the fields of a split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from datamodules.errors import OptionError
from datamodules.kernel.geometry import Indices, Windows
from datamodules.kernel.passes import Form, Output, Pass, fixed_size
from datamodules.kernel.picture import Picture, Size
from datamodules.system.hashing import Hashes
from datamodules.table.fields import IMAGE, Kind
from datamodules.transforms.albumentations import Albumentations
from datamodules.transforms.kinds import partners
from datamodules.transforms.lowering import State
from datamodules.transforms.registry import (
    Effect,
    Transform,
    flatten,
    is_albumentations,
    leaves,
    lower,
    may_move,
    name_of,
    op_of,
)
from datamodules.transforms.stages import Fused, Images, Kinds, Unfused, to_tensor


@dataclass(frozen=True)
class Program:
    """`head` starts from decoded pixels, `rest` takes what it gives, and `joint` takes all the fields at the end."""

    transforms: tuple[Transform, ...]
    kinds: Kinds
    head: Fused
    rest: tuple[Fused | Unfused, ...] = ()
    joint: Albumentations | None = None
    stops_at_bytes: bool = False

    @classmethod
    def compile(
        cls,
        transform: Any,
        kinds: Kinds | None = None,
        *,
        takes: Form = Form.PIL,
        ignore_index: int = 255,
        lead: Transform | None = None,
    ) -> "Program":
        """`kinds` are those of the fields in the image's frame. `lead` is a step that comes before the transform."""
        kinds = {IMAGE: Kind.IMAGE, **(kinds or {})}
        transforms = (*flatten(lead), *flatten(transform))
        _check(transforms, kinds)
        joint = transforms[-1] if transforms and is_albumentations(transforms[-1]) else None
        own = transforms if joint is None else transforms[:-1]
        # Steps are numbered from the transform's first, so that a lead does not change what they draw.
        head, *rest = _stages(own, int(lead is None), takes, ignore_index)
        assert isinstance(head, Fused)
        pixels = {name: kind for name, kind in kinds.items() if kind.is_pixels}
        last = None if joint is None else Albumentations(joint, pixels, ignore_index)
        return cls(transforms, pixels, head, tuple(rest), last)

    def draw(self, sizes: Indices, seeds: Hashes) -> Windows:
        """The head's parameters for images of these sizes: every crop, flip and resize, as numbers."""
        return self.head.draw(sizes, seeds)

    def apply(self, kind: Kind, picture: Picture, windows: Windows, passes: Sequence[Pass] | None = None) -> Any:
        """The head, on one field of one sample."""
        return self.head.apply(kind, picture, windows, passes)

    def apply_rest(self, images: Images, seed: int) -> Images:
        for stage in self.rest:
            images = stage.run(images, self.kinds, seed)
        images = {name: self._finished(name, value) for name, value in images.items()}
        return self.joint(images, seed) if self.joint else images

    def __call__(self, image: Any, seed: int) -> Any:
        """Transform an image that is an object already."""
        program = self if isinstance(image, Image.Image) else self.for_tensors
        return program.apply_rest(program.head.run({IMAGE: image}, self.kinds, seed), seed)[IMAGE]

    @cached_property
    def for_tensors(self) -> "Program":
        program = Program.compile(self.transforms, takes=Form.BYTES)
        return program.in_bytes() if self.stops_at_bytes else program

    @cached_property
    def moves(self) -> bool:
        return may_move(self.transforms)

    @cached_property
    def user_code(self) -> list[str]:
        """The names of the steps that the kernel does not do."""
        unfused = [name_of(stage.transform) for stage in self.rest if isinstance(stage, Unfused)]
        return [*unfused, name_of(self.joint)] if self.joint else unfused

    @cached_property
    def fills_batches(self) -> bool:
        """Whether the kernel's output is the final tensor."""
        return not self.user_code and self.head.output.form is not Form.PIL

    @cached_property
    def fixed_size(self) -> Size | None:
        """The size after the kernel's last step, if it is the same for all images."""
        return fixed_size([step for stage in self._fused for step in stage.steps])

    @property
    def normalize(self) -> Any:
        """The last step that normalises, which a preview undoes."""
        return next((step for step in reversed(list(leaves(self.transforms))) if op_of(step).normalizes), None)

    def in_bytes(self) -> "Program":
        """This program stopping short of its conversions to floats, for the images on which it is fully fused."""
        if self.user_code:
            return replace(self, stops_at_bytes=True)
        head = self.head
        as_bytes = {kind: replace(each, output=_as_bytes(each.output)) for kind, each in head.partners.items()}
        return replace(self, head=replace(head, output=_as_bytes(head.output), partners=as_bytes), stops_at_bytes=True)

    def output(self, kind: Kind) -> Output:
        """What the head makes of a field."""
        return self.head.passes[kind][-1].output

    def warm_up(self) -> None:
        """Compile, or load from Numba's cache, every form of the kernel that the program calls."""
        dot = Picture.of(np.zeros((1, 1, 3), np.uint8))
        empty = Fused(Form.PIL, (), Output())
        empty.draw(np.array([dot.size]), np.zeros(1, np.uint64))
        Pass()(dot, empty.draw_one(dot.size, 0))
        outputs = [self.head.partners[kind].output for kind in self.kinds.values() if kind is not Kind.IMAGE]
        for output in (*outputs, *(stage.output for stage in self._fused)):
            to_tensor(dot, Pass((), output))

    @property
    def _fused(self) -> list[Fused]:
        return [stage for stage in (self.head, *self.rest) if isinstance(stage, Fused)]

    def _finished(self, name: str, value: Any) -> Any:
        if not isinstance(value, Picture):
            return value
        return to_tensor(value, Pass((), self.head.partners[self.kinds[name]].output))


def _as_bytes(output: Output) -> Output:
    return replace(output, form=Form.BYTES, scale=(1.0,), shift=(0.0,)) if output.form is Form.FLOATS else output


def _check(transforms: Sequence[Transform], kinds: Kinds) -> None:
    for number, step in enumerate(transforms, start=1):
        if not callable(step):
            raise OptionError(f"A transform must be callable, but {step!r} is not. Is _target_ missing?")
        if is_albumentations(step) and number < len(transforms):
            raise OptionError("Put all the Albumentations steps in one albumentations.Compose, as the last step.")
    coordinates = {name: kind for name, kind in kinds.items() if kind.is_coordinates}
    if coordinates and may_move(transforms):
        raise left_behind(coordinates, transforms)
    if any(kind in (Kind.GUIDE, Kind.MASK) for kind in kinds.values()):
        for step in leaves([each for each in transforms if not is_albumentations(each)]):
            if op_of(step).effect in (Effect.MIXED, Effect.UNKNOWN):
                raise OptionError(
                    f"{name_of(step)} is not known to change only geometry or only colour, so it could misalign "
                    "the pair. Write it as torchvision's own steps. Or apply it to the whole sample in "
                    "train_sample_transform or eval_sample_transform, which get what the rest of the transform gives."
                )


def left_behind(coordinates: Mapping[Any, Kind], transforms: Any) -> OptionError:
    """If none of the transforms may move pixels, it is collation that does."""
    mover = next((name_of(step) for step in leaves(transforms) if may_move(step)), "collation")
    name, kind = next(iter(coordinates.items()))
    as_values = ", ".join(f'"{each}": "value"' for each in coordinates)
    return OptionError(
        f"The field {name!r} may hold {kind.value} on the image, which would stay behind if {mover} moves its pixels. "
        "Give a train_transform that only converts or recolours, with no image_size or buckets, and move both in "
        "train_sample_transform and eval_sample_transform. If the field need not move, say so with "
        f"kinds={{{as_values}}}."
    )


def _stages(transforms: Sequence[Transform], first: int, takes: Form, ignore_index: int) -> list[Fused | Unfused]:
    """Runs of transforms that the kernel knows, between those that run unchanged. The first is a run, maybe empty."""
    rules = partners(ignore_index)
    stages: list[Fused | Unfused] = [Fused(takes, (), Output(takes), partners=rules)]
    output: Output | None = Output(takes)  # None once the kernel cannot read the image
    marked = False
    for number, transform in enumerate(transforms, start=first):
        unfused = Unfused(transform, number, marked, rules)
        if output is not None and (lowered := lower(transform, State(output, marked))):
            run = stages.pop() if isinstance(stages[-1], Fused) else Fused(output.form, (), output, partners=rules)
            assert isinstance(run, Fused)
            steps = (*run.steps, *(replace(step, number=number) for step in lowered.steps))
            stages.append(replace(run, steps=steps, output=lowered.output, originals=(*run.originals, unfused)))
            output = lowered.output
        else:
            stages.append(unfused)
            # The kernel reads bytes only, so it takes over again only if the step leaves bytes.
            retypes = any(op_of(step).retypes for step in leaves(transform))
            output = None if output is None or output.form is Form.FLOATS or retypes else Output(output.form)
        marked = marked if (marks := op_of(transform).marks) is None else marks
    return [
        replace(stage, is_last_move=not any(later.moves for later in stages[at:]))
        if isinstance(stage, Fused)
        else stage
        for at, stage in enumerate(stages, start=1)
    ]


def form_taken_by(transform: Any) -> Form:
    """The form in which a transform expects to get pixels that come as an array."""
    steps = list(flatten(transform))
    ops = [op_of(step) for step in steps]
    wants_pil = any(op.takes_pil for op in ops) and not ops[0].gives_pil
    return Form.PIL if wants_pil or any(map(is_albumentations, steps)) else Form.BYTES
