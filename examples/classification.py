"""Train a classifier on class folders, then test its best checkpoint.

python examples/classification.py [FOLDER]
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics import Accuracy

from datamodules import ImageFolderDataModule
from datamodules.tools import draw_demo


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
            for before, after in [(3, 16), (16, 32), (32, 64)]
        ]
        self.net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
        self.accuracy = Accuracy("multiclass", num_classes=classes)  # the same on any number of ranks

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.net(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("accuracy", self.accuracy, prog_bar=True)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


if __name__ == "__main__":
    root = sys.argv[1] if len(sys.argv) > 1 else draw_demo() / "shapes"
    lightning.seed_everything(0)
    data = ImageFolderDataModule(root, image_size=32, test_split=0.1)
    trainer = lightning.Trainer(max_epochs=20, callbacks=[ModelCheckpoint(monitor="accuracy", mode="max")])
    trainer.fit(Classifier(data.num_classes), data)
    trainer.test(datamodule=data, ckpt_path="best")
