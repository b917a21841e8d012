import io
import json

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from datamodules import (
    DataError,
    DatasetDataModule,
    ManifestDataModule,
    MixedDataModule,
    OptionError,
    WebDatasetDataModule,
)
from datamodules.tools import export_split, pack
from tests.data import PLAIN, class_folders, column, folder, jpeg, png, rows, tar, write
from tests.modules.cases import CASES, module
from tests.servers import http_server

STORED = [name for name in CASES if name not in ("dataset", "vision_language")]


def content(data, split):
    """What the samples hold, whatever their ids and order."""

    def summary(row):
        images = [
            np.broadcast_to(row[field], (3, *row[field].shape[-2:])).tobytes()
            for field in ("image", "conditioning_image", "mask")
            if field in row
        ]
        return images, "label" in row and data.classes[row["label"]], row.get("text")

    return sorted(map(summary, rows(data.dataloader(split))))


def plain(name, root):
    return module(name, root, **{**PLAIN, "val_split": 5, "shuffle": True})


@pytest.mark.parametrize("name", STORED)
def test_packed_shards_and_manifests_read_back_the_same(tmp_path, name):
    source = plain(name, tmp_path)
    shards = pack(source, "packed", shard_bytes=20_000)
    export_split(source, "listed", "manifest")
    options = {**PLAIN, "val_split": None}
    for copy in (
        WebDatasetDataModule(shards["train"], shards["val"], **options),
        ManifestDataModule("listed/train.jsonl", "listed/val.jsonl", **options),
    ):
        assert [content(copy, split) for split in ("train", "val")] == [
            content(source, split) for split in ("train", "val")
        ]
    assert len(shards["train"]) > 1


def test_other_libraries_read_packed_shards(tmp_path):
    import datasets
    import webdataset

    root = write(class_folders(tmp_path / "data", 6), {"a/z.png": png(9)})
    (shard,) = pack(folder(root), "packed")["train"]
    expected = {
        str(path.relative_to(root)): (path.read_bytes(), "abc".index(path.parent.name)) for path in root.glob("*/*")
    }
    theirs = webdataset.WebDataset(str(shard), shardshuffle=False).to_tuple("json", "jpg;png", "cls")
    assert {json.loads(details)["id"]: (image, int(label)) for details, image, label in theirs} == expected
    for row in datasets.load_dataset("webdataset", data_files=str(shard), split="train"):
        data, label = expected.pop(row["json"]["id"])
        assert (np.array_equal(row.get("jpg") or row["png"], Image.open(io.BytesIO(data))), row["cls"]) == (True, label)
    assert not expected


def test_tensors_pack_as_arrays_and_prompts_as_text(tmp_path):
    assert column(WebDatasetDataModule(pack(module("vision_language", tmp_path), "a")["val"], **PLAIN), "text")[
        0
    ].endswith("?")
    (shard,) = pack(module("dataset", tmp_path), "b")["val"]
    assert shard.read_bytes().count(b"\x93NUMPY") == 5


@pytest.mark.parametrize("method", ["copy", "symlink", "hardlink"])
@pytest.mark.parametrize("name", ["image_folder", "webdataset"])
def test_class_folders_read_back_the_same(tmp_path, name, method):
    source = plain(name, tmp_path)
    assert export_split(source, "out", method) == {"train": 18, "val": 5}
    copy = folder("out", **{**PLAIN, "val_split": None})
    assert [content(copy, split) for split in ("train", "val")] == [
        content(source, split) for split in ("train", "val")
    ]


def test_names_cannot_leave_the_destination_or_collide(tmp_path):
    members = {"../../0.jpg": jpeg(0), "../../0.cls": "../x", "0.jpg": jpeg(1), "0.cls": "../x"}
    export_split(WebDatasetDataModule(tar(tmp_path / "a.tar", members), val_split=0), "deep/out")
    assert sorted(path.name for path in tmp_path.glob("deep/out/train/x/*/*")) == ["0-1.jpg", "0.jpg"]


def test_a_failure_leaves_nothing_behind(tmp_path):
    root = write(class_folders(tmp_path / "data", 6), {"c/bad.jpg": b""})
    with pytest.raises(DataError, match=r"bad\.jpg"):
        pack(folder(root), "out")
    with pytest.raises(OptionError, match="manifest"):
        export_split(module("paired", tmp_path / "data"), "out")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
    assert export_split(folder(root, on_error="skip", classes=["a", "b", "c"]), "out") == {"train": 6}


@pytest.mark.parametrize(
    ("cells", "options"),
    [(["10", "20"], {"label_type": "regression"}), (["z|a", "a"], {"label_type": "multilabel", "classes": ["z", "a"]})],
)
def test_packing_keeps_the_kind_of_label(tmp_path, cells, options):
    write(tmp_path, {"0.png": png(0), "a.csv": "image,label\n" + "".join(f"0.png,{cell}\n" for cell in cells)})
    source = ManifestDataModule("a.csv", **PLAIN, **options)
    copy = WebDatasetDataModule(pack(source, "packed")["train"], **PLAIN)
    assert (column(copy, "label"), copy.classes) == (column(source, "label"), source.classes)


def test_packs_with_different_classes_are_not_merged_by_number(tmp_path):
    shards = [
        pack(folder(class_folders(tmp_path / name, 2, name)), f"packed-{name}")["train"][0] for name in ("ab", "bc")
    ]
    with pytest.raises(DataError, match="number their classes differently"):
        WebDatasetDataModule(shards).setup()


def test_a_torch_datasets_labels_follow_the_modules_classes(tmp_path):
    pets = DatasetDataModule(ImageFolder(write(tmp_path / "pets", {"cat/0.png": png(0)})), val_split=0)
    ants = folder(write(tmp_path / "ants", {"ant/0.png": png(1)}))
    export_split(MixedDataModule([MixedDataModule([pets]), ants]), "out")
    assert sorted(path.name for path in (tmp_path / "out/train").iterdir()) == ["ant", "cat"]


@pytest.mark.parametrize("remote", [False, True])
def test_the_captions_of_a_packed_image_stay_in_one_split(tmp_path, remote):
    write(tmp_path / "data", {f"{n}.jpg": jpeg(n, (120, 90)) for n in range(10)})
    records = [{"image": f"{n}.jpg", "text": [f"{n} {word}" for word in "abc"]} for n in range(10)]
    write(tmp_path / "data", {"all.json": json.dumps(records)})
    pack(ManifestDataModule(tmp_path / "data/all.json"), tmp_path / "packed")
    with http_server(tmp_path) as server:
        module = WebDatasetDataModule(f"{server.url if remote else tmp_path}/packed/train-000000.tar", val_split=0.3)
        train, val = ({text[0] for text in module.tables[split].take("text")} for split in ("train", "val"))
    assert (len(train), len(val), train & val) == (7, 3, set())
