import os
import unicodedata

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

from datamodules import DataError, ImageFolderDataModule, OptionError
from tests.data import TO_FLOAT, class_folders, column, encode, folder, ids, jpeg, photo, png, write

JPG = jpeg(0)


def files(root, *names, **options):
    return folder(write(root, dict.fromkeys(names, JPG)), **{"shuffle": False, "val_split": None, **options})


def labelled(module, split="train"):
    return dict(zip(column(module, "id", split), column(module, "label", split), strict=True))


def test_defaults_give_tuples_of_normalised_floats_and_a_tenth_for_validation(tmp_path):
    module = ImageFolderDataModule(class_folders(tmp_path, 40))
    images, labels = next(iter(module.train_dataloader()))
    assert (images.shape, images.dtype, labels.dtype) == ((32, 3, 224, 224), torch.float32, torch.int64)
    assert images.min() < 0
    assert (len(module.train_dataset), len(module.val_dataset), module.test_dataset) == (36, 4, None)
    assert list(next(iter(module.predict_dataloader()))) == ["id", "image", "label"]


def test_it_agrees_with_torchvision(tmp_path):
    theirs = ImageFolder(class_folders(tmp_path, 12, ["b", "A", "c d"]))
    module = folder(tmp_path, shuffle=False)
    assert [(str(tmp_path / id), label) for id, label in labelled(module).items()] == theirs.samples
    assert module.classes == theirs.classes


def test_litter_is_neither_class_nor_sample(tmp_path):
    litter = ".ipynb_checkpoints/1.jpg __MACOSX/a/._1.jpg a/._1.jpg a/@eaDir/1.jpg $RECYCLE.BIN/1.jpg"
    write(tmp_path, {"a/Thumbs.db": "x", "a/1.jpg:Zone.Identifier": "x", "notes/a.txt": "x", "README.md": "x"})
    module = files(tmp_path, "a/1.jpg", "b/deep/er/1.JPEG", "b/no extension", "b/1.jpg_large", *litter.split())
    assert labelled(module) == {"a/1.jpg": 0, "b/1.jpg_large": 1, "b/deep/er/1.JPEG": 1, "b/no extension": 1}
    assert module.classes == ["a", "b"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, {"elsewhere/1.jpg": JPG, "data/a/1.jpg": JPG})
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/2.jpg").symlink_to(tmp_path / "elsewhere/1.jpg")
    (tmp_path / "data/a/again").symlink_to(tmp_path / "data/a")
    (tmp_path / "data/a/up").symlink_to(tmp_path / "data")
    assert labelled(folder("data")).keys() == {"a/1.jpg", "a/2.jpg", "b/1.jpg"}


def test_names_as_macos_and_old_systems_store_them(tmp_path):
    decomposed = unicodedata.normalize("NFD", "bär")
    module = files(tmp_path, f"train/{decomposed}/1.jpg", "val/bär/2.jpg", os.fsdecode(b"train/z/caf\xe9.jpg"))
    assert labelled(module) == {"train/bär/1.jpg": 0, "train/z/caf\\xe9.jpg": 1}
    assert labelled(module, "val") == {"val/bär/2.jpg": 0}


def test_an_empty_class_keeps_its_index_and_digits_sort_by_value(tmp_path, caplog):
    (tmp_path / "2").mkdir()
    assert labelled(files(tmp_path, "1/a.jpg", "10/a.jpg")) == {"1/a.jpg": 0, "10/a.jpg": 2}
    assert "torchvision" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ("Train", "valid", "TEST"),
        ("training_set", "Validation", "test_set"),
        ("cars_train", "val", "cars_test"),
        ("Train_Alphabet", "Val_Alphabet", "Test_Alphabet"),
        ("train1", "valid", "test1"),
    ],
)
def test_split_folders_in_any_spelling(tmp_path, names):
    module = files(tmp_path, f"{names[0]}/a/1.jpg", f"{names[0]}/b/1.jpg", f"{names[1]}/b/2.jpg", f"{names[2]}/a/3.jpg")
    assert (column(module, "label", "val"), column(module, "label", "test")) == ([1], [0])


def test_a_class_named_train_is_no_split(tmp_path):
    assert column(files(tmp_path, "bus/1.jpg", "car/1.jpg", "train/1.jpg", "train/old/1.jpg"), "label") == [0, 1, 2, 2]


@pytest.mark.parametrize("classes", [["negative_test", "positive_test"], ["test_ticket", "train_ticket"]])
def test_classes_with_a_splits_word_in_them(tmp_path, classes):
    assert files(tmp_path, *(f"{name}/1.jpg" for name in classes)).dataset("train").classes == classes


def test_rare_formats_are_read_or_reported(tmp_path):
    read = {"a/1.tga": encode(photo(0), "TGA"), "a/bitmap": encode(photo(0), "BMP"), "c/1.pcx": encode(photo(0), "PCX")}
    module = folder(
        write(tmp_path, {**read, "b/1.dcm": bytes(128) + b"DICM", "chart.svg": "x", "a/folder.ico": "x"}),
        on_error="skip",
    )
    assert (ids(module.predict_dataloader()), list(module.skipped)) == (list(read), ["b/1.dcm"])
    assert module.classes == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["test/1.jpg", "test/unknown/1.jpg"])
def test_an_unlabelled_test_folder_is_for_prediction(tmp_path, name):
    module = files(tmp_path, "train/a/1.jpg", "train/b/1.jpg", name)
    assert (ids(module.predict_dataloader()), module.test_dataset) == ([name], None)


def test_a_flat_folder_gives_dicts_and_has_no_labels_to_ask_for(tmp_path):
    module = files(tmp_path, "1.jpg", "2.jpg", as_tuple="auto")
    assert ids(module.predict_dataloader()) == sorted(ids(module.train_dataloader())) == ["1.jpg", "2.jpg"]
    with pytest.raises(DataError, match="have no labels"):
        module.with_options(as_tuple=["image", "label"]).train_dataloader()


def test_a_split_without_the_labels_that_training_has_is_refused(tmp_path):
    with pytest.raises(DataError, match="no label"):
        files(tmp_path, "train/a/1.jpg", "train/b/1.jpg", "val/2.jpg", as_tuple="auto").val_dataloader()


def test_classes_picks_and_orders(tmp_path):
    write(tmp_path, dict.fromkeys(["a/1.jpg", "b/1.jpg", "c/1.jpg"], JPG))
    module = ImageFolderDataModule(tmp_path, ["c", "a"], as_tuple=None, image_size=8, shuffle=False)
    assert labelled(module) == {"c/1.jpg": 0, "a/1.jpg": 1}


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["train/ant/1.jpg", "train/bee/1.jpg", "val/wasp/1.jpg"], {}, "'wasp', which train has not"),
        (["a/1.jpg", "stray.jpg"], {}, "in no class: 'stray.jpg'"),
        (["train/a/1.jpg", "val/a/1.jpg", "valid/a/1.jpg"], {}, "both the val split"),
        (["cat/1.jpg", "dog/1.jpg"], {"classes": ["cats", "dog"]}, "no folder is named 'cats'"),
        (["a/1.jpg", "a/2.CR2"], {}, "2.CR2 is a camera's raw file"),
        (["PetImages/cat/1.jpg", "PetImages/dog/1.jpg"], {}, "Did you mean the root .*PetImages"),
        (["a/1.txt"], {}, "Found no images"),
    ],
)
def test_layouts_that_would_mislead_are_refused(tmp_path, names, options, message):
    with pytest.raises(DataError, match=message):
        files(tmp_path, *names, **options).setup()


def test_files_that_are_not_images(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "1.npy", np.full(5, ord(name), np.float32))
    module = ImageFolderDataModule(
        tmp_path, loader=np.load, extensions="NPY", shuffle=False, train_transform=np.negative
    )
    values, labels = next(iter(module.train_dataloader()))
    assert (values.tolist(), labels.tolist()) == ([[-97] * 5, [-98] * 5], [0, 1])


def test_a_loader_of_images_gets_the_usual_recipe(tmp_path):
    write(tmp_path, {"a/keep.png": png(0), "a/drop.png": png(1)})
    options = {"is_valid_file": lambda path: "keep" in path}
    (ours,), (theirs,) = (column(folder(tmp_path, loader=each, **options), "image") for each in (None, pil_loader))
    assert torch.equal(ours, theirs)


def test_the_missing_transform_follows_the_given_one(tmp_path):
    transform = [v2.RandomResizedCrop(20), v2.Grayscale(), *TO_FLOAT, v2.Normalize([-1], [0.5])]
    module = folder(class_folders(tmp_path), image_size=None, val_split=4, train_transform=transform)
    images = next(iter(module.val_dataloader()))["image"]
    assert images.shape == (4, 1, 20, 20)
    assert images.min() >= 2


def test_target_transform_gets_the_index(tmp_path):
    class_folders(tmp_path, 3)
    assert column(folder(tmp_path, shuffle=False, target_transform=lambda index: index * 10), "label") == [0, 10, 20]
    with pytest.raises(OptionError, match="class index, not the name"):
        folder(tmp_path, target_transform=lambda name: int(name == "a")).setup()


def test_renaming_gives_a_dict(tmp_path):
    module = ImageFolderDataModule(class_folders(tmp_path), rename={"image": "pixel_values"})
    assert list(module.first_batch()) == ["id", "pixel_values", "label"]


def test_images_beside_the_splits_are_not_lost_in_silence(tmp_path):
    module = files(tmp_path, "train/a/1.jpg", "val/a/2.jpg", "more/a/3.jpg", "notes/read.txt", "cover.jpg")
    with pytest.raises(DataError, match=r"ignore=\['more'\]"):
        module.setup()
    assert labelled(module.with_options(ignore="more")) == {"train/a/1.jpg": 0}


@pytest.mark.parametrize(
    ("names", "label_type", "classes", "labels"),
    [
        (["7", "31.5"], "regression", None, [31.5, 7]),
        (["sea lion", "tern"], "multilabel", ["sea lion", "tern"], [[1, 0], [0, 1]]),
        (["cat", "cat,dog"], "multilabel", ["cat", "dog"], [[1, 0], [1, 1]]),
    ],
)
def test_label_type_says_what_the_folders_names_are(tmp_path, names, label_type, classes, labels):
    module = files(tmp_path, *(f"{name}/1.jpg" for name in names)).with_options(label_type=label_type)
    assert (module.classes, column(module, "label")) == (classes, labels)


def test_a_misspelt_folder_to_ignore(tmp_path):
    with pytest.raises(OptionError, match="Did you mean 'junk'"):
        files(tmp_path, "train/a/1.jpg", "train/junk/2.jpg").with_options(ignore=["jnk"]).setup()
