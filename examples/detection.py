"""Train a small detector on COCO, YOLO or VOC data, and write its predictions as COCO's results.

python examples/detection.py [DATA]
"""

import sys

import lightning
import torch
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator

from datamodules import DetectionDataModule, PredictionWriter
from datamodules.tools import draw_demo


class Detector(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
            for before, after in [(3, 16), (16, 32), (32, 64)]
        ]
        backbone = nn.Sequential(*blocks)
        backbone.out_channels = 64
        anchors = AnchorGenerator([[8]], [[1.0]])
        self.net = FCOS(backbone, classes, min_size=96, max_size=160, anchor_generator=anchors)
        nn.init.ones_(self.net.head.regression_head.bbox_reg.bias)  # or its ReLU may die at the start
        self.map = MeanAveragePrecision()

    def training_step(self, batch):
        images, targets = batch
        return sum(self.net(images, targets).values())

    def validation_step(self, batch):
        images, targets = batch
        self.map.update(self.net(images), targets)

    def on_validation_epoch_end(self):
        self.log("map", self.map.compute()["map"], prog_bar=True)
        self.map.reset()

    def predict_step(self, batch):
        return self.net(batch["image"])  # prediction gets dicts, which have each image's id

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.002)


if __name__ == "__main__":
    source = sys.argv[1] if len(sys.argv) > 1 else draw_demo() / "scenes"
    lightning.seed_everything(0)
    data = DetectionDataModule(source, batch_size=4)
    model = Detector(data.num_classes)
    trainer = lightning.Trainer(max_epochs=20, callbacks=[PredictionWriter("results.json")])
    trainer.fit(model, data)
    print(f"mAP: {trainer.callback_metrics['map']:.2f}")
    trainer.predict(model, data)
