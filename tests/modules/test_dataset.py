import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from datamodules import DataError, DatasetDataModule, OptionError
from tests.data import TO_FLOAT, class_folders, photo
from tests.training import SaveAfter, fit

X, Y = torch.arange(24.0).view(6, 4), torch.tensor([0, 1, 0, 1, 0, 2])
BYTES = torch.stack([v2.PILToTensor()(photo(n, (8, 8))) for n in range(6)])
Point = namedtuple("Point", "x y")


def first_batch(data, **options):
    return next(iter(DatasetDataModule(data, shuffle=False, val_split=0, **options).train_dataloader()))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (TensorDataset(X, Y), (X, Y)),
        ((X, Y, X.numpy()), (X, Y, X)),
        (X, X),
        ((X, Y.tolist()), (X, Y)),
        (X.bfloat16(), X.bfloat16()),
        ({"x": X, "y": Y}, {"x": X, "y": Y}),
        (list(zip(X, Y.tolist(), strict=True)), (X, Y)),
        (dict(enumerate(X)), X),
        ([Point(*each) for each in zip(X, Y, strict=True)], Point(X, Y)),
        ([{"a": {"b": row}} for row in X], {"a": {"b": X}}),
        (Subset(TensorDataset(X, Y), range(6)), (X, Y)),
    ],
)
def test_samples_keep_their_structure(data, expected):
    batch = first_batch(data)
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected)
    torch.testing.assert_close(first_batch(data, collate_fn=default_collate), expected)


@pytest.mark.parametrize(
    ("images", "transform"),
    [
        (BYTES, v2.Compose([v2.CenterCrop(6), v2.ToDtype(torch.float32, scale=True)])),
        (BYTES.permute(0, 2, 3, 1).numpy(), v1.Compose([v1.CenterCrop(6), v1.ToTensor()])),
        (BYTES, v1.Compose([v1.ToPILImage(), v1.CenterCrop(6), v1.ToTensor()])),
    ],
)
def test_images_in_memory_take_the_fused_path(images, transform):
    loader = DatasetDataModule((images, Y), train_transform=transform, shuffle=False, val_split=0).train_dataloader()
    torch.testing.assert_close(next(iter(loader)), (BYTES[..., 1:7, 1:7] / 255, Y))
    assert loader.path.startswith("fused")


def test_a_transform_gets_the_image_of_any_sample():
    expected = BYTES / 255
    images = [photo(n, (8, 8)) for n in range(6)]
    torch.testing.assert_close(
        first_batch([{"img": each} for each in images], train_transform=TO_FLOAT), {"img": expected}
    )
    torch.testing.assert_close(
        first_batch([(each, 1) for each in images], train_transform=TO_FLOAT, target_transform=float)[0], expected
    )
    torch.testing.assert_close(
        first_batch((expected, Y), train_transform=v2.RandomHorizontalFlip(1)), (expected.flip(3), Y)
    )


def test_torchvisions_labels_are_used_to_stratify(tmp_path):
    module = DatasetDataModule(ImageFolder(class_folders(tmp_path, 30)), image_size=8)
    images, labels = next(iter(module.val_dataloader()))
    assert (module.classes, labels.tolist(), images.shape) == (["a", "b", "c"], [0, 1, 2], (3, 3, 8, 8))


def test_evaluation_gets_the_conversions_but_no_augmentation():
    steps = [v2.RandomCrop(8, 4), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    module = DatasetDataModule((BYTES, Y), (BYTES, Y), train_transform=steps)
    torch.testing.assert_close(next(iter(module.val_dataloader()))[0], BYTES / 255)


def test_training_gets_the_conversions_of_evaluation():
    module = DatasetDataModule(
        (BYTES, Y), eval_transform=v2.ToDtype(torch.float32, scale=True), shuffle=False, val_split=0
    )
    torch.testing.assert_close(module.first_batch()[0], BYTES / 255)


def test_grey_arrays_with_narrow_labels_take_the_usual_recipe():
    images, labels = DatasetDataModule(
        (np.zeros((21, 28, 28), np.uint8), np.arange(21, dtype=np.int32) % 2), image_size=32
    ).first_batch()
    assert (images.shape[1:], labels.dtype) == ((3, 32, 32), torch.int64)


class Fragile:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.float32(1 / (index - 2))


def test_a_failing_item_is_named():
    with pytest.raises(DataError, match="Fragile, item 2: ZeroDivisionError"):
        first_batch(Fragile())


@pytest.mark.parametrize("data", [iter([1]), "a path", DataLoader(X), (X, Y[:2])])
def test_what_is_no_dataset_is_refused(data):
    with pytest.raises(OptionError, match="train"):
        first_batch(data)


def test_items_follow_the_class_map(tmp_path):
    train, val = (ImageFolder(class_folders(tmp_path / name, 6, name), v1.ToTensor()) for name in ("abc", "bc"))
    assert next(iter(DatasetDataModule(train, val).val_dataloader()))[1].tolist() == [1, 1, 1, 2, 2, 2]
    assert first_batch(train, classes=["c", "b", "a"])[1].tolist() == [2, 2, 1, 1, 0, 0]


def test_validation_is_spared_the_datasets_own_augmentation(tmp_path):
    dataset = ImageFolder(class_folders(tmp_path, 30), v1.Compose([v1.ToTensor(), v1.RandomErasing(1, value=9)]))
    module = DatasetDataModule(Subset(dataset, range(30)))
    assert (module.first_batch("train")[0].max(), module.first_batch("val")[0].max() <= 1) == (9, True)


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: ConcatDataset([dataset, dataset])])
def test_validation_keeps_the_datasets_own_functions(tmp_path, wrap):
    steps = [v1.ToTensor(), v1.RandomErasing(1, value=9), lambda image: image + 10]
    module = DatasetDataModule(wrap(ImageFolder(class_folders(tmp_path, 30), v1.Compose(steps))), val_split=6)
    train, val = (module.first_batch(split)[0] for split in ("train", "val"))
    assert (train.max(), val.min() >= 10, val.max() <= 11) == (19, True, True)


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(1)])
def test_a_datasets_own_random_function_cannot_be_validated_on(tmp_path, draw):
    dataset = ImageFolder(class_folders(tmp_path, 30), v1.Compose([v1.ToTensor(), lambda image: image + draw()]))
    with pytest.raises(OptionError, match=r"Evaluation would be augmented.*val_split=0"):
        DatasetDataModule(dataset).val_dataloader()
    assert len(DatasetDataModule(dataset, val_split=0).first_batch()[0]) == 30


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, inner, **attributes):
        self.inner, self.itself = inner, self
        vars(self).update(attributes)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.tfms(self.inner[index][0])


def test_validation_is_spared_augmentation_under_any_name_and_wrapper(tmp_path):
    inner = ImageFolder(class_folders(tmp_path, 30), v1.Compose([v1.ToTensor(), v1.RandomErasing(1, value=-9)]))
    module = DatasetDataModule(Wrapper(inner, tfms=v2.Compose([v2.RandomErasing(1, value=9)])), val_split=6)
    train, val = module.first_batch("train"), module.first_batch("val")
    assert (train.min(), train.max(), val.min() >= 0, val.max() <= 1) == (-9, 9, True, True)


class Forwarding(Wrapper):
    def __getattr__(self, name):
        return getattr(self.inner, name)


class Ducklike:
    def __init__(self):
        self.transform = v2.RandomErasing(1, value=9)

    def __getitem__(self, index):
        return self.transform(torch.zeros(3, 16, 16)), 0


def test_validation_is_spared_augmentation_behind_odd_wrappers():
    module = DatasetDataModule(Forwarding(Subset(Ducklike(), range(9)), tfms=torch.clone), val_split=3)
    assert (module.first_batch("train").max(), module.first_batch("val").max()) == (9, 0)


def test_a_dataset_is_trained_on_as_it_is_when_only_evaluation_has_a_transform():
    module = DatasetDataModule([torch.ones(1, 2, 2)], eval_transform=v2.Normalize([1], [1]))
    assert module.first_batch().min() == 1


def test_validation_is_spared_the_datasets_own_albumentations():
    import albumentations

    class Pictures:
        transform = None

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.transform(image=np.zeros((8, 8, 3), np.uint8))["image"]

    dataset = Pictures()
    dataset.transform = albumentations.Compose([albumentations.RandomCrop(4, 6), albumentations.InvertImg(p=0.999)])
    module = DatasetDataModule(dataset, val_split=2)
    train, val = module.first_batch("train"), module.first_batch("val")
    assert (train.min(), val.max(), val.shape) == (255, 0, (2, 4, 6, 3))


def test_partners_move_with_the_image_or_are_refused():
    flip, masks = v2.RandomHorizontalFlip(1), BYTES[:, 0]
    typed = [(tv_tensors.Image(image), tv_tensors.Mask(mask)) for image, mask in zip(BYTES, masks, strict=True)]
    torch.testing.assert_close(first_batch(typed, train_transform=flip), (BYTES.flip(3), masks.flip(2)))
    for data in ({"image": BYTES, "mask": masks}, TensorDataset(BYTES, masks)):
        with pytest.raises(OptionError, match="sample_transform"):
            first_batch(data, train_transform=flip)


def test_arrays_reach_a_transform_as_they_were_given():
    import albumentations

    arrays = BYTES.permute(0, 2, 3, 1).numpy()
    for data, transform in [
        (arrays, lambda array: v1.ToTensor()(array)),
        (arrays / np.float32(255), v1.ToTensor()),
        (list(arrays), [v2.ToImage(), v2.RandomInvert(0), v2.ToDtype(torch.float32, scale=True)]),
        (arrays, albumentations.Compose([albumentations.ToFloat()])),
    ]:
        torch.testing.assert_close(first_batch(data, train_transform=transform), BYTES / 255)


def test_a_stream_that_knows_its_length_keeps_it():
    class Sized(IterableDataset):
        def __len__(self):
            return 9

        def __iter__(self):
            return ({"id": str(n), "image": torch.ones(3, 1, 1)} for n in range(9))

    options = {"max_epochs": 2, "val_check_interval": 0.5}
    whole = fit(DatasetDataModule(Sized(), Sized(), batch_size=2), callbacks=[SaveAfter(3, "saved.ckpt")], **options)
    assert len(whole.ids()) == 18
    assert fit(DatasetDataModule(Sized(), Sized(), batch_size=2), "saved.ckpt", **options).ids() == whole.ids()[6:]


def test_a_transform_that_is_set_after_setup_applies():
    module = DatasetDataModule(BYTES, shuffle=False)
    module.setup()
    module.train_transform = v2.RandomHorizontalFlip(1)
    assert torch.equal(next(iter(module.train_dataloader())), BYTES.flip(3))


def test_images_that_are_normalised_already_do_not_get_the_default_recipe():
    module = DatasetDataModule(list(BYTES / 128 - 1), buckets=[(4, 4)])
    with pytest.raises(OptionError, match="normalise once more"):
        module.first_batch()
    assert module.with_options(train_transform=[]).first_batch().abs().max() <= 1


def test_several_datasets_for_one_split_need_names():
    with pytest.raises(OptionError, match="name each in a dict"):
        DatasetDataModule(val=[TensorDataset(X)] * 2).setup()
    assert list(DatasetDataModule(X, {"clean": X, "noisy": X}).val_dataloader()) == ["clean", "noisy"]


def test_a_missing_label_stays_missing_under_another_class_map():
    class Partly(list):
        classes = ("a", "b")

    assert first_batch(Partly([(X[0], 0), (X[1], -1)]), classes=["b", "a"])[1].tolist() == [1, -1]
