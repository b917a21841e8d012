import albumentations
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from datamodules import ImageFolderDataModule, OptionError, PairedImageDataModule
from tests.data import TO_FLOAT, class_folders, encode, png, write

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
def test_the_default_geometry_ends_in_albumentations_conversions(tmp_path, given, split, size, shape):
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


def mean_of(root, split, **options):
    write(root, {f"{'ab'[n % 2]}/{n}.png": encode(Image.new("RGB", (40, 30), (200, 90, 20))) for n in range(6)})
    return ImageFolderDataModule(root, val_split=2, **options).first_batch(split)[0].float().mean((0, 2, 3))


def to_bgr(image):
    return image.flip(0)


@pytest.mark.parametrize(
    "fixed",
    [
        [v1.RandomSolarize(100, p=1), *TO_FLOAT],
        [v2.RandomGrayscale(1), *TO_FLOAT],
        [v2.RandomApply([v2.RandomPosterize(2, 1), v2.RandomRotation((180, 180))], 1), *TO_FLOAT],
        [v1.ColorJitter(brightness=(0.5, 0.5)), v1.ToTensor()],
        [v2.RandomChoice([v2.RandomInvert(1)]), *TO_FLOAT],
        [v1.ToTensor(), to_bgr, v1.Lambda(torch.sqrt)],
        [albumentations.Compose([albumentations.ToSepia(p=1), albumentations.InvertImg(p=1), *TO_MINUS_TEN])],
    ],
)
@pytest.mark.parametrize("given", ["train_transform", "eval_transform"])
def test_both_sides_get_every_fixed_step(tmp_path, fixed, given):
    options = {given: [v2.RandomResizedCrop(8) if given == "train_transform" else v2.Resize((8, 8)), *fixed]}
    torch.testing.assert_close(mean_of(tmp_path, "val", **options), mean_of(tmp_path, "train", **options))


def test_clahe_that_always_applies_is_kept_at_its_middle_strength(tmp_path):
    def ending(limit):
        return albumentations.Compose([albumentations.CLAHE(limit, p=1), *TO_MINUS_TEN])

    assert torch.equal(
        images(tmp_path, "val", train_transform=ending(3)), images(tmp_path, "val", eval_transform=ending((2, 2)))
    )


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomInvert(0.99),
        v2.GaussianBlur(3),
        v2.ColorJitter(hue=0.1),
        v2.RandomAffine(0, shear=9),
        v2.RandomAffine(0, (0.2, 0)),
        v2.RandomChoice([v2.RandomInvert(1), v2.RandomEqualize(1)]),
        v2.RandomOrder([v2.RandAugment(), v2.RandomZoomOut(p=1)]),
        v2.RandomApply([v2.Lambda(to_bgr)], 0.5),
    ],
)
def test_evaluation_gets_no_random_step(tmp_path, step):
    assert torch.equal(
        images(tmp_path, "val", train_transform=[step, *TO_FLOAT]), images(tmp_path, "val", eval_transform=TO_FLOAT)
    )


def test_evaluation_follows_timm_with_its_filter(tmp_path):
    from timm.data import create_transform

    train = create_transform(28, is_training=True, interpolation="bicubic", auto_augment="rand-m9", re_prob=0.5)
    followed = images(tmp_path, "val", train_transform=train)
    assert torch.equal(followed, images(tmp_path, "val", eval_transform=create_transform(28, interpolation="bicubic")))


def test_timms_to_tensor_does_not_scale(tmp_path):
    from timm.data.transforms import ToTensor

    assert mean_of(tmp_path, "val", train_transform=ToTensor()).tolist() == [200, 90, 20]


def test_evaluation_follows_behind_a_loader_that_gives_tensors(tmp_path):
    options = {
        "loader": lambda path: torch.ones(5, 20, 20),
        "train_transform": [v2.RandomCrop(8), v2.Normalize([3], [1])],
    }
    assert torch.equal(images(tmp_path, "val", **options), torch.full((3, 5, 8, 8), -2.0))


class Noisy:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, image):
        return image + self.generator.random()


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        (albumentations.Compose([albumentations.RandomSizedCrop((8, 9), (8, 8))]), "RandomSizedCrop"),
        ([v2.RandomResize(8, 16)], "RandomResize"),
        ([v2.RandomChoice([v2.Resize((8, 8)), v2.RandomCrop(8)])], "RandomChoice"),
        ([*TO_FLOAT, torch.rand_like], "rand_like"),
        ([*TO_FLOAT, Noisy()], "Noisy"),
    ],
)
def test_what_cannot_be_followed_asks_for_an_eval_transform(tmp_path, steps, name):
    with pytest.raises(OptionError, match=f"{name} .*eval_transform"):
        images(tmp_path, "val", train_transform=steps, on_error="skip")
    assert len(images(tmp_path, "val", train_transform=steps, eval_transform=TO_FLOAT)) == 3


def stripes(root, *sizes):
    for n, size in enumerate(sizes):
        mask = Image.fromarray(np.tile(np.arange(10, dtype=np.uint8), (4, 1))).resize(size, 0)
        write(root, {f"images/{n}.png": png(n, size), f"masks/{n}.png": encode(mask)})
    return PairedImageDataModule(root, val_split=1)


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": 32},
        {"image_size": 32, "buckets": True},
        {"train_transform": [v2.RandomResizedCrop(32), *TO_FLOAT]},
        {"train_transform": [v2.RandomCrop(16), *TO_FLOAT]},
        {"train_transform": albumentations.Compose([albumentations.RandomResizedCrop((32, 32))])},
    ],
)
def test_evaluation_scores_the_whole_mask(tmp_path, options):
    module = stripes(tmp_path, *[(120, 24)] * 3).with_options(**options)
    assert module.first_batch("val")["mask"].unique().tolist() == list(range(10))


def test_masks_of_several_sizes_cannot_follow_a_crop(tmp_path):
    module = stripes(tmp_path, (60, 30), (50, 40), (30, 70))
    module = module.with_options(val_split=2, train_transform=[v2.RandomCrop(16), *TO_FLOAT])
    with pytest.raises(OptionError, match="set image_size"):
        module.val_dataloader()
    assert module.with_options(image_size=20).first_batch("val")["mask"].shape == (2, 20, 20)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize((24, 24)), *TO_FLOAT],
        albumentations.Compose([albumentations.LongestMaxSize(24), albumentations.PadIfNeeded(24, 24), *TO_MINUS_TEN]),
    ],
)
def test_an_image_size_that_training_has_anyway_changes_nothing(tmp_path, steps):
    followed = images(tmp_path, "val", train_transform=steps, image_size=24)
    assert torch.equal(followed, images(tmp_path, "val", eval_transform=steps))
