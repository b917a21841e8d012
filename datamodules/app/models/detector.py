"""A small Faster R-CNN."""

from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from datamodules.app.models.base import Batch, ReferenceModel, convolution
from datamodules.loading.targets import TARGETS, with_targets
from datamodules.table.fields import IMAGE, LABEL

_WIDTH, _POOLED, _HIDDEN = 64, 4, 128


class _MeanAveragePrecision(MeanAveragePrecision):
    """COCO's one figure, over the overlaps from 0.5 to 0.95."""

    def compute(self) -> Any:
        return super().compute()["map"]


class Detector(ReferenceModel):
    """It sees each image with its shorter side at `size`."""

    needs = "boxes"

    def __init__(self, num_classes: int, size: int = 192, lr: float = 2e-3, weight_decay: float = 0.01) -> None:
        super().__init__({"map": _MeanAveragePrecision})
        self.save_hyperparameters()
        widths = [(3, 16, 2), (16, 32, 2), (32, _WIDTH, 2), (_WIDTH, _WIDTH, 1)]
        backbone: Any = nn.Sequential(*(convolution(*each) for each in widths))
        backbone.out_channels = _WIDTH
        self.net = FasterRCNN(
            backbone,
            min_size=size,
            max_size=2 * size,
            rpn_anchor_generator=AnchorGenerator(
                [[size // 12, size // 6, size // 3, size * 2 // 3]], [[0.5, 1.0, 2.0]]
            ),
            rpn_pre_nms_top_n_train=400,
            rpn_post_nms_top_n_train=100,
            rpn_pre_nms_top_n_test=400,
            rpn_post_nms_top_n_test=100,
            box_roi_pool=MultiScaleRoIAlign(["0"], _POOLED, 2),
            box_head=TwoMLPHead(_WIDTH * _POOLED**2, _HIDDEN),
            box_predictor=FastRCNNPredictor(_HIDDEN, num_classes),
            box_batch_size_per_image=64,
            box_positive_fraction=0.5,
        )

    def batch_fields(self, batch: Any) -> Batch:
        named = super().batch_fields(batch)
        return named if self.needs in named else {IMAGE: named[IMAGE], self.needs: None, TARGETS: named[LABEL]}

    def score(self, batch: Batch) -> tuple[Tensor, tuple[Any, Any] | None]:
        images, targets = self._images(batch), with_targets(batch)[TARGETS]
        # It gives a loss only in training mode, and has neither batch norm nor dropout.
        loss = torch.stack(list(self.net.train()(images, targets).values())).sum()
        self.net.train(self.training)
        return loss, None if self.training else (self.net(images), targets)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.net(self._images(batch))

    def _images(self, batch: Batch) -> list[Tensor]:
        return [each.to(self.dtype) / (1 if each.is_floating_point() else 255) for each in batch[IMAGE]]
