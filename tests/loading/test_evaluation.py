"""Evaluation is never augmented. Named sets, and the training set as evaluation would get it."""

import csv
import random

import albumentations
import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, default_collate, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import datamodules as dms
from datamodules.collate import Mix
from datamodules.tools import check, export_split
from tests.data import TO_FLOAT, class_folders, folder, ids, jpeg, photo, pixels, tar, write
from tests.training import Recorder, in_step_order, on_ranks, succeeded, trainer


def negated(sample):
    return {**sample, "image": -sample["image"]} if random.random() < 2 else sample


def noisy_collate(samples):
    return {**default_collate(samples), "noise": torch.rand(1)}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("option", "function", "remedy"),
    [
        ("sample_transform", negated, "train_sample_transform"),
        ("target_transform", lambda label: label + np.random.randint(1000), "train_sample_transform"),
        ("collate_fn", noisy_collate, "train_collate_fn"),
    ],
)
def test_what_training_shares_with_evaluation_may_not_draw(tmp_path, option, function, remedy, workers):
    module = folder(class_folders(tmp_path), val_split=5, on_error="skip", num_workers=workers, **{option: function})
    assert len(ids(module.train_dataloader())) == 18
    with pytest.raises(dms.OptionError, match=f"{option} draws random numbers.*{remedy}"):
        ids(module.val_dataloader())


def test_a_draw_for_one_late_sample_is_found(tmp_path):
    def rarely(sample):
        return negated(sample) if sample["id"] == "c/020.jpg" else sample

    with pytest.raises(dms.OptionError, match="draws random numbers"):
        ids(folder(class_folders(tmp_path), sample_transform=rarely, num_workers=0).predict_dataloader())


def test_each_side_may_have_its_own(tmp_path):
    def marked(text):
        return lambda sample: {**sample, "steps": sample.get("steps", "") + text}

    plain = folder(class_folders(tmp_path), val_split=5)
    module = plain.with_options(
        sample_transform=marked("both"),
        train_sample_transform=lambda sample: negated(marked(" train")(sample)),
        eval_sample_transform=marked(" eval"),
        train_collate_fn=noisy_collate,
    )
    train, val = next(iter(module.train_dataloader())), next(iter(module.val_dataloader()))
    assert (train["steps"][0], "noise" in train, val["steps"][0], "noise" in val) == (
        "both train",
        True,
        "both eval",
        False,
    )
    assert torch.equal(train["image"], -plain.first_batch()["image"])
    assert "noise" in module.with_options(eval_collate_fn=noisy_collate).first_batch("val")


class Drawn(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return self.draw(index)


def seeds_itself(index):
    torch.manual_seed(index)
    return torch.rand(2)


def test_a_datasets_own_draws_do_not_reach_a_split_that_is_taken_from_it():
    flip = [albumentations.Compose([albumentations.HorizontalFlip()], seed=1)]  # with a generator of its own
    for draw in (lambda index: torch.rand(2), lambda index: flip[0](image=np.asarray(photo(index)))["image"]):
        module = dms.DatasetDataModule(Drawn(draw), val_split=10, num_workers=0)
        with pytest.raises(dms.OptionError, match=r"Drawn draws random numbers.*dataset of its own"):
            list(module.val_dataloader())
        assert len(list(module.with_options(val=Drawn(draw), val_split=None).val_dataloader())) == 1
    batch = dms.DatasetDataModule(Drawn(seeds_itself)).first_batch("predict")
    assert torch.equal(batch, torch.stack([seeds_itself(index) for index in range(30)]))


def test_the_halves_of_a_random_split_share_their_augmentation(tmp_path):
    dataset = ImageFolder(class_folders(tmp_path), v2.Compose([*TO_FLOAT, v2.RandomErasing(1, value=9)]))
    module = dms.DatasetDataModule(*random_split(dataset, [0.7, 0.3]))
    assert (module.first_batch("train")[0].max(), module.first_batch("val")[0].max() <= 1) == (9, True)


def test_a_random_loader_or_hugging_face_transform(tmp_path):
    def augment(batch):
        return {**batch, "image": [torch.rand(3, 4, 4) for _ in batch["image"]]}

    one = datasets.Dataset.from_dict({"image": [photo(0)] * 2, "label": [0, 1]})
    both = datasets.DatasetDict(train=one, validation=one).with_transform(augment)
    loaded = folder(class_folders(tmp_path), val_split=3, loader=lambda path: torch.rand(3, 4, 4))
    for module in (dms.HuggingFaceDataModule(both), loaded):
        with pytest.raises(dms.OptionError, match="Evaluation would be augmented"):
            module.val_dataloader()


def test_the_training_set_without_augmentation(tmp_path):
    options = {"drop_last": True, "sampler": "balanced", "collate_fn": Mix(), "train_sample_transform": negated}
    module = folder(class_folders(tmp_path), eval_batch_size=7, **options)
    loader = module.dataloader("train", augment=False)
    assert [len(batch["id"]) for batch in loader] == [7, 7, 7, 2]
    assert pixels(loader) == pixels(folder(tmp_path).predict_dataloader())
    assert torch.equal(module.dataset("train", augment=False)[0]["image"], next(iter(loader))["image"][0])


@pytest.fixture
def sets(tmp_path):
    write(tmp_path, {f"{n}.jpg": jpeg(n) for n in range(15)})
    lists = {"train": range(6), "clean": range(6, 11), "shifted": [11, 13]}
    write(tmp_path, {f"{name}.csv": "".join(f"{n}.jpg,{'ab'[n % 2]}\n" for n in each) for name, each in lists.items()})
    named = {name: tmp_path / f"{name}.csv" for name in ("clean", "shifted")}
    return dms.ManifestDataModule(tmp_path / "train.csv", named, named, image_size=8, batch_size=2)


def test_named_sets_come_as_a_dict_under_one_class_map(sets):
    for loaders in (sets.val_dataloader(), sets.test_dataloader(), sets.predict_dataloader()):
        assert {name: len(ids(each)) for name, each in loaders.items()} == {"clean": 5, "shifted": 2}
    assert [row["label"] for row in sets.val_dataset["shifted"]] == [1, 1]
    assert (len(sets.train_dataset), ids(sets.dataloader("val/shifted"))) == (6, ["11.jpg", "13.jpg"])
    assert list(check(sets).samples) == ["train", "val/clean", "val/shifted", "test/clean", "test/shifted"]
    with pytest.raises(dms.DataError, match="val/clean"):
        sets.dataloader("val")
    with pytest.raises(dms.OptionError, match="has its own"):
        sets.with_options(val_split=1).setup()
    with pytest.raises(dms.OptionError, match="Only val and test"):
        sets.with_options(train=sets.val).setup()


class BySet(Recorder):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self._scores(list(self.trainer.val_dataloaders)[dataloader_idx], batch)


def _fit_named(module):
    trainer(max_epochs=1).fit(model := BySet(), module)
    return dict(model.seen)


def test_named_sets_are_exact_on_two_ranks(sets):
    ranks, alone = succeeded(on_ranks(2, _fit_named, sets)), _fit_named(sets)
    for name in ("clean", "shifted"):
        assert in_step_order([each[name] for each in ranks]) == in_step_order([alone[name]])


def test_named_sets_of_other_modules(tmp_path):
    tensors = torch.zeros(4, 2), torch.arange(4) % 2
    shards = {name: tar(tmp_path / f"{name}.tar", {"0.jpg": jpeg(0)}) for name in "ab"}
    hub = datasets.DatasetDict({name: datasets.Dataset.from_dict({"image": [photo(0)]}) for name in ("x", "y")})
    modules = [
        dms.DatasetDataModule(tensors, {"a": tensors, "b": [torch.ones(2)]}),
        dms.WebDatasetDataModule(val=shards),
        dms.HuggingFaceDataModule(hub, splits={"val": {"a": "x", "b": "y"}}),
        dms.MixedDataModule([dms.WebDatasetDataModule(val=shards)] * 2),
    ]
    for module in modules:
        assert {name: len(list(each)) for name, each in module.val_dataloader().items()} == {"a": 1, "b": 1}
    by_field = dms.DatasetDataModule(val={"a": tensors[0], "b": tensors[1]})
    assert next(iter(by_field.val_dataloader())).keys() == {"a", "b"}


def test_named_sets_are_exported_and_read_back(sets, tmp_path_factory):
    export_split(sets, out := tmp_path_factory.mktemp("out") / "split")
    again = dms.ImageFolderDataModule(out)
    assert {name: len(table) for name, table in again.tables.items()} == {n: len(t) for n, t in sets.tables.items()}
    assert again.classes == ["a", "b"]


def test_predictions_say_which_set_they_are_from(sets):
    class Predicts(Recorder):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return super().predict_step(batch)

    trainer(callbacks=[dms.PredictionWriter("out.csv")]).predict(Predicts(), sets)
    with open("out.csv") as file:
        assert [row["set"] for row in csv.DictReader(file)] == ["clean"] * 5 + ["shifted"] * 2
