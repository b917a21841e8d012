"""Checks on real public data, which run when DATAMODULES_SAMPLES names its folder (see docs/benchmarks.md)."""

import gzip
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from torchvision.ops import box_convert
from torchvision.transforms import v2

import datamodules as dms
from datamodules.tools import check
from tests.data import PLAIN, column, gap, hwc, rows, write
from tests.training import fit

pytestmark = pytest.mark.skipif("DATAMODULES_SAMPLES" not in os.environ, reason="needs the public sample sets")
DATA = Path(os.environ.get("DATAMODULES_SAMPLES", "")).absolute()
SMALL = {"image_size": 32, "as_tuple": None}


def counts(module, split):
    return Counter(module.classes[label] for label in column(module, "label", split))


def test_class_folders():
    ants = dms.ImageFolderDataModule(DATA / "hymenoptera_data", **SMALL)
    assert (counts(ants, "train"), counts(ants, "val")) == ({"ants": 124, "bees": 121}, {"ants": 70, "bees": 83})
    cifar = dms.ImageFolderDataModule(DATA / "cifar10-jpg", **SMALL)
    assert [set(counts(cifar, split).values()) for split in ("train", "val", "test")] == [{90}, {10}, {20}]
    assert len(column(dms.ImageFolderDataModule(DATA / "imagenet-sample", **SMALL), "id", "predict")) == 250


def test_mnist(tmp_path):
    """The set has no training images, so the test images stand in for them."""
    for file in DATA.glob("mnist/t10k*"):
        write(
            tmp_path / "MNIST/raw",
            {file.stem.replace("t10k", each): gzip.decompress(file.read_bytes()) for each in ("t10k", "train")},
        )
    labels = column(dms.TorchvisionDataModule("MNIST", tmp_path, False, as_tuple=None, batch_size=500), "label", "test")
    assert (len(labels), labels[:5]) == (10_000, [7, 2, 1, 0, 4])


def test_pairs_and_captions():
    assert len(fit(dms.PairedImageDataModule(DATA / "fill50k", **SMALL), max_epochs=1).ids()) == 200
    assert (
        column(dms.ManifestDataModule(DATA / "fill50k/prompt.json", shuffle=False), "text")[1]
        == "light coral circle with white background"
    )
    coco = dms.ManifestDataModule(DATA / "coco-captions/captions_val2017.json", **SMALL)
    assert Counter(Counter(column(coco, "image_id")).values()) == {5: 50}
    voc = rows(dms.PairedImageDataModule(DATA / "voc-labelme", **PLAIN, batch_size=1).train_dataloader())
    for row in voc:
        assert np.array_equal(
            row["mask"], Image.open(DATA / "voc-labelme/SegmentationClass" / f"{Path(row['id']).stem}.png")
        )
    assert len(voc) == 3
    for rated in (
        dms.ManifestDataModule(DATA / "hf-imagefolder-csv/metadata.csv"),
        dms.HuggingFaceDataModule(DATA / "hf-imagefolder-csv"),
    ):
        assert sorted(column(rated, "rating")) == [3, 5]


def test_tar_shards():
    labelled = dms.WebDatasetDataModule(DATA / "webdataset/sample.tgz", val_split=0, **SMALL)
    assert len(column(labelled, "label")) == 90
    assert len(set(column(dms.WebDatasetDataModule(DATA / "webdataset/*.tar", **SMALL), "id"))) == 11


def on_every_path(folder):
    fused = dms.ImageFolderDataModule(DATA / folder, **PLAIN).predict_dataloader()
    worked = dms.ImageFolderDataModule(DATA / folder, eval_transform=[v2.Lambda(lambda image: image), v2.PILToTensor()])
    for first, *others in zip(rows(fused), rows(fused), rows(worked.predict_dataloader()), strict=True):
        assert all(np.array_equal(first["image"], each["image"]) for each in others)
        yield DATA / folder / first["id"], hwc(first["image"])


def test_exif_orientations():
    gaps = [
        gap(image, ImageOps.exif_transpose(Image.open(file))).max() for file, image in on_every_path("exif-orientation")
    ]
    assert (len(gaps), max(gaps) <= 1) == (18, True)


def test_pngsuite_against_another_decoder():
    import png

    gaps = {}
    for file, image in on_every_path("pngsuite"):
        reader = png.Reader(bytes=file.read_bytes())
        reader.preamble()
        reader.sbit = None  # viewers ignore it
        width, height, lines, info = reader.asRGBA()
        levels = np.array([list(line) for line in lines]).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        gaps[file.name] = gap(image, 255 * (levels[..., :3] * levels[..., 3:] + 1 - levels[..., 3:])).max()
    assert len(gaps) == 161
    assert {name: each for name, each in gaps.items() if each > 2} == {}


def test_the_fused_path_on_photographs():
    transform = v2.Compose([v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()])
    for row in rows(dms.ImageFolderDataModule(DATA / "imagenet-sample", eval_transform=transform).predict_dataloader()):
        image = Image.open(DATA / "imagenet-sample" / row["id"]).convert("RGB")
        found = gap(row["image"], transform(image))
        assert found.max() <= 2 if min(image.size) < 2048 else found.mean() < 0.5


def test_check_names_planted_faults(tmp_path):
    root = shutil.copytree(DATA / "hymenoptera_data", tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in root.glob("*/*"):
        folder.chmod(0o755)
    first, second, third = sorted(root.glob("train/bees/*"))[:3]
    shutil.copyfile(first, root / "val/bees/leak.jpg")
    Image.open(second).resize((250, 180)).save(root / "val/bees/encoded again.jpg", quality=50)
    third.write_bytes(third.read_bytes()[:20_000])
    report = check(dms.ImageFolderDataModule(root))
    assert {"val/bees/leak.jpg", "val/bees/encoded again.jpg"} <= {copy.id for group in report.leaks for copy in group}
    assert [each.id for each in report.unreadable] == [f"train/bees/{third.name}"]


def test_cocos_objects_agree_with_pycocotools():
    (path,) = DATA.glob("coco-objects/**/instances*.json")
    truth = COCO(path)
    data = dms.DetectionDataModule(val=path, targets=["masks"], as_tuple=None)
    for row in rows(data.val_dataloader()):
        own = truth.imgToAnns[int(row["image_id"])]
        boxes = box_convert(torch.tensor([each["bbox"] for each in own]).reshape(-1, 4), "xywh", "xyxy")
        torch.testing.assert_close(row["boxes"].as_subclass(torch.Tensor), boxes, atol=0.02, rtol=0)
        assert [data.classes[label] for label in row["labels"]] == [
            truth.cats[each["category_id"]]["name"] for each in own
        ]
        assert all(np.array_equal(mask, truth.annToMask(each)) for mask, each in zip(row["masks"], own, strict=True))


def test_yolo_and_voc():
    for name, files in (("yolo", "yolo/**/*.txt"), ("yolo-polygons", "yolo-polygons/**/*.txt")):
        data = dms.DetectionDataModule(DATA / name, **SMALL)
        found = sum(len(each) for split in ("train", "val") for each in data.tables[split].take("objects"))
        assert found == sum(len(path.read_text().splitlines()) for path in DATA.glob(files))
    blood = dms.DetectionDataModule(DATA / "bccd")
    assert [len(blood.dataset(split)) for split in ("train", "val", "test")] == [205, 87, 72]
    assert blood.classes[1:] == ["Platelets", "RBC", "WBC"]
