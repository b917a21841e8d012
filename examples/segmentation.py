"""Train a segmenter on a folder that has images/ and masks/.

python examples/segmentation.py [FOLDER CLASSES]
"""

import sys

import lightning
import torch
from torch import nn
from torchmetrics import JaccardIndex

from datamodules import PairedImageDataModule
from datamodules.tools import draw_demo


class Segmenter(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(before, 24, 3, padding="same", dilation=reach), nn.BatchNorm2d(24), nn.ReLU())
            for before, reach in [(3, 1), (24, 2), (24, 4), (24, 8)]
        ]
        self.net = nn.Sequential(*blocks, nn.Conv2d(24, classes, 1))
        self.iou = JaccardIndex("multiclass", num_classes=classes, ignore_index=255)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["mask"], ignore_index=255)

    def validation_step(self, batch):
        self.iou.update(self.net(batch["image"]), batch["mask"])
        self.log("iou", self.iou, prog_bar=True, batch_size=len(batch["id"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


if __name__ == "__main__":
    root, classes = (sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else (draw_demo() / "segments", 4)
    lightning.seed_everything(0)
    data = PairedImageDataModule(root, image_size=32, batch_size=8, val_split=0.2)
    trainer = lightning.Trainer(max_epochs=20)
    trainer.fit(Segmenter(classes), data)
    print(f"Mean IoU: {trainer.callback_metrics['iou']:.2f}")
