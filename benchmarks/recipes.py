"""Four published recipes: as users write them, and as near as DALI and Albumentations can come to them."""

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from benchmarks import peers
from benchmarks.peers import MEAN, STD

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


class View(NamedTuple):
    """A self-supervised view. `jitter` is for brightness, contrast, saturation and hue; the last two are chances."""

    size: int
    area: tuple[float, float]
    bicubic: bool
    jitter: tuple[float, float, float, float]
    blur: float
    solarize: float = 0.0


_MILD = (0.4, 0.4, 0.2, 0.1)
VIEWS = {
    "simclr": [View(224, (0.08, 1.0), False, (0.8, 0.8, 0.8, 0.2), 0.5)] * 2,
    "dino": [
        View(224, (0.4, 1.0), True, _MILD, 1.0),
        View(224, (0.4, 1.0), True, _MILD, 0.1, 0.2),
        *[View(96, (0.05, 0.4), True, _MILD, 0.5)] * 8,
    ],
}
NAMES = ("resnet_v2", "deit", *VIEWS)


def deit(size: int) -> Any:
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(size, is_training=True, interpolation="bicubic", **options)


def transform(name: str) -> Any:
    """The one object that both we and the stock loader get. lightly's have Pillow's blur, as the papers do."""
    if name == "resnet_v2":
        policy = v1.TrivialAugmentWide(interpolation=v1.InterpolationMode.BILINEAR)
        floats = [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing(0.1)]
        return v1.Compose([v1.RandomResizedCrop(176), v1.RandomHorizontalFlip(), policy, *floats])
    if name == "deit":
        return deit(224)
    from lightly.transforms import DINOTransform, SimCLRTransform

    return SimCLRTransform() if name == "simclr" else DINOTransform(n_local_views=8)


def albumentations(name: str, root: Path, batch_size: int) -> Iterable[Any]:
    """It has no policies, so those are a choice among its own steps, of about the same strength."""
    import albumentations as library
    import cv2

    cv2.setNumThreads(0)

    def start(size: int, area: tuple[float, float], filter: int) -> list[Any]:
        return [library.RandomResizedCrop((size, size), area, interpolation=filter), library.HorizontalFlip()]

    def policy(filter: int, shear: float, shift: float, degrees: float, factor: float, p: float) -> Any:
        shears = [{"shear": {axis: (-shear, shear), other: 0}} for axis, other in ("xy", "yx")]
        shifts = [{"translate_percent": {axis: (-shift, shift), other: 0}} for axis, other in ("xy", "yx")]
        warps = [
            library.Affine(interpolation=filter, **each) for each in (*shears, *shifts, {"rotate": (-degrees, degrees)})
        ]
        levels = [library.RandomBrightnessContrast(*each) for each in ((factor, 0), (0, factor))]
        tables = [library.Posterize((2, 7)), library.Solarize((0, 1)), library.AutoContrast(), library.Equalize()]
        others = [library.ColorJitter(0, 0, factor, 0), library.Sharpen(), library.NoOp()]
        return library.OneOf([*warps, *levels, *tables, *others], p=p)

    def view(own: View) -> list[Any]:
        return [
            *start(own.size, own.area, cv2.INTER_CUBIC if own.bicubic else cv2.INTER_LINEAR),
            library.ColorJitter(*own.jitter, p=0.8),
            library.ToGray(p=0.2),
            library.GaussianBlur(0, (0.1, 2), p=own.blur),
            library.Solarize(p=own.solarize),
            normalize,
        ]

    normalize = library.Normalize(MEAN, STD)
    if name == "resnet_v2":
        wide = policy(cv2.INTER_LINEAR, 45, 0.18, 135, 0.99, 1)
        views = [[*start(176, (0.08, 1), cv2.INTER_LINEAR), wide, normalize, library.Erasing(p=0.1)]]
    elif name == "deit":
        layers = [policy(cv2.INTER_CUBIC, 15, 0.4, 27, 0.8, 0.5)] * 2
        views = [[*start(224, (0.08, 1), cv2.INTER_CUBIC), *layers, library.Erasing(fill="random", p=0.25), normalize]]
    else:
        views = [view(each) for each in VIEWS[name]]
    pipelines = [library.Compose([*steps, library.ToTensorV2()]) for steps in views]

    def apply(image: Any) -> list[Any]:
        return [pipeline(image=image)["image"] for pipeline in pipelines]

    return peers.stock(ImageFolder(root, apply, loader=lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB)), batch_size)


def dali(name: str, root: Path, batch_size: int) -> Iterable[Any]:
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug import rand_augment, trivial_augment

    linear, cubic = types.INTERP_LINEAR, types.INTERP_CUBIC

    def chance(probability: float) -> Any:
        return fn.random.coin_flip(probability=probability, dtype=types.BOOL)

    def factor(spread: float) -> Any:
        return fn.random.uniform(range=(1 - spread, 1 + spread))

    def erased(images: Any, probability: float) -> Any:
        if chance(probability):
            box = {"anchor": fn.random.uniform(range=(0, 0.6), shape=2), "shape": [math.sqrt(0.17)] * 2}
            images = fn.erase(images, **box, normalized=True, axis_names="HW")
        return images

    def resnet_v2(files: Any) -> list[Any]:
        images = fn.resize(peers.dali_crop(files), size=[176, 176])
        return [peers.dali_floats(erased(trivial_augment.trivial_augment_wide(images, interp_type=linear), 0.1))]

    def deit(files: Any) -> list[Any]:
        images = fn.resize(peers.dali_crop(files), size=[224, 224], interp_type=cubic)
        for _ in range(2):  # its warps cannot be bicubic
            if chance(0.5):
                images = rand_augment.rand_augment(images, 1, 9, 11, shape=[224, 224], interp_type=linear)
        return [peers.dali_floats(erased(images, 0.25))]

    def view(source: Any, own: View) -> Any:
        filter = cubic if own.bicubic else linear
        images = fn.random_resized_crop(source, size=own.size, random_area=own.area, interp_type=filter)
        if chance(0.8):
            brightness, contrast, saturation, hue = [factor(each) for each in own.jitter]
            images = fn.color_twist(
                images, brightness=brightness, contrast=contrast, saturation=saturation, hue=360 * (hue - 1)
            )
        if chance(0.2):
            images = fn.saturation(images, saturation=0.0)
        if chance(own.blur):
            images = fn.gaussian_blur(images, sigma=fn.random.uniform(range=(0.1, 2)))
        if chance(own.solarize):
            images = fn.lookup_table(
                images, keys=list(range(256)), values=[*range(128), *range(127, -1, -1)], dtype=types.UINT8
            )
        return peers.dali_floats(images)

    def views(files: Any) -> list[Any]:
        source = fn.decoders.image(files, device="cpu")
        return [view(source, each) for each in VIEWS[name]]

    graphs: dict[str, Callable[[Any], list[Any]]] = {"resnet_v2": resnet_v2, "deit": deit}
    return peers.Dali(root, batch_size, graphs.get(name, views), conditionals=True)
