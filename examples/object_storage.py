"""Train on shards behind a URL, stop in mid-epoch, and resume with another batch size.

    python examples/object_storage.py ["s3://bucket/train-*.tar"]

Without a URL, the demo's shards are put in fsspec's file system in memory, which stands in for a bucket.
"""

import sys

import fsspec
import lightning
import torch

from datamodules import WebDatasetDataModule
from datamodules.tools import draw_demo


class Model(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, classes))
        self.seen = []

    def training_step(self, batch):
        self.seen += batch["id"]
        return torch.nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


def train(url, batch_size, checkpoint=None, **limits):
    data = WebDatasetDataModule(url, image_size=32, batch_size=batch_size, val_split=0)
    model, trainer = Model(data.num_classes), lightning.Trainer(max_epochs=1, **limits)
    trainer.fit(model, data, ckpt_path=checkpoint)
    trainer.save_checkpoint("stopped.ckpt")
    return model.seen


if __name__ == "__main__":
    if len(sys.argv) == 1:
        fsspec.filesystem("memory").put(f"{draw_demo()}/shards/", "/bucket/", recursive=True)
    url = sys.argv[1] if len(sys.argv) > 1 else "memory://bucket/train-*.tar"
    before = train(url, batch_size=32, max_steps=5)
    after = train(url, batch_size=20, checkpoint="stopped.ckpt")
    print(f"{len(before)} samples before the stop, {len(after)} after it, {len(set(before) & set(after))} twice")
