"""The recipes of all the images in a sample, made from one transform."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from datamodules.errors import OptionError
from datamodules.kernel.filters import Filter
from datamodules.kernel.geometry import Op
from datamodules.kernel.passes import Form, Output, Step
from datamodules.kernel.picture import Size
from datamodules.table.fields import CONDITIONING, IMAGE, MASK
from datamodules.transforms.albumentations import Albumentations, is_albumentations
from datamodules.transforms.pairs import conditioning_recipe, mask_recipe
from datamodules.transforms.recipe import Part, Recipe, parse
from datamodules.transforms.recognise import flatten


@dataclass(frozen=True)
class Pipeline:
    """`joint`, if there is one, takes all the images at once, after their recipes."""

    recipes: dict[str, Recipe]
    joint: Callable[[dict[str, Any], int], dict[str, Any]] | None = None
    normalize: Any = None  # the transform's last Normalize step, which a preview undoes

    @classmethod
    def of(
        cls,
        transform: Any,
        fields: Collection[str],
        ignore_index: int = 255,
        takes: Form = Form.PIL,
        lead: Collection[Step] = (),
    ) -> "Pipeline":
        """`lead` is geometry that comes before the transform."""
        steps = list(flatten(transform))
        last = steps.pop() if steps and is_albumentations(steps[-1]) else None
        parts = parse(steps, takes)
        for part in parts:
            if is_albumentations(part.transform):
                raise OptionError("Put all the Albumentations steps in one albumentations.Compose, as the last step.")
            if not callable(part.transform):
                raise OptionError(f"A transform must be callable, but {part.transform!r} is not. Is _target_ missing?")
        if lead:
            parts.insert(0, Part(type(None), 0, tuple(lead), Output(takes)))
        recipes = {IMAGE: Recipe.of(parts, takes)}
        if CONDITIONING in fields:
            recipes[CONDITIONING] = conditioning_recipe(parts)
        if MASK in fields:
            recipes[MASK] = mask_recipe(parts, ignore_index)
        joint = None if last is None else Albumentations(last, fields, ignore_index)
        steps.extend(getattr(last, "transforms", ()))
        return cls(recipes, joint, next((each for each in reversed(steps) if type(each).__name__ == "Normalize"), None))

    @cached_property
    def user_code(self) -> list[str]:
        """The names of the steps that the kernel does not do."""
        steps = [*self.recipes[IMAGE].unchanged, *([self.joint] if self.joint else [])]
        return [getattr(step, "__name__", type(step).__name__) for step in steps]

    @cached_property
    def fills_batches(self) -> bool:
        """Whether the kernel's output is the final tensor."""
        return not self.user_code and self.recipes[IMAGE].head.output.form is not Form.PIL

    def go_on(self, images: dict[str, Any], seed: int) -> dict[str, Any]:
        """Do what follows the recipes' heads."""
        images = {field: self.recipes[field].go_on(image, seed) for field, image in images.items()}
        return self.joint(images, seed) if self.joint else images


def cover(size: Size) -> list[Step]:
    """Resize until `size` is covered, and crop the centre."""
    return [Step(Op.RESIZE_TO_COVER, size, filter=Filter.BILINEAR), Step(Op.CENTER_CROP, size)]
