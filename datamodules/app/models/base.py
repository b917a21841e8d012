"""What the reference models share: the steps, exact metrics, and the optimiser."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric

from datamodules.errors import OptionError
from datamodules.loading.mixture import as_fields
from datamodules.table.fields import IMAGE

CHECKPOINT_KEY = "reference_model"

Batch = Mapping[str, Any]

_WARM_UP = 0.1  # of the steps


def fields(batch: Any) -> Batch:
    named = as_fields(batch)
    return {IMAGE: named["pixel_values"], **named} if "pixel_values" in named else named


class ReferenceModel(LightningModule):
    """Metrics go through torchmetrics, whose sums are exact on any number of ranks; `sync_dist` means are not."""

    needs: ClassVar[str]  # the field that it learns from, besides the image

    def __init__(self, metrics: Mapping[str, Callable[[], Metric]]) -> None:
        super().__init__()
        makers = {"loss": MeanMetric, **metrics}
        self.metrics = nn.ModuleDict(
            {f"{stage}/{name}": make() for stage in ("train", "val", "test") for name, make in makers.items()}
        )

    def score(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The loss, and the predictions and targets for the other metrics."""
        raise NotImplementedError

    def training_step(self, batch: Any) -> Tensor:
        return self._step("train", fields(batch))

    def validation_step(self, batch: Any) -> None:
        self._step("val", fields(batch))

    def test_step(self, batch: Any) -> None:
        self._step("test", fields(batch))

    def predict_step(self, batch: Any) -> Any:
        raise OptionError(f"task=predict writes a CSV file of labels, which {type(self).__name__} does not give.")

    def _step(self, stage: str, batch: Batch) -> Tensor:
        if self.needs not in batch:
            raise OptionError(f"{type(self).__name__} needs a {self.needs}, but the batches have only {list(batch)}.")
        loss, outcome = self.score(batch)
        for name, metric in self.metrics.items():
            if isinstance(metric, Metric) and name.startswith(stage):
                values = (loss.detach(), len(batch[IMAGE])) if name.endswith("/loss") else outcome
                if values is not None:
                    metric.update(*values)
                    self.log(name, metric, prog_bar=True, on_step=False, on_epoch=True, batch_size=len(batch[IMAGE]))
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"], weight_decay=self.hparams["weight_decay"])
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            return optimizer

        def share(step: int) -> float:
            return min((step + 1) / (_WARM_UP * steps), (1 + math.cos(math.pi * min(step / steps, 1))) / 2)

        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, share), "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Enough to evaluate the checkpoint without the overrides that it was trained with."""
        data = getattr(self.trainer, "datamodule", None)
        checkpoint[CHECKPOINT_KEY] = {
            "model": type(self).__name__,
            "image_size": getattr(data, "image_size", None),
            "own_transform": any(
                getattr(data, name, None) is not None for name in ("train_transform", "eval_transform")
            ),
        }


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    # Group norm needs no statistics shared between ranks, and works on a batch of one.
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU())


def small_cnn(in_channels: int, outputs: int, width: int = 16) -> nn.Module:
    return nn.Sequential(
        convolution(in_channels, width),
        convolution(width, 2 * width, stride=2),
        convolution(2 * width, 4 * width, stride=2),
        convolution(4 * width, 4 * width, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, outputs),
    )
