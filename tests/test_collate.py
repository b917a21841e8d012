import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from datamodules import DatasetDataModule
from datamodules.collate import CenterCrop, Collate, Concatenate, Mix, Pad
from datamodules.system.seeding import reseed
from tests.data import TO_FLOAT, class_folders, folder, jpeg, photo, write

SAMPLES = [
    {"image": torch.ones(3, 4, 6), "mask": torch.ones(4, 6).long(), "tokens": [1, 2], "label": 0},
    {"image": torch.ones(3, 6, 2), "mask": torch.ones(6, 2).long(), "tokens": [3], "label": 1},
]


def test_the_default_stacks_what_it_can_and_puts_strings_first():
    picture = photo(0)
    batch = Collate()(
        [
            {
                "x": np.ones(2),
                "box": [1, 2],
                "pil": picture,
                "maybe": n or None,
                "text": "a",
                "views": [torch.ones(1)] * 2,
            }
            for n in range(2)
        ]
    )
    assert next(iter(batch)) == "text"
    assert (batch["x"].shape, batch["box"].tolist(), batch["pil"], batch["maybe"]) == (
        (2, 2),
        [[1, 2]] * 2,
        [picture] * 2,
        [None, 1],
    )
    assert [each.shape for each in batch["views"]] == [(2, 1)] * 2
    ragged = Collate()(SAMPLES)
    assert (type(ragged["image"]), ragged["tokens"], ragged["label"].tolist()) == (list, [[1, 2], [3]], [0, 1])


def test_pad():
    batch = Pad(value=-1)(SAMPLES)
    assert batch["image"].shape == (2, 3, 6, 6)
    assert torch.equal(batch["image"][:, 0] == 1, batch["image_mask"])
    assert torch.equal(batch["mask"] == 255, ~batch["image_mask"])
    assert (batch["tokens"].tolist(), batch["tokens_mask"].tolist()) == (
        [[1, 2], [3, -1]],
        [[True, True], [True, False]],
    )


def test_masks_in_tuples_and_the_modules_ignore_index():
    pairs = [(sample["image"], sample["mask"].byte()) for sample in SAMPLES]
    assert Pad()(pairs)[1].unique().tolist() == [1, 255]
    assert CenterCrop()(pairs)[1].shape == (2, 4, 2)
    module = DatasetDataModule(pairs, collate_fn=Pad(), ignore_index=-100)
    assert module.first_batch()[1].unique().tolist() == [-100, 1]


def test_mixed_numbers_and_nested_views():
    assert Pad()([{"x": [1]}, {"x": [0.5, 2]}])["x"].tolist() == [[1, 0], [0.5, 2]]
    large, small = Collate()([{"views": ([torch.ones(4)] * 2, [torch.ones(1)] * 3)}] * 5)["views"]
    assert [each.shape for each in large + small] == [(5, 4)] * 2 + [(5, 1)] * 3


def test_center_crop_and_concatenate():
    batch = CenterCrop()(SAMPLES)
    assert (batch["image"].shape, batch["mask"].shape) == ((2, 3, 4, 2), (2, 4, 2))
    rows, labels = Concatenate()([(torch.ones(2, 5), 0), (torch.ones(3, 5), 1)])
    assert (rows.shape, labels.tolist()) == ((5, 5), [0, 1])


def test_components_stay_on_the_fused_path(tmp_path):
    write(tmp_path, {"a/0.jpg": jpeg(0, (20, 10)), "a/1.jpg": jpeg(0, (8, 30))})
    loader = folder(
        tmp_path, train_transform=TO_FLOAT, collate_fn=Pad(), as_tuple=["image", "image_mask"]
    ).train_dataloader()
    assert [each.shape for each in next(iter(loader))] == [(2, 3, 30, 20), (2, 30, 20)]
    assert loader.path.startswith("fused")


def test_mix_is_seeded_and_for_training_only(tmp_path):
    module = folder(class_folders(tmp_path), collate_fn=Mix(mixup_alpha=2), val_split=4, as_tuple="auto")
    batches = list(module.train_dataloader())
    torch.testing.assert_close(batches, list(module.with_options(num_workers=0).train_dataloader()))
    labels = torch.cat([labels for _, labels in batches])
    torch.testing.assert_close(labels.sum(1), torch.ones(19))
    assert labels.amax(1).min() < 0.9
    assert next(iter(module.val_dataloader()))[1].dtype == torch.int64


def _mixed(mix, dtype=torch.float32, count=5):
    """Each image is flat, at 50 times its label."""
    return mix([(torch.full((3, 40, 50), 50 * label, dtype=dtype), label) for label in range(count)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("switch_prob", [0, 1])
def test_mixed_labels_say_what_is_in_the_images(dtype, switch_prob):
    torch.manual_seed(0)
    for _ in range(20):
        images, labels = _mixed(Mix(1, 1, 5, switch_prob=switch_prob), dtype)
        assert images.dtype == dtype
        torch.testing.assert_close(images.float().mean((1, 2, 3)), labels @ torch.arange(5.0) * 50, atol=0.51, rtol=0)


def test_mixing_follows_timms_distribution():
    from timm.data import Mixup

    settings = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "prob": 0.7, "switch_prob": 0.3, "label_smoothing": 0.1}
    reseed(0)
    images, timms = (
        torch.stack([torch.full((3, 40, 50), 50.0 * label) for label in range(2)]),
        Mixup(num_classes=4, **settings),
    )
    ours = [_mixed(Mix(num_classes=4, **settings), count=2) for _ in range(1500)]
    theirs = [timms(images.clone(), torch.arange(2)) for _ in range(1500)]
    for summary in (lambda batch: batch[1][0, 0], lambda batch: batch[1][0, 3], lambda batch: batch[0][0].std()):
        samples = ([round(float(summary(batch)), 4) for batch in batches] for batches in (ours, theirs))
        assert stats.ks_2samp(*samples).pvalue > 0.001


def test_mix_stays_on_the_fused_path_and_leaves_the_callers_data_alone(tmp_path):
    module = folder(class_folders(tmp_path), collate_fn=Mix(1, 1))
    loader, state = module.train_dataloader(), torch.get_rng_state()
    assert loader.path.startswith("fused")
    turned = module.with_options(channels_last=True).train_dataloader()
    for batch, other in zip(loader, turned, strict=True):
        assert torch.equal(batch["image"], other["image"])
    assert torch.equal(state, torch.get_rng_state())
    data = torch.rand(8, 3, 6, 6), torch.arange(8)
    before = data[0].clone()
    list(
        DatasetDataModule(data, collate_fn=Mix(1, 1), train_transform=[], shuffle=False, val_split=0).train_dataloader()
    )
    assert torch.equal(data[0], before)


def test_a_function_gets_tuples_and_may_return_a_generator(tmp_path):
    module = folder(
        class_folders(tmp_path, 3),
        as_tuple="auto",
        shuffle=False,
        collate_fn=lambda samples: (list(each) for each in zip(*samples, strict=True)),
    )
    images, labels = batch = next(iter(module.train_dataloader()))
    assert (type(batch), images[0].shape, labels) == (tuple, (3, 16, 16), [0, 1, 2])


def test_channels_last_survives_workers(tmp_path):
    transform = [v2.Resize((64, 64)), v2.JPEG((30, 90)), *TO_FLOAT]
    module = folder(class_folders(tmp_path), train_transform=transform)
    plain, last = (
        next(iter(module.with_options(channels_last=each).train_dataloader()))["image"] for each in (False, True)
    )
    assert (plain.is_contiguous(), last.is_contiguous(memory_format=torch.channels_last)) == (True, True)
    assert torch.equal(plain, last)


def test_center_crop_takes_pil_images_and_arrays():
    pairs = [(photo(n, size), torch.ones(size[::-1]).long()) for n, size in enumerate([(20, 10), (8, 30)])]
    images, masks = CenterCrop()(pairs)
    assert ([each.size for each in images], masks.shape) == ([(8, 10)] * 2, (2, 10, 8))
    arrays = CenterCrop()([np.asarray(image) for image, _ in pairs])
    assert np.array_equal(arrays, np.stack(images))
