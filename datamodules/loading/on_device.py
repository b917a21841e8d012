"""`normalize_on_device`: a quarter of the bytes to make, pin and copy. The loader finishes, so no hook is needed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from datamodules.errors import OptionError
from datamodules.kernel.steps import Form, Output
from datamodules.loading.items import field_named
from datamodules.loading.parts import Part
from datamodules.loading.samples import Samples
from datamodules.table.fields import IMAGE
from datamodules.transforms.program import Program


class Unfinished(NamedTuple):
    """Bytes in a batch, with what is left to do to them."""

    images: Any
    scale: tuple[float, ...]
    shift: tuple[float, ...]


def stopping_at_bytes(samples: Samples, collated_by_user: bool) -> tuple[Samples, dict[str, Output]]:
    """The samples without their conversions to floats, and those conversions by field."""
    fused = [_fused(part) for part in samples.parts.values()]
    if collated_by_user or samples.steps.names or None in fused:
        raise OptionError(
            "normalize_on_device needs a fully fused recipe, the default collation, and no code of yours."
        )
    outputs: dict[str, Output] = {}
    for pipeline in (each for program in filter(None, fused) for each in program.pipelines):
        if pipeline.edits_floats:
            raise OptionError(
                "normalize_on_device ships bytes, but the recipe erases or adds noise once they are floats. Do that "
                "before the conversion to floats, or leave normalize_on_device off."
            )
        for name, kind in pipeline.pixel_kinds.items():
            own, first = pipeline.output(kind), outputs.setdefault(name, pipeline.output(kind))
            if (own.form, own.scale, own.shift) != (first.form, first.scale, first.shift):
                raise OptionError(
                    f"normalize_on_device needs all the modules and views to normalise their {name} alike."
                )
    parts = {
        prefix: replace(part, programs=tuple(program.in_bytes() for program in part.programs))
        for prefix, part in samples.parts.items()
    }
    return replace(samples, parts=parts), {name: each for name, each in outputs.items() if each.form is Form.FLOATS}


def _fused(part: Part) -> Program | None:
    """Items may be PIL images or tensors, and a transform suits at least one of the two."""
    program = part.programs[0]
    candidates = [program, program.for_tensors] if part.items else [program]
    return None if part.steps.names else next((each for each in candidates if not each.user_code), None)


def marked_unfinished(fields: dict[Any, Any], outputs: Mapping[str, Output]) -> dict[Any, Any]:
    keys = {name: field_named(fields, IMAGE) if name == IMAGE and name not in fields else name for name in outputs}
    return fields | {
        key: Unfinished(fields[key], outputs[name].scale, outputs[name].shift)
        for name, key in keys.items()
        if key in fields
    }


def finished(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Unfinished):
        return _as_floats(batch.images, batch, device)
    if isinstance(batch, dict):
        return {key: finished(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple):
        members = [finished(value, device) for value in batch]
        return type(batch)(*members) if hasattr(batch, "_make") else tuple(members)
    return batch


def _as_floats(images: Any, left: Unfinished, device: torch.device) -> Any:
    if isinstance(images, list):
        return [_as_floats(image, left, device) for image in images]
    if images is None or images.dtype != torch.uint8:  # an item that the kernel cannot read has had every step
        return images
    floats = images.to(device, non_blocking=True).float()
    return floats.mul_(_constant(left.scale, floats.device)).add_(_constant(left.shift, floats.device))


@lru_cache(64)
def _constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
