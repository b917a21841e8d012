"""The table of default recipes in docs/batches.md, against torchvision."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from datamodules import ImageFolderDataModule, PairedImageDataModule, TorchvisionDataModule
from datamodules.table import Arrays, Table, numbered
from tests.data import TO_FLOAT, encode, photo, rows, write

IMAGENET = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
IMAGE = photo(0, (300, 260))
# Red rises to the right and green downwards, so a result shows which part was kept.
RAMP = Image.merge(
    "RGB", [Image.linear_gradient("L").rotate(90), Image.linear_gradient("L"), Image.new("L", (256, 256))]
)


def module(root, partner, image):
    if partner == "label":
        return ImageFolderDataModule(write(root, {"a/0.png": encode(image)}), val_split=0, as_tuple=None)
    files = {"images/0.png": encode(image)}
    files |= {"prompts/0.txt": "a"} if "text" in partner else {}
    files |= {"masks/0.png": encode(Image.new("L", image.size, 1))} if "mask" in partner else {}
    files |= {"conditioning_images/0.png": encode(image)} if "guide" in partner else {}
    return PairedImageDataModule(write(root, files))


@pytest.mark.parametrize(
    ("partner", "steps"),
    [
        ("label", [v2.Resize(256), v2.CenterCrop(224), *TO_FLOAT, IMAGENET]),
        ("text", [v2.Resize(224), v2.CenterCrop(224), *TO_FLOAT, IMAGENET]),
        ("mask", [v2.Resize((224, 224)), *TO_FLOAT, IMAGENET]),
        ("guide", [v2.Resize(512), v2.CenterCrop(512), *TO_FLOAT, v2.Normalize([0.5], [0.5])]),
    ],
)
def test_evaluation(tmp_path, partner, steps):
    actual, expected = module(tmp_path, partner, IMAGE).first_batch("predict")["image"][0], v2.Compose(steps)(IMAGE)
    torch.testing.assert_close(actual, expected.as_subclass(torch.Tensor), atol=0.02, rtol=0)
    assert (actual - expected).mean((1, 2)).abs().max() < 0.001


@pytest.mark.parametrize(
    ("partner", "least_area", "flips"),
    [
        ("label", 0.08, True),
        ("text", 0.9, False),
        ("mask", 0.5, True),
        ("mask and text", 0.5, False),
        ("guide", 1, False),
    ],
)
def test_training(tmp_path, partner, least_area, flips):
    data = module(tmp_path, partner, RAMP).with_options(image_size=128, sampler=lambda dataset: [0] * 400)
    mean, std = (
        (0.5, 0.5)
        if partner == "guide"
        else (torch.tensor(each).view(3, 1, 1) for each in (IMAGENET.mean, IMAGENET.std))
    )
    images = torch.stack([row["image"] for row in rows(data.train_dataloader())]) * std + mean
    widths, heights = images[:, 0, 0, -1] - images[:, 0, 0, 0], images[:, 1, -1, 0] - images[:, 1, 0, 0]
    areas = widths.abs() * heights
    assert least_area - 0.03 < areas.min() < least_area + 0.02
    assert areas.max() > 0.92
    assert (0.4 < (widths < 0).float().mean() < 0.6) if flips else (widths > 0).all()


@pytest.mark.parametrize(
    ("name", "mean", "std", "padding", "flip"),
    [
        ("MNIST", (0.1307,), (0.3081,), 0, False),
        ("FashionMNIST", (0.2860,), (0.3530,), 0, True),
        ("CIFAR10", (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616), 4, True),
        ("CIFAR100", (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762), 4, True),
    ],
)
def test_torchvisions_small_sets(name, mean, std, padding, flip):
    table = Table({"id": numbered("", 1), "image": Arrays(np.zeros((1, 32, 32, len(mean)), np.uint8), name)})
    recipe = TorchvisionDataModule(name).default_recipe(table)
    expected = [v2.RandomCrop(32, padding)] if padding else []
    expected += [v2.RandomHorizontalFlip()] if flip else []
    conversions = [*([v2.RGB()] if len(mean) == 3 else []), *TO_FLOAT, v2.Normalize(mean, std)]
    assert repr(recipe.transform(True, None)) == repr([*expected, *conversions])
    assert repr(recipe.transform(False, None)) == repr(conversions)
