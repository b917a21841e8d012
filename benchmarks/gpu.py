"""A real training rate: ResNet-50 in bf16, fed by us, by stock and from the GPU's own memory."""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import models
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image

import datamodules as dms
from benchmarks import peers, recipes
from benchmarks.inputs import Inputs
from benchmarks.measure import isolated

BATCH, WARM_UP, STEPS, DEVICE = 256, 48, 48, "cuda"  # the warm-up is an epoch, which fills the cache


def resnet50(inputs: Inputs) -> None:
    if DEVICE == "cuda" and not isolated(torch.cuda.is_available):
        print("resnet50 is left out: it needs a GPU")
        return
    root, transform, cores = inputs.many_imagenet, recipes.transform("resnet_v2"), sorted(os.sched_getaffinity(0))

    def ours(workers: int, **options: Any) -> Iterable[Any]:
        common = {"batch_size": BATCH, "val_split": 0, "channels_last": True, "pin_memory": True}
        data = dms.ImageFolderDataModule(root, train_transform=transform, num_workers=workers, **common, **options)
        return data.train_dataloader()

    def stock(workers: int) -> Iterable[Any]:
        dataset = ImageFolder(root, peers.as_v2(transform), loader=partial(decode_image, mode="RGB"))
        return DataLoader(dataset, BATCH, True, num_workers=workers, pin_memory=True, persistent_workers=True)

    def from_memory(workers: int) -> Iterable[Any]:
        return [[each.to(DEVICE) for each in next(iter(ours(workers, cache=False)))]]

    feeds = {"GPU memory": from_memory, "ours": partial(ours, cache=False), "ours, cached": ours, "stock": stock}
    for count in (count for count in (1, 2, 4, 8, 16) if count <= len(cores)):
        rates = {name: isolated(partial(_rate, make, cores[:count])) for name, make in feeds.items()}
        print(
            f"images/s on {count} cores:", ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()), flush=True
        )


def _rate(make: Callable[[int], Iterable[Any]], cores: list[int]) -> float:
    os.sched_setaffinity(0, cores)
    torch.backends.cudnn.benchmark = True
    model = models.resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    batches = chain.from_iterable(repeat(make(len(cores))))

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for images, labels in islice(batches, steps):
            with torch.autocast(DEVICE, torch.bfloat16):
                scores = model(images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(scores, labels.to(DEVICE, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # waits for the device
        return time.perf_counter() - start

    seconds(WARM_UP)
    return STEPS * BATCH / seconds(STEPS)
