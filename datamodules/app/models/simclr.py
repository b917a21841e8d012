"""Self-supervised training on views, scored by nearest neighbours."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional
from torchmetrics.classification import BinaryAccuracy

from datamodules.app.models.base import Batch, ReferenceModel, fields, has_views, small_cnn
from datamodules.errors import OptionError
from datamodules.table.fields import IMAGE, LABEL

_WIDTH = 128
_KNN_TEMPERATURE = 0.1


class SimCLR(ReferenceModel):
    """Training draws the views of an image together, and uses no labels.

    In evaluation, the nearest `neighbours` among the training images vote on the class, and the loss is that vote's.
    """

    needs = IMAGE

    def __init__(
        self,
        in_channels: int = 3,
        temperature: float = 0.2,
        neighbours: int = 20,
        lr: float = 3e-3,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__({"knn_accuracy": BinaryAccuracy})
        self.save_hyperparameters()
        self.temperature, self.neighbours = temperature, neighbours
        self.encoder = small_cnn(in_channels, _WIDTH)
        # Batch norm keeps the views of different images apart from the first step on.
        self.projector = nn.Sequential(nn.BatchNorm1d(_WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH))
        self._bank: tuple[Tensor, Tensor] | None = None

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.encoder(images.to(self.dtype))
        return features

    def score(self, batch: Batch) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        if self._bank is None:
            return self._contrast(batch[IMAGE]), None
        features, labels = self._bank
        similarity, nearest = (functional.normalize(self(batch[IMAGE])) @ features.T).topk(
            min(self.neighbours, len(labels))
        )
        weights, voters = (similarity.float() / _KNN_TEMPERATURE).softmax(1), labels[nearest]
        # For each neighbour, the votes of its class.
        votes = ((voters[:, :, None] == voters[:, None, :]) * weights[:, None, :]).sum(2)
        is_right = voters.gather(1, votes.argmax(1, keepdim=True))[:, 0] == batch[LABEL]
        share = (weights * (voters == batch[LABEL][:, None])).sum(1)
        return -share.clamp(min=1e-3).log().mean(), (is_right, torch.ones_like(is_right))

    def _contrast(self, views: Any) -> Tensor:
        if not has_views(views) or len(views) < 2:
            raise OptionError("SimCLR needs several views of each image. Add transform=simclr, or give it Views.")
        points = functional.normalize(self.projector(torch.cat([self(view) for view in views])))
        itself = torch.eye(len(points), dtype=torch.bool, device=self.device)
        image_of = torch.arange(len(views[0]), device=self.device).repeat(len(views))
        odds = (points @ points.T / self.temperature).masked_fill(itself, -torch.inf).log_softmax(1)
        return -odds[(image_of[:, None] == image_of) & ~itself].mean()

    def on_validation_start(self) -> None:
        data: Any = getattr(self.trainer, "datamodule", None)
        if "train" not in data.tables or data.tables["train"].class_indices is None:
            raise OptionError("Nearest neighbours need training images with classes. Set trainer.limit_val_batches=0.")
        batches = map(fields, data.dataloader("train", augment=False))
        own = [(functional.normalize(self(each[IMAGE].to(self.device))).cpu(), each[LABEL].cpu()) for each in batches]
        shares: list[Any] = [own] * self.trainer.world_size
        if len(shares) > 1:
            distributed.all_gather_object(shares, own)
        features, labels = zip(*(pair for share in shares for pair in share), strict=True)
        self._bank = torch.cat(features).to(self.device), torch.cat(labels).to(self.device)

    def on_validation_end(self) -> None:
        self._bank = None

    on_test_start, on_test_end = on_validation_start, on_validation_end
