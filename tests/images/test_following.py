import albumentations
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from datamodules import ImageFolderDataModule, OptionError
from tests.data import class_folders

TO_MINUS_TEN = [albumentations.Normalize(mean=11, std=1), albumentations.ToTensorV2()]
AUGMENT = [
    albumentations.InvertImg(p=0.9),
    albumentations.Rotate(p=1),
    albumentations.OneOf([albumentations.Rotate(), albumentations.Blur()], p=1),
]


def images(root, split, **options):
    return ImageFolderDataModule(class_folders(root, 30), **options).first_batch(split)[0]


@pytest.mark.parametrize(
    ("train", "evaluate"),
    [
        ([albumentations.Resize(12, 20)], [albumentations.Resize(12, 20)]),
        (
            [albumentations.RandomResizedCrop((14, 14))],
            [albumentations.SmallestMaxSize(16), albumentations.CenterCrop(14, 14)],
        ),
        (
            [albumentations.Sequential([albumentations.PadIfNeeded(48, 48), albumentations.RandomCrop(44, 40)], p=1)],
            [albumentations.PadIfNeeded(48, 48), albumentations.CenterCrop(44, 40)],
        ),
        ([albumentations.RandomCrop(4, 4, p=0.5), albumentations.Resize(9, 9)], [albumentations.Resize(9, 9)]),
    ],
)
def test_evaluation_follows_albumentations(tmp_path, train, evaluate):
    followed = images(tmp_path, "val", train_transform=albumentations.Compose([*train, *AUGMENT, *TO_MINUS_TEN]))
    written_out = images(tmp_path, "val", eval_transform=albumentations.Compose([*evaluate, *TO_MINUS_TEN]))
    assert torch.equal(followed, written_out)


@pytest.mark.parametrize(
    ("given", "split", "size", "shape"),
    [("eval_transform", "train", None, (12, 20)), ("train_transform", "val", 8, (8, 8))],
)
def test_the_usual_geometry_ends_in_albumentations_conversions(tmp_path, given, split, size, shape):
    transform = albumentations.Compose([albumentations.Resize(12, 20), *TO_MINUS_TEN])
    batch = images(tmp_path, split, image_size=size, **{given: transform})
    assert batch.shape[1:] == (3, *shape)
    assert -11.01 <= batch.min() < batch.max() <= -9.99


def test_albumentations_comes_last(tmp_path):
    with pytest.raises(OptionError, match="as the last step"):
        images(tmp_path, "train", train_transform=[albumentations.Resize(8, 8), v2.PILToTensor()])


@pytest.mark.parametrize(
    ("evaluate", "size"),
    [
        (v1.ToTensor(), (30, 40)),
        ([lambda image: image.resize((224, 224)), v1.ToTensor()], (224, 224)),
        ([v1.Resize(24), v1.ToTensor(), v1.Normalize(0.5, 0.5)], (24, 24)),
        (
            albumentations.Compose(
                [albumentations.LongestMaxSize(24), albumentations.PadIfNeeded(24, 24), *TO_MINUS_TEN]
            ),
            (24, 24),
        ),
    ],
)
def test_training_keeps_the_scale_of_an_evaluation_without_a_fixed_size(tmp_path, evaluate, size):
    assert images(tmp_path, "train", eval_transform=evaluate).shape[2:] == size
