"""Whole pipelines, as other libraries hand them out."""

import numpy as np
import pytest
import torch
import transformers
from timm.data import auto_augment, create_transform
from torchvision import models
from torchvision.transforms import v2

from datamodules import DatasetDataModule, OptionError
from tests.data import TO_FLOAT, class_folders, encode, folder, gap, photo, pixels, rows, write
from tests.transforms.test_edits import fused, least_p_value, library_results

SIZES = [(91, 60), (60, 97), (64, 64)]


def open_clip_transform(training, **augmentation):
    from open_clip import image_transform

    return image_transform(24, training, aug_cfg=augmentation)


def loaded(root, transform, **options):
    write(root, {f"a/{number}.png": encode(photo(number, size)) for number, size in enumerate(SIZES)})
    loader = folder(root, train_transform=transform, shuffle=False, **options).train_dataloader()
    return [row["image"] for row in rows(loader)], loader.path


FIXED = {
    "weights": models.ResNet50_Weights.IMAGENET1K_V2.transforms,
    "bicubic weights": models.EfficientNet_B0_Weights.DEFAULT.transforms,
    "segmentation weights": lambda: models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms(resize_size=40),
    "timm": lambda: create_transform(32, interpolation="bicubic"),
    "open_clip": lambda: open_clip_transform(False),
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("make", FIXED.values(), ids=FIXED)
def test_fixed_pipelines_give_their_own_pixels(tmp_path, make, fuse):
    transform = make()
    images, path = loaded(tmp_path, transform, fuse=fuse)
    assert path.startswith("fused") == fuse
    for number, image in enumerate(images):
        assert gap(image, transform(photo(number, SIZES[number]))).mean() <= fuse * 0.5 / 255 / 0.22


SMALL = {"size": {"shortest_edge": 32}, "crop_size": {"height": 29, "width": 29}}
PROCESSORS = {
    "CLIPImageProcessor": (SMALL, True),
    "BitImageProcessor": (SMALL, True),
    "ViTImageProcessor": ({"size": {"height": 20, "width": 30}, "do_normalize": False}, True),
    "SiglipImageProcessor": ({"do_rescale": False}, True),
    "ConvNextImageProcessor": ({"size": {"shortest_edge": 32}}, True),
    "MobileViTImageProcessor": (SMALL, False),  # it also reverses the channels
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_an_image_processor_gives_its_pixel_values(tmp_path, name):
    options, is_fused = PROCESSORS[name]
    processor = getattr(transformers, name)(**options)
    for fuse in (True, False):
        images, path = loaded(tmp_path, processor, fuse=fuse)
        assert path.startswith("fused") if fuse and is_fused else path.endswith(name)
        for number, image in enumerate(images):
            expected = processor(photo(number, SIZES[number]), return_tensors="pt")["pixel_values"][0]
            assert gap(image, expected).mean() <= 0.5 * float(expected.max() - expected.min()) / 200
    torch.testing.assert_close(
        *(
            folder(tmp_path, train_transform=processor, image_size=None).first_batch(each)["image"].shape[1:]
            for each in ("train", "predict")
        )
    )


@pytest.mark.parametrize("rescales", [True, False])
def test_an_image_processor_takes_floats_as_it_would_itself(tmp_path, rescales):
    steps = [*TO_FLOAT, transformers.ViTImageProcessor(size={"height": 20, "width": 20}, do_rescale=rescales)]
    torch.testing.assert_close(loaded(tmp_path, steps)[0], loaded(tmp_path, steps, fuse=False)[0], atol=0.01, rtol=0)


def test_lightlys_transforms_are_fused_on_arrays():
    from lightly.transforms import SimCLRTransform

    data = torch.zeros(4, 3, 32, 32, dtype=torch.uint8), torch.arange(4)
    assert (
        DatasetDataModule(data, train_transform=SimCLRTransform(32), val_split=0)
        .train_dataloader()
        .path.startswith("fused")
    )


def test_a_jitter_of_fixed_factors_has_one_order_in_evaluation(tmp_path):
    write(tmp_path, {f"a/{number}.png": encode(photo(0)) for number in range(12)})
    steps = [v2.ColorJitter((0.6, 0.6), (1.9, 1.9), (1.9, 1.9)), v2.PILToTensor()]
    (only,) = {
        image for _, image in pixels(folder(tmp_path, train_transform=steps, image_size=None).predict_dataloader())
    }
    assert only != v2.PILToTensor()(photo(0)).contiguous().numpy().tobytes()


def test_open_clips_training_follows_its_distribution():
    transform = open_clip_transform(True, color_jitter=(0.4, 0.4, 0.4, 0), color_jitter_prob=0.8, gray_scale_prob=0.2)
    image, program = photo(3, (30, 28)), fused(transform)
    assert least_p_value([program(image, seed) for seed in range(2000)], library_results([transform], image)) > 1e-4


@pytest.mark.parametrize("name", ["SimCLR", "BYOL", "DINO", "MoCoV2", "SimSiam", "VICReg", "SwaV", "MSN"])
def test_lightlys_transforms_are_fused_views(tmp_path, name):
    from lightly import transforms

    transform = getattr(transforms, f"{name}Transform")()
    module = folder(class_folders(tmp_path, 6), train_transform=transform, val_split=3, image_size=None)
    assert module.train_dataloader().path.startswith("fused")
    assert [view.shape[1:] for view in module.first_batch()["image"]] == [view.shape for view in transform(photo(0))]
    assert module.first_batch("val")["image"].shape == (3, 3, 224, 224)


def test_lightlys_views_follow_its_distribution():
    from lightly.transforms import DINOTransform

    transform = DINOTransform(20, local_crop_size=12, n_local_views=1, cj_hue=0, rr_prob=0.3, normalize=None)
    image, program = photo(3, (30, 28)), fused(transform)
    ours, theirs = [program(image, seed) for seed in range(2000)], library_results([transform], image)
    for view in range(3):
        assert least_p_value([each[view] for each in ours], [each[view] for each in theirs]) > 1e-4


RECIPE = create_transform(24, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5, re_mode="pixel")


@pytest.mark.parametrize("channels_last", [False, True])
def test_edited_pixels_depend_only_on_seed_epoch_and_position(tmp_path, channels_last):
    def two_epochs(**options):
        loader = folder(tmp_path, train_transform=RECIPE, **options).train_dataloader()
        return pixels(loader), pixels(loader)

    class_folders(tmp_path, 24)
    first, second = two_epochs(cache=False, num_workers=0)
    assert not set(first) & set(second)
    assert two_epochs(num_workers=3, batch_size=7, channels_last=channels_last) == (first, second)
    shares = [two_epochs(rank=rank, world_size=2)[1] for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == sorted(second)
    assert two_epochs(seed=1)[0] != first


def test_small_arrays_go_through_several_passes_together():
    images = np.stack([np.asarray(photo(number, (20, 20))) for number in range(9)])
    steps = [
        v2.RandAugment(),
        v2.RandomCrop(20, 3),
        v2.ColorJitter(0.5),
        v2.RandomResize(9, 30),
        v2.Resize(8),
        *TO_FLOAT,
    ]
    module = DatasetDataModule((images, np.zeros(9, int)), train_transform=steps, val_split=0, batch_size=9)
    singly = torch.cat([each for each, _ in module.with_options(batch_size=1).train_dataloader()])
    assert torch.equal(module.first_batch()[0], singly)


def test_a_policy_that_is_changed_in_place_does_not_go_on_as_it_was(tmp_path):
    policy = auto_augment.rand_augment_transform("rand-m5")
    loader = folder(class_folders(tmp_path, 4), train_transform=[policy, *TO_FLOAT]).train_dataloader()
    assert len(rows(loader) + rows(loader)) == 8
    policy.ops[3].magnitude = 9
    with pytest.raises(OptionError, match="changed in place"):
        rows(loader)


def test_normalize_on_device_refuses_to_lose_an_erasing(tmp_path):
    module = folder(class_folders(tmp_path, 4), train_transform=RECIPE, normalize_on_device=True)
    with pytest.raises(OptionError, match="erases"):
        module.train_dataloader()
    module.train_transform = [v2.RandAugment(), v2.RandomErasing(1), *TO_FLOAT]
    on_host = module.with_options(normalize_on_device=False)
    torch.testing.assert_close(*(next(iter(each.train_dataloader()))["image"] for each in (module, on_host)))
