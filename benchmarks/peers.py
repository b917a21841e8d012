"""The peers, each set up as its own documentation advises. Each gives an iterable of batches."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from datamodules.system.limits import usable_cores

CORES = usable_cores()
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def stock(dataset: Any, batch_size: int, shuffle: bool = True, **options: Any) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size, shuffle, num_workers=CORES, persistent_workers=True, **options)


def stock_on_tensors(root: Path, transform: Any, batch_size: int) -> Iterable[Any]:
    """As torchvision advises for speed: its own decoder, and v2's steps on bytes."""
    return stock(ImageFolder(root, as_v2(transform), loader=partial(decode_image, mode="RGB")), batch_size)


def as_v2(step: Any) -> Any:
    if isinstance(step, v1.Compose):
        return v2.Compose([as_v2(each) for each in step.transforms])
    if isinstance(step, v1.ToTensor):
        return v2.ToDtype(torch.float32, scale=True)
    if isinstance(step, v1.Lambda):
        return step
    kind = getattr(v2, type(step).__name__)
    return kind(**{name: value for name, value in vars(step).items() if name in inspect.signature(kind).parameters})


class Mapped:
    def __init__(self, items: Any, load: Callable[[Any], Any]) -> None:
        self.items, self.load = items, load

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.items[index])


def stock_arrays(images: np.ndarray, transform: Any, batch_size: int) -> Iterable[Any]:
    return stock(Mapped(images, lambda image: (transform(Image.fromarray(image)), 0)), batch_size)


def stock_manifest(manifest: Path, transform: Any, batch_size: int) -> Iterable[Any]:
    rows = [line.split(",") for line in manifest.read_text().splitlines()[1:]]
    return stock(Mapped(rows, lambda row: (transform(Image.open(row[0]).convert("RGB")), int(row[1]))), batch_size)


def stock_controlnet(root: Path, batch_size: int) -> Iterable[Any]:
    common = [v1.Resize(512), v1.CenterCrop(512), v1.ToTensor()]
    target, condition = v1.Compose([*common, v1.Normalize([0.5], [0.5])]), v1.Compose(common)

    def load(file: Path) -> Any:
        hint = condition(Image.open(root / "conditioning_images" / file.name).convert("RGB"))
        return target(Image.open(file).convert("RGB")), hint, (root / "prompts" / f"{file.stem}.txt").read_text()

    return stock(Mapped(sorted(root.glob("images/*")), load), batch_size)


def stock_segmentation(root: Path, transform: Any, batch_size: int) -> Iterable[Any]:
    def load(file: Path) -> Any:
        mask = tv_tensors.Mask(np.array(Image.open(root / "masks" / f"{file.stem}.png")))
        image, mask = transform(Image.open(file).convert("RGB"), mask)
        return image, mask.long()

    return stock(Mapped(sorted(root.glob("images/*")), load), batch_size)


def stock_vision_language(manifest: Path, processor: Any, batch_size: int) -> Iterable[Any]:
    def collate(rows: list[dict[str, str]]) -> Any:
        images = [Image.open(row["image"]).convert("RGB") for row in rows]
        batch = processor(images=images, text=[row["prompt"] for row in rows], padding=True, return_tensors="pt")
        return batch["pixel_values"], batch["input_ids"]

    return stock([json.loads(line) for line in manifest.read_text().splitlines()], batch_size, collate_fn=collate)


def webdataset(shards: list[str], transform: Any, batch_size: int) -> Iterable[Any]:
    import webdataset as wds

    samples = wds.WebDataset(shards, shardshuffle=100).shuffle(500).decode("pil").to_tuple("jpg", "cls")
    batches = samples.map_tuple(transform, int).batched(batch_size)
    return DataLoader(batches, None, num_workers=CORES, persistent_workers=True)


def huggingface(path: Path, transform: Any, batch_size: int) -> Iterable[Any]:
    import datasets

    def apply(rows: dict[str, Any]) -> dict[str, Any]:
        return {"image": [transform(image.convert("RGB")) for image in rows["image"]], "label": rows["label"]}

    return stock(datasets.load_from_disk(str(path)).with_transform(apply), batch_size)


def dali_crop(files: Any) -> Any:
    from nvidia.dali import fn

    crop = {"random_area": [0.08, 1.0], "random_aspect_ratio": [0.75, 4 / 3], "num_attempts": 10}
    return fn.decoders.image_random_crop(files, device="cpu", **crop)


def dali_floats(images: Any, flips: bool = True, **crop: Any) -> Any:
    from nvidia.dali import fn, types

    levels = {"mean": [255 * each for each in MEAN], "std": [255 * each for each in STD]}
    mirror = fn.random.coin_flip() if flips else 0
    return fn.crop_mirror_normalize(images, mirror=mirror, dtype=types.FLOAT, **levels, **crop)


def dali_training(files: Any) -> list[Any]:
    from nvidia.dali import fn

    return [dali_floats(fn.resize(dali_crop(files), size=[224, 224]))]


def dali_evaluation(files: Any) -> list[Any]:
    from nvidia.dali import fn

    return [dali_floats(fn.resize(fn.decoders.image(files, device="cpu"), resize_shorter=256), False, crop=[224, 224])]


class Dali:
    """On the CPU, decoding only the crop where there is one. Its output stays in its own buffers, sparing it a copy."""

    def __init__(
        self, root: Path, batch_size: int, graph: Callable[[Any], list[Any]] = dali_training, conditionals: bool = False
    ) -> None:
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=batch_size, num_threads=CORES, device_id=None, enable_conditionals=conditionals)
        def pipeline() -> Any:
            files, labels = fn.readers.file(file_root=str(root), random_shuffle=True, name="files")
            return *graph(files), labels

        self.pipeline = pipeline()
        self.pipeline.build()
        self.steps = self.pipeline.epoch_size("files") // batch_size

    def __iter__(self) -> Iterator[Any]:
        return (self.pipeline.run() for _ in range(self.steps))


def ffcv(source: Path | np.ndarray, beton: Path, batch_size: int) -> Iterable[Any]:
    """From raw pixels, its fastest format. It neither antialiases nor makes batches contiguous."""
    from ffcv import transforms
    from ffcv.fields import IntField, RGBImageField, decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    small = isinstance(source, np.ndarray)
    if not beton.exists():
        dataset = Mapped(source, lambda image: (image, 0)) if small else ImageFolder(source)
        fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
        DatasetWriter(str(beton), fields, page_size=1 << 25, num_workers=CORES).from_indexed_dataset(dataset)
    crop = (
        [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(4)]
        if small
        else [decoders.RandomResizedCropRGBImageDecoder((224, 224))]
    )
    normalise = transforms.NormalizeImage(np.array(MEAN) * 255, np.array(STD) * 255, np.float32)
    image = [*crop, transforms.RandomHorizontalFlip(), normalise, transforms.ToTensor(), transforms.ToTorchImage()]
    pipelines = {"image": image, "label": [decoders.IntDecoder(), transforms.ToTensor()]}
    return Loader(str(beton), batch_size, CORES, os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines)
