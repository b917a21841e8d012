from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from datamodules import DatasetDataModule, ImageFolderDataModule, ManifestDataModule, MixedDataModule, OptionError
from tests.data import PLAIN, TO_FLOAT, class_folders, column, encode, rows, write


@pytest.fixture
def parts(tmp_path):
    roots = class_folders(tmp_path / "big", 30, ["cat", "dog"]), class_folders(tmp_path / "small", 10, ["ant", "dog"])
    return [ImageFolderDataModule(root) for root in roots]


def test_classes_merge_by_name_and_the_modules_are_left_alone(parts):
    module = MixedDataModule(parts, image_size=8, val_split=0)
    seen = rows(module.train_dataloader())
    assert module.classes == ["ant", "cat", "dog"]
    assert len({row["id"] for row in seen}) == 40
    assert all(row["id"].startswith(f"{row['module']}/{module.classes[row['label']]}/") for row in seen)
    assert (parts[0].num_classes, parts[0].image_size) == (2, None)


def test_weights_give_each_module_its_share_of_training_only(parts):
    module = MixedDataModule(parts, [1, 3], image_size=8)
    assert Counter(column(module, "module")) == {0: 9, 1: 27}
    assert Counter(column(module, "module", "val")) == {0: 3, 1: 1}


def test_each_module_keeps_its_own_transform(parts):
    parts[1].train_transform = [v2.Resize((8, 8)), *TO_FLOAT, v2.Normalize([-100], [1])]
    for row in rows(MixedDataModule(parts, image_size=8).train_dataloader()):
        assert (row["image"].min() > 99) == (row["module"] == 1)


@pytest.mark.parametrize("channels_last", [False, True])
def test_parts_that_draw_into_one_tensor_give_what_they_give_apart(parts, channels_last):
    def epochs():
        options = {"val_split": 0, "batch_size": 7, "on_error": "skip", "channels_last": channels_last}
        loader = MixedDataModule(parts, image_size=8, **options).train_dataloader()
        together = loader.dataset._shared_formats != [None]
        seen = rows(loader) + rows(loader)
        return together, [{key: np.asarray(value).tolist() for key, value in row.items()} for row in seen]

    write(parts[1].root, {"ant/cut.jpg": b"\xff\xd8"})
    together, seen = epochs()
    parts[0].sample_transform = dict
    assert together
    assert epochs() == (False, seen)


def test_tuples_mix_with_dicts(parts):
    tensors = DatasetDataModule((torch.zeros(4, 3, 8, 8), torch.tensor([0, 1, 0, 1])), classes=["dog", "eel"])
    parts[0].image_size = 8
    module = MixedDataModule(
        [parts[0], tensors], as_tuple=["image", "label"], shuffle=False, val_split=0, batch_size=34
    )
    images, labels = next(iter(module.train_dataloader()))
    assert (images.shape, labels[-4:].tolist(), module.classes) == ((34, 3, 8, 8), [1, 2, 1, 2], ["cat", "dog", "eel"])


def test_images_that_modules_share_stay_in_one_split(tmp_path, parts):
    listed = "".join(f"../big/{path.parent.name}/{path.name},x\n" for path in sorted(parts[0].root.glob("*/*")))
    write(tmp_path, {"lists/all.csv": listed})
    module = MixedDataModule([parts[0], ManifestDataModule("lists/all.csv")], val_split=4, test_split=4)
    names = [[id[-7:] for id in module.tables[split].take("id")] for split in ("train", "val", "test")]
    assert sum(len(set(each)) for each in names) == 30
    assert all(set(Counter(each).values()) == {2} for each in names)


def test_a_modules_own_groups_move_whole(parts):
    grouped = parts[0].with_options(group_by=r"(\d)\.jpg", val_split=0.2)
    module = MixedDataModule([grouped, parts[0].with_options(val_split=3)])
    train, val = ({id[-5] for id in module.tables[split].take("id") if id[0] == "0"} for split in ("train", "val"))
    assert (train & val, len(val) > 2) == (set(), True)


def test_groups_that_modules_share_stay_in_one_split(parts):
    module = MixedDataModule(parts, group_by=r"(\d)\.jpg", val_split=0.3)
    train, val = ({id[-5] for id in module.tables[split].take("id")} for split in ("train", "val"))
    assert (train & val, len(train | val)) == (set(), 10)


@pytest.mark.parametrize("option", [{"sampler": "balanced"}, {"on_error": "skip"}, {"collate_fn": list}])
def test_options_that_a_mixture_would_lose_are_refused(parts, option):
    with pytest.raises(OptionError, match=f"{next(iter(option))} on one of its modules"):
        MixedDataModule([parts[0].with_options(**option), parts[1]])


def test_bad_weights(parts):
    with pytest.raises(OptionError, match="a number for each module"):
        MixedDataModule(parts, [1])


def test_a_modules_own_option_stands_even_if_it_is_the_default(parts):
    def val(*modules, **options):
        return MixedDataModule(list(modules), **options).tables["val"].take("id")

    explicit = ImageFolderDataModule(parts[0].root, split_seed=0)
    assert val(explicit, parts[1], split_seed=7)[:3] == val(*parts)[:3] != val(*parts, split_seed=7)[:3]
    with pytest.raises(OptionError, match="split_seed has no effect"):
        val(explicit, split_seed=7)


def test_how_to_decode_and_whether_to_fuse_go_to_the_modules(tmp_path):
    write(tmp_path, {"in/0.png": encode(Image.fromarray(np.full((8, 8), 1000, np.uint16)))})
    data = MixedDataModule([ImageFolderDataModule("in")], pixel_range=(0, 1000), fuse=False, **PLAIN)
    assert (int(data.first_batch()["image"].min()), data.train_dataloader().path.endswith("PILToTensor")) == (255, True)
