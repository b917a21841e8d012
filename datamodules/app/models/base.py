"""What the reference models share: the steps, exact metrics, and the optimiser."""

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric

from datamodules.errors import OptionError
from datamodules.table.fields import IMAGE
from datamodules.table.samples import as_fields

CHECKPOINT_KEY = "reference_model"

Batch = Mapping[str, Any]

_WARM_UP = 0.1  # of the steps


def fields(batch: Any) -> Batch:
    named = as_fields(batch)
    return {IMAGE: named["pixel_values"], **named} if "pixel_values" in named else named


def has_views(images: Any) -> bool:
    """Whether this is a batch for each view, and not one batch, which is a list too if its sizes differ."""
    return isinstance(images, list) and all(isinstance(each, Tensor) and each.ndim == 4 for each in images)


class ReferenceModel(LightningModule):
    """Metrics go through torchmetrics, whose sums are exact on any number of ranks; `sync_dist` means are not."""

    needs: ClassVar[str]  # the field that it learns from, besides the image

    def __init__(self, metrics: Mapping[str, Callable[[], Metric]]) -> None:
        super().__init__()
        self._makers = {"loss": MeanMetric, **metrics}
        self.metrics = nn.ModuleDict()
        self._sets = {stage: [stage] for stage in ("train", "val", "test")}  # the name of each loader's metrics
        self._add_metrics()

    def setup(self, stage: str) -> None:
        """Each named set has metrics of its own. The first's are "val/loss" and so on too, for callbacks to watch."""
        names = getattr(getattr(self.trainer, "datamodule", None), "tables", ())
        for role in ("val", "test"):
            self._sets[role] = [name for name in names if name.partition("/")[0] == role] or [role]
        self._add_metrics()

    def _add_metrics(self) -> None:
        for prefix in (each for names in self._sets.values() for each in names):
            for name, make in self._makers.items():
                if _key(prefix, name) not in self.metrics:
                    self.metrics[_key(prefix, name)] = make()

    def batch_fields(self, batch: Any) -> Batch:
        return fields(batch)

    def score(self, batch: Batch) -> tuple[Tensor, tuple[Any, Any] | None]:
        """The loss, and the predictions and targets for the other metrics."""
        raise NotImplementedError

    def training_step(self, batch: Any) -> Tensor:
        return self._step("train", self.batch_fields(batch))

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._step("val", self.batch_fields(batch), dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._step("test", self.batch_fields(batch), dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        raise OptionError(f"task=predict writes a CSV file of labels, which {type(self).__name__} does not give.")

    def _step(self, stage: str, batch: Batch, loader: int = 0) -> Tensor:
        if self.needs not in batch:
            raise OptionError(f"{type(self).__name__} needs a {self.needs}, but the batches have only {list(batch)}.")
        if has_views(batch[IMAGE]) and self.needs != IMAGE:
            raise OptionError(f"{type(self).__name__} takes one view of each image. For several, set model=simclr.")
        loss, outcome = self.score(batch)
        count = len(batch[IMAGE][0] if has_views(batch[IMAGE]) else batch[IMAGE])
        prefixes = dict.fromkeys([self._sets[stage][loader], stage] if loader == 0 else [self._sets[stage][loader]])
        for prefix, name in product(prefixes, self._makers):
            metric, values = self.metrics[_key(prefix, name)], (loss.detach(), count) if name == "loss" else outcome
            if isinstance(metric, Metric) and values is not None:
                metric.update(*values)
                options: Any = {"prog_bar": True, "on_step": False, "on_epoch": True, "add_dataloader_idx": False}
                self.log(f"{prefix}/{name}", metric, batch_size=count, **options)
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


def _key(prefix: str, name: str) -> str:
    return f"{prefix}/{name}".replace(".", "_")  # a module's name may have no dot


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
