"""Generated data, and ways to read a module back."""

import io
import tarfile

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from datamodules import ImageFolderDataModule

TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
AS_BYTES = v2.PILToTensor()
# Samples as they are stored: in order, unsplit and untransformed.
PLAIN = {"shuffle": False, "val_split": 0, "as_tuple": None, "train_transform": AS_BYTES, "eval_transform": AS_BYTES}


def photo(seed, size=(40, 30)):
    """Smooth colours with some fine grain, as a camera gives."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (size[1] // 12 + 3, size[0] // 12 + 3, 3), dtype=np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + random.normal(0, 4, smooth.shape)).clip(0, 255).astype(np.uint8))


def noise(seed, size=(40, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def encode(image, kind="PNG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def png(seed, size=(40, 30)):
    return encode(photo(seed, size))


def jpeg(seed, size=(40, 30), **options):
    return encode(photo(seed, size), "JPEG", **{"quality": 90, **options})


def npy(array, save=np.save):
    save(out := io.BytesIO(), array)
    return out.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def class_folders(root, count=23, classes="abc", size=(40, 30), start=0):
    return write(root, {f"{classes[n % len(classes)]}/{n:03}.jpg": jpeg(n, size) for n in range(start, start + count)})


def folder(root, **options):
    return ImageFolderDataModule(
        root, **{"image_size": 16, "batch_size": 4, "val_split": 0, "as_tuple": None, **options}
    )


def rows(loader):
    """One pass, as a dict for each sample."""
    return [{key: values[at] for key, values in batch.items()} for batch in loader for at in range(len(batch["id"]))]


def column(module, name, split="train"):
    values = [row[name] for row in rows(getattr(module, f"{split}_dataloader")())]
    return [value.tolist() if isinstance(value, torch.Tensor) and value.ndim < 2 else value for value in values]


def ids(loader):
    return [id for batch in loader for id in batch["id"]]


def pixels(loader):
    """Each sample's id and the bytes of its image, in order."""
    return [(row["id"], row["image"].contiguous().numpy().tobytes()) for row in rows(loader)]


def hwc(image):
    return image.permute(1, 2, 0).numpy()


def gap(first, second):
    return np.abs(np.asarray(first, np.float64) - np.asarray(second, np.float64))
