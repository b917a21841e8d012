"""Objects keep their ids, names and places through sample transforms, tools and predictions."""

import json

import lightning
import pytest
import torch
from torchvision.transforms import v2

import datamodules as dms
from datamodules import DataError, OptionError, PredictionWriter, tools
from tests.data import encode, write
from tests.objects.scenes import (
    assert_scenes,
    coco,
    coco_document,
    module,
    pictures,
    samples,
    scene,
    voc_xml,
    yolo_lines,
)
from tests.training import trainer


class Boxes(lightning.LightningModule):
    def __init__(self, change=dict):
        super().__init__()
        self.change = change

    def predict_step(self, batch):
        pairs = zip(batch["boxes"], batch["labels"], strict=True)
        return [self.change({"boxes": boxes, "labels": labels, "scores": labels * 0.1}) for boxes, labels in pairs]


def results(data, path="results.json", change=dict):
    trainer(callbacks=[PredictionWriter(path)]).predict(Boxes(change), data)
    with open(path) as file:
        return json.load(file)


def test_a_sample_transform_cannot_leave_anything_behind(tmp_path):
    flip, scenes = v2.RandomHorizontalFlip(1), coco(tmp_path)
    with pytest.raises(OptionError, match="would move the image, but not its keypoints"):
        module(scenes, targets=["keypoints"], train_sample_transform=flip).first_batch()
    with pytest.raises(OptionError, match="moved the boxes, but not their keypoints"):
        module(scenes, targets=["keypoints"], train_sample_transform=lambda sample: flip(sample)).first_batch()
    with pytest.raises(OptionError, match="original pixels are lost"):
        results(module(scenes, eval_sample_transform=v2.Resize((30, 40))))
    assert results(module(scenes, eval_sample_transform=v2.Grayscale(3))) == results(module(scenes))


def test_packed_shards_keep_their_splits_and_image_ids(tmp_path):
    data = module(coco(tmp_path / "in"), val_split=4)
    tools.pack(data, "packed")
    with pytest.raises(DataError, match="held-out data would be trained on"):
        dms.WebDatasetDataModule("packed").setup()
    assert len(dms.WebDatasetDataModule("packed", columns={"split": None}, val_split=0).train_dataset) == 12
    found = results(dms.WebDatasetDataModule("packed/train-*", "packed/val-*"))
    assert {each["image_id"] for each in found} == {
        100 + int(each["id"][:-4]) for each in samples(data, "val") if len(each["boxes"])
    }


def test_frames_of_several_cameras_have_ids_of_their_own(tmp_path):
    for n in (0, 1, 2, 4):
        write(tmp_path / "in", {f"cam{n}/0.png": encode(scene(n)[0]), f"cam{n}/0.xml": voc_xml(n)})
    assert len({each["image_id"] for each in results(module("in"))}) == 4
    tools.export_split(module("in"), "out")
    assert len(samples(module("out"))) == 4
    red = [
        {each["category_id"] for each in results(module("in", classes=names)) if each["category_id"] > 2}
        for names in (None, ["red"])
    ]
    assert red == [{3}, {3}]


def test_a_split_folder_takes_its_names_from_the_yaml_above_it(tmp_path):
    labels = {f"train/labels/{n}.txt": yolo_lines(n) for n in range(12)}
    write(
        tmp_path, {**pictures("train/images"), **labels, "data.yaml": "train: train/images\nnames: [red, green, blue]"}
    )
    assert_scenes(module("train", classes=["blue", "red", "green"]), range(12))


@pytest.mark.parametrize(
    ("change", "path", "error"),
    [
        (lambda each: {**each, "labels": each["labels"] * 0}, "a.json", "the label 0, but objects have 1 to 3"),
        (lambda each: {**each, "masks": torch.ones(len(each["boxes"]), 14, 14)}, "a.json", r"masks of \(14, 14\)"),
        (dict, "a.csv", r"\.json path"),
    ],
)
def test_predictions_that_would_be_written_wrongly(tmp_path, change, path, error):
    with pytest.raises(OptionError, match=error):
        results(module(coco(tmp_path)), path, change)


def test_a_manifests_other_columns_are_accounted_for(tmp_path):
    write(tmp_path, pictures("images", range(4)))
    rows = [
        {"image": f"images/{n}.png", "bbox": [1, 1, 9, 9], "species": "ab"[n % 2], "width": 320, "height": 240}
        for n in range(4)
    ]
    with pytest.raises(DataError, match=r'columns=\{"label": "species"\}'):
        dms.ManifestDataModule(rows, box_format="xyxy").setup()
    assert dms.ManifestDataModule(rows, box_format="xyxy", columns={"label": None}).classes == [
        "__background__",
        "object",
    ]
    with pytest.raises(DataError, match="says 320×240"):
        dms.ManifestDataModule(rows, box_format="xyxy", columns={"label": "species"}).first_batch()


def test_detrs_boxes_are_fractions_of_the_original_at_any_size(tmp_path):
    sized, plain = (
        module(coco(tmp_path), target_format="detr", image_size=size).first_batch("predict") for size in (64, None)
    )
    torch.testing.assert_close([each["boxes"] for each in sized["labels"]], [each["boxes"] for each in plain["labels"]])


def test_coco_with_its_numbers_in_quotes(tmp_path):
    document = json.loads(json.dumps(coco_document(range(3))), parse_int=str, parse_float=str)
    assert_scenes(module(coco(tmp_path, document, 3), targets=["masks", "keypoints"]), range(3))
