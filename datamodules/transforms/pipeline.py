"""The stages that make one result of an image: all of a transform, or one of its views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from datamodules.kernel import boxes
from datamodules.kernel.passes import Pass
from datamodules.kernel.picture import Picture, Size
from datamodules.kernel.steps import Form, Output, fixed_size, without_needless_fills
from datamodules.system.hashing import digest
from datamodules.table.fields import IMAGE, Kind
from datamodules.transforms.albumentations import Albumentations
from datamodules.transforms.fusing import lower
from datamodules.transforms.kinds import partners
from datamodules.transforms.lowering import State
from datamodules.transforms.registry import (
    Transform,
    is_albumentations,
    leaves,
    name_of,
    op_of,
)
from datamodules.transforms.stages import Fused, Images, Kinds, Unfused, to_tensor

NumberedSteps = Sequence[tuple[int, Transform]]  # with the seed, a step's number decides its random draws


@dataclass(frozen=True)
class Pipeline:
    """`head` starts from decoded pixels, `rest` takes what it gives, and `joint` takes all the fields at the end."""

    steps: NumberedSteps
    kinds: Kinds
    head: Fused
    rest: tuple[Fused | Unfused, ...] = ()
    joint: Albumentations | None = None
    fuse: bool = True
    is_view: bool = False
    stops_at_bytes: bool = False

    @classmethod
    def compile(
        cls, steps: NumberedSteps, kinds: Kinds, takes: Form, ignore_index: int, fuse: bool, is_view: bool
    ) -> "Pipeline":
        """`kinds` are those of the fields that it moves. Unless told to `fuse`, it runs every step unchanged."""
        last = steps[-1][1] if steps and is_albumentations(steps[-1][1]) else None
        head, *rest = _stages(steps if last is None else steps[:-1], takes, ignore_index, fuse, is_view)
        assert isinstance(head, Fused)
        joint = None if last is None else Albumentations(last, kinds, ignore_index)
        return cls(tuple(steps), kinds, head, tuple(rest), joint, fuse, is_view)

    def apply_rest(self, images: Images, seed: int) -> Images:
        for stage in self.rest:
            images = stage.run(images, self.kinds, seed)
        images = {name: self._finished(name, value) for name, value in images.items()}
        if self.joint is not None:
            images = self.joint(images, digest(seed, self.steps[-1][0]) if self.is_view else seed)
        return {name: value.finished() if self.kinds[name].follows else value for name, value in images.items()}

    def __call__(self, image: Any, seed: int) -> Any:
        """Transform an image that is an object already."""
        pipeline = self if isinstance(image, Image.Image) else self.for_tensors
        return pipeline.apply_rest(pipeline.head.run({IMAGE: image}, self.kinds, seed), seed)[IMAGE]

    @cached_property
    def for_tensors(self) -> "Pipeline":
        pipeline = Pipeline.compile(self.steps, {IMAGE: Kind.IMAGE}, Form.BYTES, 0, self.fuse, self.is_view)
        return pipeline.in_bytes() if self.stops_at_bytes else pipeline

    @cached_property
    def user_code(self) -> list[str]:
        """The names of the steps that the kernel does not do."""
        unfused = [stage.name for stage in self.rest if isinstance(stage, Unfused)]
        return [*unfused, name_of(self.joint)] if self.joint else unfused

    @cached_property
    def fills_batches(self) -> bool:
        """Whether the kernel's output is the final tensor."""
        return not self.user_code and self.head.output.form is not Form.PIL

    @property
    def edits_floats(self) -> bool:
        return any(step.edits_floats for step in self.head.steps)

    @cached_property
    def fixed_size(self) -> Size | None:
        """The size after the kernel's last step, if it is the same for all images."""
        return fixed_size([step for stage in self._fused for step in stage.steps])

    @property
    def normalize(self) -> Any:
        """The last step that normalises, which a preview undoes."""
        return next(
            (step for step in reversed(list(leaves([each for _, each in self.steps]))) if op_of(step).normalizes), None
        )

    def in_bytes(self) -> "Pipeline":
        """This pipeline stopping short of its conversions to floats, for the images on which it is fully fused."""
        if self.user_code:
            return replace(self, stops_at_bytes=True)
        head = self.head
        as_bytes = {kind: replace(each, output=_as_bytes(each.output)) for kind, each in head.partners.items()}
        return replace(self, head=replace(head, output=_as_bytes(head.output), partners=as_bytes), stops_at_bytes=True)

    def output(self, kind: Kind) -> Output:
        """What the head makes of a field."""
        return self.head.passes[kind][-1].output

    def warm_up(self) -> None:
        """Compile, or load from Numba's cache, every form of the kernel that the stages call."""
        for stage in self._fused:
            stage.draw(np.empty((0, 2), np.int64), np.empty(0, np.uint64))
            for kind in self.pixel_kinds.values():
                for each in stage.passes[kind]:
                    each.warm_up()
        if Kind.OBJECTS in self.kinds.values():
            boxes.warm_up()
        for kind in self.pixel_kinds.values():
            if kind is not Kind.IMAGE:
                Pass((), self.head.partners[kind].output).warm_up()

    @property
    def pixel_kinds(self) -> Kinds:
        """Those of the fields that the kernel makes."""
        return {name: kind for name, kind in self.kinds.items() if kind.is_pixels}

    @property
    def _fused(self) -> list[Fused]:
        return [stage for stage in (self.head, *self.rest) if isinstance(stage, Fused)]

    def _finished(self, name: str, value: Any) -> Any:
        if not isinstance(value, Picture):
            return value
        return to_tensor(value, Pass((), self.head.partners[self.kinds[name]].output))


def _as_bytes(output: Output) -> Output:
    return replace(output, form=Form.BYTES, scale=(1.0,), shift=(0.0,)) if output.form is Form.FLOATS else output


def _stages(steps: NumberedSteps, takes: Form, ignore_index: int, fuse: bool, is_view: bool) -> list[Fused | Unfused]:
    """Runs of transforms that the kernel knows, between those that run unchanged. The first is a run, maybe empty."""
    rules = partners(ignore_index)
    stages: list[Fused | Unfused] = [Fused(takes, (), Output(takes), partners=rules)]
    output: Output | None = Output(takes) if fuse else None  # None once the kernel cannot read the image
    marked = stored = False
    for number, transform in steps:
        unfused = Unfused(transform, number, marked, rules, is_view)
        if output is not None and (lowered := lower(transform, State(output, marked, stored))):
            run = stages.pop() if isinstance(stages[-1], Fused) else Fused(output.form, (), output, partners=rules)
            assert isinstance(run, Fused)
            own = without_needless_fills([*run.steps, *(replace(step, number=number) for step in lowered.steps)])
            stages.append(replace(run, steps=own, output=lowered.output, originals=(*run.originals, unfused)))
            output, stored = lowered.output, any(step.edits_floats for step in own)
        else:
            stages.append(unfused)
            # The kernel reads bytes only, so it takes over again only if the step leaves bytes.
            retypes = any(op_of(step).retypes for step in leaves(transform))
            output = None if output is None or output.form is Form.FLOATS or retypes else Output(output.form)
        if (marks := op_of(transform).marks) is not None:
            marked = marks
    return [
        replace(stage, is_last_move=not any(later.moves for later in stages[at:]))
        if isinstance(stage, Fused)
        else stage
        for at, stage in enumerate(stages, start=1)
    ]
