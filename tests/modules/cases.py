"""The same 23 samples, kept in every way that a module reads."""

import json
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import Dataset
from torchvision.transforms import v2

import datamodules as dms
from tests.data import class_folders, encode, jpeg, photo, png, tar, write
from tests.objects.scenes import coco
from tests.tiny import clip_processor

COUNT = 23
NAMES = ["ant", "bee", "cat"]
LISTED = [(f"img/{n}.jpg", NAMES[n % 3]) for n in range(COUNT)]

CASES = {}


def case(build):
    """`build` writes its files, and returns a module's class, and the arguments that it reads them with."""
    CASES[build.__name__] = cache(build)
    return build


def module(name, root, **options):
    kind, arguments = CASES[name](root / name)
    return kind(**{"image_size": 16, "batch_size": 4, "val_split": 5, "as_tuple": None, **arguments, **options})


def listed_images(root):
    return write(root, {path: jpeg(n) for n, (path, _) in enumerate(LISTED)})


@case
def image_folder(root):
    return dms.ImageFolderDataModule, {"root": class_folders(root, COUNT, NAMES)}


@case
def manifest(root):
    write(listed_images(root), {"list.txt": "".join(f"{path}, {label}\n" for path, label in LISTED)})
    return dms.ManifestDataModule, {"train": root / "list.txt"}


@case
def parquet(root):
    root.mkdir()
    pq.write_table(
        pa.table({"image": [jpeg(n) for n in range(COUNT)], "label": [label for _, label in LISTED]}),
        root / "a.parquet",
        7,
    )
    return dms.ManifestDataModule, {"train": root / "a.parquet"}


def write_mnist(root, counts=(COUNT, 6), name="MNIST"):
    for prefix, count in zip(("train", "t10k"), counts, strict=True):
        pixels = b"".join(photo(n, (28, 28)).convert("L").tobytes() for n in range(count))
        images = b"\0\0\x08\x03" + b"".join(side.to_bytes(4) for side in (count, 28, 28)) + pixels
        labels = b"\0\0\x08\x01" + count.to_bytes(4) + bytes(n % 3 for n in range(count))
        write(root / name / "raw", {f"{prefix}-images-idx3-ubyte": images, f"{prefix}-labels-idx1-ubyte": labels})
    return root


@case
def torchvision(root):
    return dms.TorchvisionDataModule, {
        "name": "FashionMNIST",
        "root": write_mnist(root, name="FashionMNIST"),
        "download": False,
    }


@case
def paired(root):
    for n in range(COUNT):
        mask = encode(photo(n).convert("L").point(lambda level: level // 90))
        write(
            root,
            {
                f"images/{n}.jpg": jpeg(n),
                f"conditioning_images/{n}.png": png(n),
                f"masks/{n}.png": mask,
                f"prompts/{n}.txt": f"number {n}",
            },
        )
    return dms.PairedImageDataModule, {"root": root}


@case
def webdataset(root):
    tar(root / "only.tar", [each for n in range(COUNT) for each in ((f"{n}.jpg", jpeg(n)), (f"{n}.cls", str(n % 3)))])
    return dms.WebDatasetDataModule, {"train": root / "only.tar"}


@case
def huggingface(root):
    import datasets

    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    rows = {"img": [{"bytes": jpeg(n), "path": None} for n in range(COUNT)], "label": [n % 3 for n in range(COUNT)]}
    datasets.Dataset.from_dict(rows, features).save_to_disk(root)
    return dms.HuggingFaceDataModule, {"path": root}


@case
def vision_language(root):
    write(
        listed_images(root),
        {"a.json": json.dumps([{"image": path, "prompts": [f"a {label}?"]} for path, label in LISTED])},
    )
    clip_processor().save_pretrained(root / "processor")
    arguments = {"train": root / "a.json", "processor": clip_processor()}
    return dms.VisionLanguageDataModule, arguments


@case
def detection(root):
    steps = [dms.Mosaic(16), v2.RandomIoUCrop(), v2.Resize((16, 16)), v2.ToImage()]
    return dms.DetectionDataModule, {"train": coco(root, count=COUNT), "train_transform": steps, "targets": ["masks"]}


class Augmenting(Dataset):
    """Draws from torch's global generator, as users' datasets do."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return {"id": str(self.numbers[index]), "image": torch.rand(3, 8, 8), "label": index % 3}


@case
def dataset(root):
    return dms.DatasetDataModule, {
        "train": Augmenting(range(5, COUNT)),
        "val": Augmenting(range(5)),
        "val_split": None,
        "image_size": None,
    }


@case
def mixed(root):
    first, second = class_folders(root / "a", 12, NAMES[:2]), class_folders(root / "b", 11, NAMES[1:], start=12)
    parts = [dms.ImageFolderDataModule(first, val_split=2), dms.ImageFolderDataModule(second, val_split=3)]
    return dms.MixedDataModule, {"modules": parts}
