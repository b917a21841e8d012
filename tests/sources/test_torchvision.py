import gzip
import hashlib
import pickle

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from PIL import Image

from datamodules import DataError, OptionError, TorchvisionDataModule
from tests.data import PLAIN, column, hwc, jpeg, photo, rows, tar, write
from tests.modules.cases import write_mnist
from tests.servers import http_server


def md5(data):
    return hashlib.md5(data).hexdigest()


def assert_same(module, split, theirs):
    loader = getattr(module, f"{split}_dataloader")()
    assert loader.path.startswith("fused")
    for row, (image, label) in zip(rows(loader), theirs, strict=True):
        assert np.array_equal(hwc(row["image"]).squeeze(), image)
        assert row["label"] == label


def test_mnist_is_downloaded_in_prepare_data_only(tmp_path, monkeypatch):
    served = {
        f"{file.name}.gz": gzip.compress(file.read_bytes()) for file in write_mnist(tmp_path / "made").rglob("*ubyte")
    }
    with http_server(write(tmp_path / "served", served)) as server:
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [f"{server.url}/"])
        monkeypatch.setattr(
            torchvision.datasets.MNIST, "resources", [(name, md5(data)) for name, data in served.items()]
        )
        module = TorchvisionDataModule("mnist", "data", **PLAIN)
        with pytest.raises(DataError, match="cannot open MNIST"):
            module.setup("fit")
        module.prepare_data()
    assert_same(module, "train", torchvision.datasets.MNIST("data"))
    assert_same(module, "test", torchvision.datasets.MNIST("data", train=False))


def test_validation_comes_from_train_and_pil_is_never_used(tmp_path, monkeypatch):
    module = TorchvisionDataModule("MNIST", write_mnist(tmp_path), download=False)
    assert [len(module.dataset(split)) for split in ("train", "val", "test")] == [21, 2, 6]
    expected = (torch.tensor(np.array(photo(0, (28, 28)).convert("L"))) / 255 - 0.1307) / 0.3081
    monkeypatch.delattr(Image, "fromarray")
    images, _ = next(iter(module.test_dataloader()))
    torch.testing.assert_close(images[0, 0], expected)
    with pytest.raises(OptionError, match="has its own"):
        module.with_options(test_split=0.1).setup()


def write_cifar(root, kind, monkeypatch):
    """The real layout with 12 images to a file; torchvision checks the files against sums, which we replace."""
    data = np.stack([np.asarray(photo(n, (32, 32))).transpose(2, 0, 1).ravel() for n in range(12)])
    batch = pickle.dumps(
        {"data": data, "labels" if kind.__name__ == "CIFAR10" else "fine_labels": [n % 3 for n in range(12)]}
    )
    meta = pickle.dumps({kind.meta["key"]: ["plane", "car", "bird"]})
    write(
        root / kind.base_folder,
        {name: batch for name, _ in kind.train_list + kind.test_list} | {kind.meta["filename"]: meta},
    )
    for name in ("train_list", "test_list"):
        monkeypatch.setattr(kind, name, [(file, md5(batch)) for file, _ in getattr(kind, name)])
    monkeypatch.setitem(kind.meta, "md5", md5(meta))
    return root


@pytest.mark.parametrize("kind", [torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100])
def test_cifar(tmp_path, monkeypatch, kind):
    module = TorchvisionDataModule(
        kind.__name__.replace("R", "R-"), write_cifar(tmp_path, kind, monkeypatch), False, **PLAIN
    )
    assert_same(module, "train", kind(tmp_path))
    assert module.classes == ["plane", "car", "bird"]
    usual = module.with_options(train_transform=None, eval_transform=None)
    assert column(usual, "image")[0].shape == (3, 32, 32)
    assert not torch.equal(torch.stack(column(usual, "image")[:12]), torch.stack(column(usual, "image", "test")))


def test_a_set_with_named_splits_and_channels_first(tmp_path, monkeypatch):
    kind = torchvision.datasets.SVHN
    for split in ("train", "test"):
        file = tmp_path / kind.split_list[split][1]
        scipy.io.savemat(file, {"X": np.stack([photo(n, (32, 32)) for n in range(4)], -1), "y": [[1], [10], [2], [1]]})
        monkeypatch.setitem(kind.split_list, split, [None, file.name, md5(file.read_bytes())])
    assert_same(TorchvisionDataModule("svhn", tmp_path, False, **PLAIN), "test", kind(tmp_path, "test"))


def test_imagenet_from_its_archives(tmp_path, monkeypatch):
    synsets = [(1, "n02", "crane, bird", "", 0), (2, "n01", "crane, machine", "", 0)]
    fields = [(name, object) for name in ("id", "wnid", "words", "gloss", "children")]
    scipy.io.savemat(tmp_path / "meta.mat", {"synsets": np.array(synsets, fields)})
    kit = {
        "data/meta.mat": (tmp_path / "meta.mat").read_bytes(),
        "data/ILSVRC2012_validation_ground_truth.txt": "1\n2\n",
    }
    inner = {
        f"{wnid}.tar": tar(tmp_path / "inner", {f"{wnid}_1.JPEG": jpeg(n)}).read_bytes() for n, wnid, *_ in synsets
    }
    contents = {
        "devkit": {f"ILSVRC2012_devkit_t12/{name}": each for name, each in kit.items()},
        "train": inner,
        "val": {"1.JPEG": jpeg(3), "2.JPEG": jpeg(4)},
    }
    known = torchvision.datasets.imagenet.ARCHIVE_META
    for part, members in contents.items():
        file = tar(tmp_path / "data" / known[part][0], members, "w:gz" if part == "devkit" else "w")
        monkeypatch.setitem(known, part, (file.name, md5(file.read_bytes())))
    module = TorchvisionDataModule("ImageNet", "data", **{**PLAIN, "val_split": None})
    assert (module.num_classes, module.test_dataset) == (2, None)
    assert_same(module, "val", torchvision.datasets.ImageNet("data", "val"))


def test_a_misspelt_name():
    with pytest.raises(OptionError, match="Did you mean 'CIFAR10'"):
        TorchvisionDataModule("cifr10").prepare_data()


def test_an_argument_may_choose_other_labels_than_the_stored_ones(tmp_path):
    listed = "Siamese_1 1 1 1\nBengal_1 2 1 2\npug_1 3 2 1\n"
    files = {f"images/{line.split()[0]}.jpg": jpeg(0) for line in listed.splitlines()}
    write(tmp_path / "oxford-iiit-pet", {**files, "annotations/trainval.txt": listed, "annotations/test.txt": listed})
    module = TorchvisionDataModule("OxfordIIITPet", tmp_path, False, arguments={"target_types": "binary-category"})
    assert (module.dataset("test").targets, module.num_classes) == ([0, 0, 1], 2)
