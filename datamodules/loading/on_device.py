"""`normalize_on_device`: a quarter of the bytes to make, pin and copy."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from datamodules.errors import OptionError
from datamodules.kernel.passes import Form
from datamodules.loading.samples import Samples, TableSamples
from datamodules.transforms.pipeline import Pipeline


class OnDevice:
    """Finishes batches of `samples`, which stop at bytes. The loader calls it, so it needs no Trainer hook."""

    def __init__(self, samples: Samples, device: Callable[[], torch.device], collated_by_user: bool) -> None:
        if not isinstance(samples, TableSamples) or samples.user_code or collated_by_user:
            raise OptionError("normalize_on_device needs a fully fused recipe, with no code of yours after it.")
        recipes = {
            field: recipe.head.output
            for field, recipe in samples.pipelines[0].recipes.items()
            if recipe.head.output.form is Form.FLOATS
        }
        pipelines = tuple(
            Pipeline({field: each.in_bytes() if field in recipes else each for field, each in pipeline.recipes.items()})
            for pipeline in samples.pipelines
        )
        self.samples = replace(samples, pipelines=pipelines)
        self._outputs = samples.shaping.present({field: recipes.get(field) for field in samples.table.columns})
        self._device = device

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return {key: self._finish(value, self._outputs.get(key)) for key, value in batch.items()}
        if isinstance(batch, tuple):
            return tuple(self._finish(value, output) for value, output in zip(batch, self._outputs, strict=True))
        return self._finish(batch, self._outputs)

    def _finish(self, images: Any, output: Any) -> Any:
        if output is None:
            return images
        if isinstance(images, list):
            return [self._finish(image, output) for image in images]
        floats = images.to(self._device(), non_blocking=True).float()
        return floats.mul_(_constant(output.scale, floats.device)).add_(_constant(output.shift, floats.device))


@lru_cache(64)
def _constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
