"""Train SimCLR on two views of each image, then score its features by the nearest training image.

python examples/self_supervised.py [FOLDER]
"""

import sys

import lightning
import torch
from torch import nn
from torchvision.transforms import v2

from datamodules import ImageFolderDataModule, Views
from datamodules.tools import draw_demo

VIEW = v2.Compose(
    [
        v2.RandomResizedCrop(32, scale=(0.6, 1.0)),
        v2.RandomHorizontalFlip(),
        v2.RandomRotation(180, interpolation=v2.InterpolationMode.BILINEAR),
        v2.ColorJitter(0.4, 0.4, 0.4, 0.5),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
    ]
)


class SimCLR(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
            for before, after in [(3, 16), (16, 32), (32, 64)]
        ]
        self.encoder = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))

    def training_step(self, batch):
        views, _ = batch  # a tensor for each view; the labels are not used
        first, second = (nn.functional.normalize(self.head(self.encoder(view))) for view in views)
        return nn.functional.cross_entropy(first @ second.T / 0.2, torch.arange(len(first), device=self.device))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.005)

    @torch.no_grad()
    def features(self, loader):
        encoded, labels = zip(*((self.encoder(images), labels) for images, labels in loader), strict=True)
        return nn.functional.normalize(torch.cat(encoded)), torch.cat(labels)


if __name__ == "__main__":
    root = sys.argv[1] if len(sys.argv) > 1 else draw_demo() / "shapes"
    lightning.seed_everything(0)
    data, model = ImageFolderDataModule(root, train_transform=Views(VIEW, VIEW), batch_size=64), SimCLR()
    lightning.Trainer(max_epochs=20, limit_val_batches=0).fit(model, data)

    known, known_labels = model.eval().features(data.dataloader("train", augment=False))
    new, labels = model.features(data.val_dataloader())
    print(f"Nearest-neighbour accuracy: {(known_labels[(new @ known.T).argmax(1)] == labels).float().mean():.2f}")
