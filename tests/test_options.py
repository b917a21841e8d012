import hydra
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from datamodules import ImageFolderDataModule, OptionError
from datamodules.options import cache_limit
from tests.data import class_folders, folder
from tests.modules.cases import module


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batchsize": 8}, "Did you mean 'batch_size'"),
        ({"batch_size": 0}, "from 1 up, not 0"),
        ({"num_workers": "many"}, "whole number"),
        ({"on_error": "skipp"}, "Did you mean 'skip'"),
        ({"shuffle": "no"}, "True or False"),
        ({"cache": "lots"}, "20GB"),
        ({"image_size": [1, 2, 3]}, "height and a width"),
        ({"rank": 2, "world_size": 2}, "go together"),
        ({"collate_fn": {"size": 3}}, "_target_"),
        ({"train_transform": {"size": 3}}, "_target_"),
        ({"as_tuple": ["image", "lable"]}, "Did you mean 'label'"),
        ({"rename": {"image": "label"}}, "two fields one key"),
        ({"prompt_dropout": 0.1}, "need a text field"),
        ({"normalize_on_device": True, "target_transform": abs}, "fully fused"),
    ],
)
def test_a_mistake_is_named(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        next(iter(folder(class_folders(tmp_path, 3), **options).train_dataloader()))


def test_sizes():
    assert [cache_limit(each) for each in ("auto", False, "20GB", "1.5 MiB", 99)] == [None, 0, 20 * 10**9, 3 << 19, 99]


def test_hydras_containers_become_plain_ones(tmp_path):
    made = ImageFolderDataModule(
        class_folders(tmp_path, 3), **OmegaConf.create({"image_size": [8, 12], "classes": ["c", "b", "a"]})
    )
    assert made.first_batch()[0].shape == (3, 3, 8, 12)
    assert type(made.state_dict()["classes"]) is list


def test_a_subclass_may_have_an_init_of_its_own(tmp_path):
    class Mine(ImageFolderDataModule):
        def __init__(self, side, **options):
            super().__init__(class_folders(tmp_path, 3), image_size=side, **options)
            self.save_hyperparameters("side", logger=False)

    assert Mine(side=9, batch_size=2).first_batch()[0].shape == (2, 3, 9, 9)


@pytest.mark.parametrize(
    "options", [{}, {"as_tuple": ["mask", "image"]}, {"rename": {"image": "x"}, "channels_last": True}]
)
def test_normalising_on_the_device_gives_the_same_batches(tmp_path, options):
    plain, late = (
        next(iter(module("paired", tmp_path, normalize_on_device=each, **options).train_dataloader()))
        for each in (False, True)
    )
    for batch in (plain, late):
        if isinstance(batch, dict):
            del batch["id"], batch["text"]
    torch.testing.assert_close(plain, late, rtol=0, atol=0, check_stride=True, check_device=False)


def test_options_may_change_after_setup(tmp_path):
    data = folder(class_folders(tmp_path, 12), shuffle=False)
    assert len(data.dataset("train")) == 12
    data.val_split, data.target_transform = 3, lambda index: -index
    assert (len(data.dataset("train")), data.first_batch("val")["label"].tolist()) == (9, [0, -1, -2])
    with pytest.raises(OptionError, match="Did you mean 'batch_size'"):
        data.with_options(batchsize=2)
    with pytest.raises(OptionError, match="subset="):
        data.train_dataset = []


def test_a_subclass_may_use_the_data_in_a_setup_of_its_own(tmp_path):
    class Counts(ImageFolderDataModule):
        def setup(self, stage=None):
            self.counted = self.num_classes

    data = Counts(class_folders(tmp_path))
    assert (len(data.train_dataloader()), data.counted) == (1, 3)


@pytest.mark.parametrize("library", ["torchvision.transforms", "albumentations"])
def test_a_compose_that_hydra_made_without_converting(tmp_path, library):
    size = {"size": 8} if library != "albumentations" else {"height": 8, "width": 8}
    steps = [{"_target_": f"{library}.CenterCrop", **size}]
    transform = hydra.utils.instantiate({"_target_": f"{library}.Compose", "transforms": steps})
    image = folder(class_folders(tmp_path), train_transform=transform).first_batch()["image"][0]
    assert np.asarray(image).size == 3 * 8 * 8
