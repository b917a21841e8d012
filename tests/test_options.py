import copy
import shutil
import sys

import hydra
import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from datamodules import DataModule, ImageFolderDataModule, OptionError, WebDatasetDataModule
from datamodules.options import cache_limit
from datamodules.table import Arrays, Table, Values
from tests.data import TO_FLOAT, class_folders, folder, ids, pixels
from tests.modules.cases import module
from tests.training import Recorder, SaveAfter, fit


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
        ({"prompt_dropout": 0.1}, "needs a text field"),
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


@pytest.mark.parametrize("rename", [{"imgae": "x"}, {"label": "y", "imgae": "x"}])
def test_a_misspelt_key_to_rename(tmp_path, rename):
    with pytest.raises(OptionError, match="Did you mean 'image'"):
        folder(class_folders(tmp_path, 3), rename=rename).first_batch()


def test_what_comes_from_the_data_needs_no_call_of_setup(tmp_path):
    class_folders(tmp_path, 6)
    assert (folder(tmp_path).classes, len(folder(tmp_path).train_dataset)) == (["a", "b", "c"], 6)
    assert folder(tmp_path).val_dataset is None


def test_a_deep_copy_is_another_module(tmp_path):
    data = folder(class_folders(tmp_path, 6))
    twin = copy.deepcopy(data)
    twin.batch_size = 1
    assert (len(data.train_dataloader()), len(twin.train_dataloader()), data.hparams.batch_size) == (2, 6, 4)


class Clashes(Recorder):
    def __init__(self, batch_size=99):
        super().__init__()
        self.save_hyperparameters()


def test_loggers_record_the_plain_options(tmp_path):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path / "logs")
    data = folder(class_folders(tmp_path / "data", 6), sample_transform=dict)
    data.split_seed = 3
    fit(data, model=Clashes(), max_epochs=1, logger=logger)
    logged = OmegaConf.load(f"{logger.log_dir}/hparams.yaml")
    assert (logged.batch_size, logged["data/batch_size"], logged.split_seed) == (99, 4, 3)
    assert (logged.root, "sample_transform" in logged) == (str(tmp_path / "data"), False)
    assert None not in logged.values()


def test_a_module_is_loaded_from_its_checkpoint(tmp_path):
    root = class_folders(tmp_path / "data", 12)
    for path, transform in (("plain.ckpt", None), ("own.ckpt", TO_FLOAT)):
        data = folder(root, val_split=3, split_seed=4, train_transform=transform)
        whole = fit(data, max_epochs=1, callbacks=[SaveAfter(1, path)])
        if transform:
            with pytest.raises(OptionError, match="does not hold 'train_transform'"):
                ImageFolderDataModule.load_from_checkpoint(path)
        loaded = ImageFolderDataModule.load_from_checkpoint(
            path, **({"train_transform": transform} if transform else {})
        )
        assert pixels(loaded.val_dataloader()) == pixels(data.val_dataloader())
        assert ids(loaded.train_dataloader()) == whole.ids()


class Subclass(ImageFolderDataModule):
    pass


def test_another_class_that_loads_a_checkpoint_takes_its_class_map(tmp_path):
    root = class_folders(tmp_path / "data", 12)
    data = folder(root)
    fit(data, max_epochs=1, callbacks=[SaveAfter(1, "one.ckpt")])
    trained = data.classes
    shutil.rmtree(root / trained[0])
    assert Subclass.load_from_checkpoint("one.ckpt").classes == trained


def test_hparams_hold_no_credentials():
    data = WebDatasetDataModule("https://me:hunter2@127.0.0.1/a.tar", storage_options={"key": "hunter2"})
    assert "hunter2" not in str(data.hparams)
    assert data.hparams.batch_size == 32


def test_lightning_cli_explains_and_sets_the_options(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program"])
    with pytest.raises(SystemExit):
        LightningCLI(Recorder, ImageFolderDataModule, args=["fit", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "The suffixes of the files to use." in shown
    assert "Whether each class gives the same share to a split." in shown
    arguments = [f"--data.root={class_folders(tmp_path, 12)}", "--data.val_split=6", "--trainer.logger=false"]
    assert len(LightningCLI(Recorder, ImageFolderDataModule, args=arguments, run=False).datamodule.val_dataset) == 6


def test_lightning_cli_passes_lists_and_named_sets(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program"])
    arguments = [
        "--data.train=[a.tar, b.tar]",
        "--data.val={clean: c.tar}",
        "--data.test=d.tar",
        "--trainer.logger=false",
    ]
    data = LightningCLI(Recorder, WebDatasetDataModule, args=arguments, run=False).datamodule
    assert (data.train, data.val, data.test) == (["a.tar", "b.tar"], {"clean": "c.tar"}, "d.tar")


def test_an_option_may_be_set_in_hparams(tmp_path):
    data = folder(class_folders(tmp_path, 6))
    data.hparams.batch_size = 1
    assert len(data.train_dataloader()) == 6


@pytest.mark.parametrize("count", [1, 6])
def test_lightning_cli_keeps_a_count_in_a_config_file_whole(tmp_path, monkeypatch, count):
    monkeypatch.setattr(sys, "argv", ["program"])
    options = f"root: {class_folders(tmp_path / 'data', 30)}, val_split: {count}, test_split: {count}, subset: {count}"
    (tmp_path / "run.yaml").write_text(f"data: {{{options}}}\ntrainer: {{logger: false}}")
    data = LightningCLI(Recorder, ImageFolderDataModule, args=["--config=run.yaml"], run=False).datamodule
    assert [len(data.dataset(split)) for split in ("train", "val", "test")] == [count] * 3


def test_a_module_of_ones_own_takes_numpy_arrays():
    class Tiles(DataModule):
        def read(self):
            names = np.array(["b", "a"] * 10)
            images = Arrays(np.zeros((20, 8, 8, 3), np.uint8))
            return {"train": Table({"id": Values(list(map(str, range(20)))), "image": images, "label": Values(names)})}

    data = Tiles()
    assert (data.classes, sorted(data.first_batch("val")["label"].tolist())) == (["a", "b"], [0, 1])
