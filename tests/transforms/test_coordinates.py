"""What lies in an image's frame moves with it, or the transform is refused."""

import json
import re

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from datamodules import DataError, DatasetDataModule, ManifestDataModule, OptionError
from datamodules.collate import CenterCrop, Mix
from tests.data import TO_FLOAT, photo, png, write

FLIP = [v2.RandomHorizontalFlip(1), *TO_FLOAT]


def manifest(root, fields, **options):
    write(root, {"0.png": png(0), "list.jsonl": 4 * (json.dumps({"image": "0.png", **fields}) + "\n")})
    return ManifestDataModule(root / "list.jsonl", **{"image_size": 8, **options})


def advice(error):
    return json.loads(re.search(r"kinds=(\{.*\})", str(error.value))[1])


@pytest.mark.parametrize(
    "fields",
    [
        {"BBox": [1, 2, 3, 4]},
        {"face_landmarks": "3 4 5.5 6"},
        {"objects": [{"name": "cat", "box": {"x": 1, "y": 2, "w": 3, "h": 4}}]},
        {"marks": [[1, 2], [3, 4]]},
        {"xmin": 1, "ymin": 2, "xmax": 3, "ymax": 4},
        {"nose_x": 1.5, "nose_y": 2.5},
        {"eyeX": 1.5, "eyeY": 2.5},
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"train_transform": FLIP}, {"train_transform": TO_FLOAT, "collate_fn": CenterCrop()}]
)
def test_coordinates_are_not_left_behind(tmp_path, fields, options):
    with pytest.raises(OptionError, match="stay behind") as error:
        manifest(tmp_path, fields, **options).train_dataloader()
    assert fields.keys() <= manifest(tmp_path, fields, kinds=advice(error), **options).first_batch().keys()
    assert manifest(tmp_path, fields, as_tuple=["image"], **options).first_batch()[0].ndim == 4
    assert (
        fields.keys()
        <= manifest(tmp_path, fields, train_transform=[v2.ColorJitter(0.2), *TO_FLOAT]).first_batch().keys()
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"box": 12},
        {"points": 3.5},
        {"embedding": [0.1] * 9},
        {"x": 1},
        {"checkpoint": "1 2"},
        {"box": "A1 B2"},
        {"label": 0.5},
        {"spacing_x": 1, "spacing_y": 1},
        {"label": [0.2, 0.3, 0.5]},
    ],
)
def test_other_values_pass(tmp_path, fields):
    assert manifest(tmp_path, fields).first_batch()["image"].shape == (4, 3, 8, 8)


def test_a_label_of_several_numbers_gets_no_crop_that_the_user_did_not_choose(tmp_path):
    fields = {"label": [0.25, 0.75]}
    for options in ({}, {"eval_transform": TO_FLOAT}):
        with pytest.raises(OptionError, match="'label' may hold points") as error:
            manifest(tmp_path, fields, **options).train_dataloader()
    for options in ({"kinds": advice(error)}, {"train_transform": [v2.Resize((8, 8)), *TO_FLOAT]}):
        assert manifest(tmp_path, fields, **options).first_batch("predict")["label"].tolist() == [[0.25, 0.75]] * 4


def test_a_misspelt_kind(tmp_path):
    with pytest.raises(OptionError, match="Did you mean 'bbox'"):
        manifest(tmp_path, {"bbox": [1, 2, 3, 4]}, kinds={"bbx": "value"}).setup()


@pytest.mark.parametrize(
    "sample",
    [
        (photo(0), {"boxes": torch.tensor([[1, 2, 3, 4]])}),
        (photo(0), np.array([[1.0, 2, 3, 4]])),
        (photo(0), [{"bbox": [1, 2, 3, 4]}]),
        {"image": photo(0), "keypoints": [3, 4]},
    ],
)
def test_plain_coordinates_in_a_datasets_sample(sample):
    module = DatasetDataModule([sample], train_transform=FLIP, on_error="skip")
    with pytest.raises(OptionError, match="stay behind") as error:
        module.first_batch()
    assert len(module.with_options(kinds=advice(error)).first_batch()) == 2


def test_torchvisions_types_move_at_any_depth():
    image = v2.PILToTensor()(photo(0))
    target = {"points": [tv_tensors.KeyPoints([[3, 4]], canvas_size=(30, 40))], "masks": tv_tensors.Mask(image[:1])}
    module = DatasetDataModule([{"label": torch.ones(1), "image": image, "target": target}], train_transform=FLIP[0])
    (sample,) = module.first_batch(collate_fn=list)
    assert torch.equal(sample["image"], image.flip(2))
    assert torch.equal(sample["target"]["masks"], image[:1].flip(2))
    assert sample["target"]["points"][0].tolist() == [[36, 4]]


def test_mix_refuses_masks():
    with pytest.raises(OptionError, match="masks"):
        Mix(num_classes=2)([{"image": torch.ones(3, 4, 4), "mask": torch.ones(4, 4).long(), "label": 0}] * 2)


@pytest.mark.parametrize("label", [[16, 32], [1, 2, 2, 3]])
def test_whole_numbers_that_could_be_classes_or_a_place(tmp_path, label):
    with pytest.raises(DataError, match="label_type"):
        manifest(tmp_path, {"label": label}).setup()
    assert manifest(tmp_path, {"label": label}, label_type="multilabel").num_classes == max(label) + 1


def test_a_box_after_the_class_under_the_default_recipe():
    with pytest.raises(OptionError, match="'2' may hold"):
        DatasetDataModule([(photo(0), 1, torch.tensor([1.0, 2, 30, 20]))], image_size=8).first_batch()
