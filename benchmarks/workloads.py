"""What is timed: for each workload, how we and each peer load it. Names that start with "ours" are this package."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import MNIST, ImageFolder
from torchvision.transforms import v2

import datamodules as dms
from benchmarks import detection, generative, peers, recipes
from benchmarks.inputs import Inputs, labelled
from benchmarks.peers import MEAN, STD
from benchmarks.s3 import distant_bucket
from datamodules.collate import Mix
from tests.servers import s3_options
from tests.tiny import clip_processor, tokenizer

Contenders = dict[str, Callable[[], Iterable[Any]]]

TO_FLOATS = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
CROP = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip()]
TRAIN = v1.Compose([*CROP, *TO_FLOATS])
EVAL = v1.Compose([v1.Resize(256), v1.CenterCrop(224), *TO_FLOATS])
SMALL = v1.Compose([v1.RandomCrop(32, padding=4), v1.RandomHorizontalFlip(), *TO_FLOATS])
SMALL_POLICY = v1.Compose([*SMALL.transforms[:2], v1.RandAugment(), *TO_FLOATS, v1.RandomErasing(0.25)])

WORKLOADS: dict[str, Callable[[Inputs], Contenders]] = {}


def workload(make: Callable[[Inputs], Contenders]) -> Callable[[Inputs], Contenders]:
    WORKLOADS[make.__name__] = make
    return make


def ours(module: Any, *arguments: Any, batch_size: int = 64, **options: Any) -> Contenders:
    def loader(**more: Any) -> Iterable[Any]:
        return module(*arguments, batch_size=batch_size, val_split=0, **options, **more).train_dataloader()

    return {"ours": partial(loader, cache=False), "ours, cached": loader}


def folder(root: Path, transform: Any, batch_size: int = 64) -> Contenders:
    contenders = ours(dms.ImageFolderDataModule, root, train_transform=transform, batch_size=batch_size)
    contenders["stock"] = lambda: peers.stock(ImageFolder(root, transform), batch_size)
    if all(type(step).__module__ == v1.Compose.__module__ for step in getattr(transform, "transforms", [None])):
        contenders["stock, tensors"] = partial(peers.stock_on_tensors, root, transform, batch_size)
    return contenders


@workload
def imagenet(inputs: Inputs) -> Contenders:
    root = inputs.imagenet
    ffcv = partial(peers.ffcv, root, inputs.scratch / "imagenet.beton", 64)
    contenders = folder(root, TRAIN)
    # As much as ImageNet has for each image on a machine of 24 GB.
    contenders["ours, 4.7 KB"] = partial(contenders["ours, cached"], cache=4700 * len(labelled(root)))
    return contenders | {"DALI": partial(peers.Dali, root, 64), "FFCV": ffcv}


def published(name: str, inputs: Inputs) -> Contenders:
    root = inputs.insects
    others = {"DALI": recipes.dali, "Albumentations": recipes.albumentations}
    return folder(root, recipes.transform(name)) | {key: partial(each, name, root, 64) for key, each in others.items()}


WORKLOADS |= {name: partial(published, name) for name in recipes.NAMES}


@workload
def evaluation(inputs: Inputs) -> Contenders:
    return folder(inputs.imagenet, EVAL) | {"DALI": partial(peers.Dali, inputs.imagenet, 64, peers.dali_evaluation)}


@workload
def coco(inputs: Inputs) -> Contenders:
    ffcv = partial(peers.ffcv, inputs.coco, inputs.scratch / "coco.beton", 64)
    return folder(inputs.coco, TRAIN) | {"DALI": partial(peers.Dali, inputs.coco, 64), "FFCV": ffcv}


def arrays(images: np.ndarray, transform: Any) -> Contenders:
    data = images, np.arange(len(images)) % 10
    return {
        "ours": ours(dms.DatasetDataModule, data, train_transform=transform, batch_size=256)["ours"],
        "stock": partial(peers.stock_arrays, images[:10_000], transform, 256),
    }


@workload
def small_arrays(inputs: Inputs) -> Contenders:
    images = np.load(inputs.small_arrays / "images.npy")
    return arrays(images, SMALL) | {"FFCV": partial(peers.ffcv, images, inputs.scratch / "small.beton", 256)}


@workload
def small_jpegs(inputs: Inputs) -> Contenders:
    return folder(inputs.small_jpegs, SMALL, batch_size=256)


@workload
def small_policy(inputs: Inputs) -> Contenders:
    return arrays(np.load(inputs.small_arrays / "images.npy"), SMALL_POLICY)


@workload
def small_jpeg_policy(inputs: Inputs) -> Contenders:
    return folder(inputs.small_jpegs, SMALL_POLICY, batch_size=256)


@workload
def mix(inputs: Inputs) -> Contenders:
    from timm.data import Mixup

    root, transform = inputs.insects, recipes.transform("deit")
    timms = Mixup(0.8, 1.0, num_classes=10)
    contenders = ours(
        dms.ImageFolderDataModule, root, train_transform=transform, collate_fn=Mix(0.8, label_smoothing=0.1)
    )
    collate = {"collate_fn": lambda samples: timms(*default_collate(samples))}
    return contenders | {"stock": lambda: peers.stock(ImageFolder(root, transform), 64, **collate)}


@workload
def mnist(inputs: Inputs) -> Contenders:
    transform = v1.Compose([v1.ToTensor(), v1.Normalize([0.1307], [0.3081])])
    return {
        "ours": ours(dms.TorchvisionDataModule, "MNIST", inputs.mnist, False, batch_size=128)["ours"],
        "stock": lambda: peers.stock(MNIST(inputs.mnist, transform=transform), 128),
    }


@workload
def photos(inputs: Inputs) -> Contenders:
    return folder(inputs.photos, TRAIN, batch_size=8)


@workload
def photo_pngs(inputs: Inputs) -> Contenders:
    return folder(inputs.photo_pngs, TRAIN, batch_size=16)


@workload
def controlnet(inputs: Inputs) -> Contenders:
    root = inputs.controlnet
    return ours(dms.PairedImageDataModule, root, batch_size=8) | {"stock": partial(peers.stock_controlnet, root, 8)}


@workload
def segmentation(inputs: Inputs) -> Contenders:
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    transform = v2.Compose([v2.RandomResizedCrop(320, (0.5, 1.0)), v2.RandomHorizontalFlip(), *floats])
    contenders = ours(dms.PairedImageDataModule, inputs.segmentation, train_transform=transform, batch_size=16)
    return contenders | {"stock": partial(peers.stock_segmentation, inputs.segmentation, transform, 16)}


@workload
def rt_detr(inputs: Inputs) -> Contenders:
    root = inputs.objects
    contenders = ours(dms.DetectionDataModule, root / "objects.json", train_transform=detection.rt_detr(), batch_size=8)
    return contenders | {
        name: partial(detection.coco_detection, root, 8, name == "stock, tensors")
        for name in ("stock", "stock, tensors")
    }


@workload
def mosaic(inputs: Inputs) -> Contenders:
    root, options = inputs.objects, {"train_transform": detection.mosaic(), "target_format": "yolo", "batch_size": 16}
    contenders = ours(dms.DetectionDataModule, root / "images", **options)
    return contenders | {
        name: partial(detection.ultralytics, root, 16, "RAM" in name) for name in ("Ultralytics", "Ultralytics, RAM")
    }


@workload
def sdxl(inputs: Inputs) -> Contenders:
    file, tokenizers = inputs.captioned_photos / "captions.json", [tokenizer(77), tokenizer(77)]
    contenders = ours(
        dms.ManifestDataModule,
        file,
        batch_size=4,
        buckets=True,
        image_size=generative.SDXL_SIDE,
        train_transform=[v1.RandomHorizontalFlip(), *generative.SDXL_FLOATS],
        extra_fields=["original_size", "crop_top_left"],
        tokenizer=tokenizers,
    )
    return contenders | {"diffusers": partial(generative.diffusers_sdxl, file, tokenizers, 4)}


def conversations(family: str, inputs: Inputs) -> Contenders:
    file = inputs.conversations / "conversations.json"
    processor = generative.chat_processor(family, file)
    contenders = ours(dms.VisionLanguageDataModule, file, processor=processor, batch_size=8)
    return contenders | {"TRL": partial(generative.trl, file, processor, 8)}


WORKLOADS |= {family: partial(conversations, family) for family in ("llava", "qwen2_vl")}


@workload
def manifest(inputs: Inputs) -> Contenders:
    file = inputs.manifests / "labels.csv"
    return ours(dms.ManifestDataModule, file) | {"stock": partial(peers.stock_manifest, file, TRAIN, 64)}


@workload
def tar_shards(inputs: Inputs) -> Contenders:
    shards = sorted(map(str, inputs.shards.glob("*.tar")))
    return ours(dms.WebDatasetDataModule, shards) | {"webdataset": partial(peers.webdataset, shards, TRAIN, 64)}


@workload
def s3(inputs: Inputs) -> Contenders:
    """From an S3 server on loopback that waits 20 ms before each answer. It shares the cores with the loader."""
    endpoint = inputs.cleanup.enter_context(distant_bucket(inputs.shards, delay=0.02))
    urls = [f"{endpoint}/data/{file.name}" for file in sorted(inputs.shards.glob("*.tar"))]
    return {
        "ours": ours(dms.WebDatasetDataModule, "s3://data/*.tar", storage_options=s3_options(endpoint))["ours"],
        "local disk": ours(dms.WebDatasetDataModule, inputs.shards)["ours"],
        "webdataset": partial(peers.webdataset, urls, TRAIN, 64),
    }


@workload
def huggingface(inputs: Inputs) -> Contenders:
    path = inputs.huggingface
    return ours(dms.HuggingFaceDataModule, path) | {"datasets": partial(peers.huggingface, path, TRAIN, 64)}


@workload
def vision_language(inputs: Inputs) -> Contenders:
    file, processor = inputs.manifests / "prompts.jsonl", clip_processor(224)
    contenders = ours(dms.VisionLanguageDataModule, file, processor=processor, batch_size=16)
    return contenders | {"stock": partial(peers.stock_vision_language, file, processor, 16)}


@workload
def torch_dataset(inputs: Inputs) -> Contenders:
    root = inputs.imagenet
    mine = ours(dms.DatasetDataModule, ImageFolder(root), train_transform=TRAIN)["ours"]
    return {"ours": mine, "stock": folder(root, TRAIN)["stock"]}


@workload
def mixed(inputs: Inputs) -> Contenders:
    roots = inputs.imagenet, inputs.coco
    contenders = ours(dms.MixedDataModule, [dms.ImageFolderDataModule(root) for root in roots])
    return contenders | {"stock": lambda: peers.stock(ConcatDataset([ImageFolder(each, TRAIN) for each in roots]), 64)}


def _timm_recipe() -> Any:
    from timm.data import create_transform

    return create_transform(224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25)


_AUGMENTATIONS: dict[str, Callable[[], Any]] = {
    "a_lambda": lambda: v1.Compose([*CROP, v1.Lambda(lambda image: image), *TO_FLOATS]),
    "rand_augment": lambda: v1.Compose([*CROP, v1.RandAugment(), *TO_FLOATS]),
    "trivial_augment": lambda: v1.Compose([*CROP, v1.TrivialAugmentWide(), *TO_FLOATS, v1.RandomErasing(0.1)]),
    "color_jitter": lambda: v1.Compose([*CROP, v1.ColorJitter(0.4, 0.4, 0.4, 0.1), *TO_FLOATS]),
    "random_erasing": lambda: v1.Compose([*CROP, *TO_FLOATS, v1.RandomErasing(0.25)]),
    "random_rotation": lambda: v1.Compose([v1.RandomRotation(30), *CROP, *TO_FLOATS]),
    "timm": _timm_recipe,
}
WORKLOADS |= {name: lambda inputs, make=make: folder(inputs.imagenet, make()) for name, make in _AUGMENTATIONS.items()}
