import pickle
import random

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from datamodules import DatasetDataModule, ImageFolderDataModule, MixedDataModule, OptionError, Views
from datamodules.collate import Mix, Pad
from datamodules.loading import reader
from tests.data import AS_BYTES, TO_FLOAT, class_folders, folder, jpeg, photo, write
from tests.transforms.test_pairs import assert_aligned, triples

LARGE = [v2.RandomResizedCrop(24), v2.ColorJitter(0.4, 0.4), *TO_FLOAT, v2.Normalize([0.5], [0.5])]
SMALL = [v2.RandomResizedCrop(8, (0.05, 0.2)), v2.GaussianBlur(3), *LARGE[2:]]
VIEWS = Views(LARGE, LARGE, SMALL)


def epoch(loader):
    return [torch.cat(view) for view in zip(*(batch["image"] for batch in loader), strict=True)]


@pytest.fixture
def root(tmp_path):
    return class_folders(tmp_path / "photos", 9, size=(300, 200))


@pytest.mark.parametrize("fuse", [True, False])
def test_a_batch_has_a_tensor_for_each_view_and_evaluation_follows_the_first(root, fuse):
    module = ImageFolderDataModule(root, train_transform=VIEWS, batch_size=4, val_split=3, fuse=fuse)
    views, labels = module.first_batch()
    assert [tuple(view.shape) for view in views] == [(4, 3, 24, 24), (4, 3, 24, 24), (4, 3, 8, 8)]
    assert (type(views), len(labels)) == (list, 4)
    assert not any(map(torch.equal, *views[:2]))
    assert torch.equal(module.first_batch("val")[0], module.with_options(train_transform=LARGE).first_batch("val")[0])
    assert [tuple(view.shape) for view in module.train_dataset[0][0]] == [(3, 24, 24), (3, 24, 24), (3, 8, 8)]


@pytest.mark.parametrize(
    "transform",
    [
        VIEWS,
        [v2.Resize(40), VIEWS],
        Views(*([v2.Resize(side), v2.RandomCrop(16), AS_BYTES] for side in (20, 60))),
        Views(LARGE, [v2.JPEG((20, 90)), *SMALL]),
    ],
)
def test_views_do_not_depend_on_the_cache_or_the_workers(root, transform):
    cached = folder(root, train_transform=transform, num_workers=2).train_dataloader()
    plain = folder(root, train_transform=transform, num_workers=0, cache=False, batch_size=2).train_dataloader()
    for _ in range(2):
        torch.testing.assert_close(epoch(cached), epoch(plain), atol=0, rtol=0)


@pytest.mark.parametrize(("cache", "decodes"), [(False, 18), (True, 9)])
def test_an_image_is_decoded_once_for_all_its_views(root, monkeypatch, cache, decodes):
    calls, decode = [], reader.decode
    monkeypatch.setattr(reader, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    loader = folder(root, train_transform=VIEWS, cache=cache, num_workers=0).train_dataloader()
    assert len(epoch(loader) + epoch(loader)) == 6
    assert len(calls) == decodes


def test_steps_before_the_views_are_drawn_once(root):
    transform = v2.Compose([v2.RandomCrop(20), v2.RandAugment(), Views(AS_BYTES, [v2.RandomInvert(1), AS_BYTES])])
    first, second = epoch(folder(root, train_transform=transform).train_dataloader())
    assert torch.equal(first, 255 - second)


def _crop_with(generator):
    def crop(image):
        left = int(generator.random() * 250)
        return image.crop((left, 0, left + 20, 20))

    return crop


@pytest.mark.parametrize("generator", [random, np.random])
def test_your_own_steps_draw_alike_before_the_views_and_apart_within_them(root, generator):
    crop = _crop_with(generator)
    assert torch.equal(*folder(root, train_transform=[crop, Views(AS_BYTES, AS_BYTES)]).first_batch()["image"])
    apart = [v2.RandomApply([v2.JPEG(90)]), Views([crop, AS_BYTES], [crop, AS_BYTES])]
    assert not any(map(torch.equal, *folder(root, train_transform=apart).first_batch()["image"]))


def test_views_by_albumentations_differ(root):
    import albumentations

    view = albumentations.Compose([albumentations.RandomCrop(32, 32), albumentations.ToTensorV2()])
    assert not any(map(torch.equal, *folder(root, train_transform=Views(view, view)).first_batch()["image"]))


def test_a_cache_dir_serves_no_reduced_picture_to_views_that_need_more(tmp_path):
    root, tiny = class_folders(tmp_path / "photos", 2, size=(600, 600)), [v2.RandomResizedCrop(16, (0.5, 1)), AS_BYTES]
    epoch(folder(root, train_transform=Views(v2.Compose(tiny)), cache_dir="kept").train_dataloader())
    both = Views(tiny, [v2.RandomInvert(), v2.RandomResizedCrop(224), AS_BYTES])
    modules = (folder(root, train_transform=both, **each) for each in ({"cache_dir": "kept"}, {"cache": False}))
    torch.testing.assert_close(*(epoch(each.train_dataloader()) for each in modules))


def test_a_flat_folder_needs_no_argument(tmp_path):
    write(tmp_path, {f"{number}.jpg": jpeg(number) for number in range(5)})
    (batch,) = ImageFolderDataModule(tmp_path, train_transform=VIEWS).train_dataloader()
    assert (list(batch), [len(view) for view in batch["image"]]) == (["id", "image"], [5, 5, 5])


def test_partners_have_views_too(tmp_path):
    view = [v2.RandomResizedCrop(48, (0.5, 1)), v2.RandomRotation(30), *TO_FLOAT]
    module = triples(tmp_path, train_transform=Views(view, view))
    batch = module.first_batch()
    assert not torch.equal(*batch["mask"])
    for guides, masks in zip(batch["conditioning_image"], batch["mask"], strict=True):
        for guide, mask in zip(guides, masks, strict=True):
            assert_aligned({"conditioning_image": guide, "mask": mask})
    assert module.preview(count=1).width > 6 * 208


@pytest.mark.parametrize(
    "options",
    [{"channels_last": True}, {"normalize_on_device": True}, {"sample_transform": dict}, {"collate_fn": Pad()}],
)
def test_other_options_leave_the_views_as_they_are(root, options):
    module = folder(root, train_transform=VIEWS)
    actual = next(iter(module.with_options(**options).train_dataloader()))["image"]
    torch.testing.assert_close(actual, module.first_batch()["image"])


def test_other_collation_goes_view_by_view(root):
    padded = folder(root, train_transform=VIEWS, collate_fn=Pad()).first_batch()
    assert [tuple(mask.shape) for mask in padded["image_mask"]] == [(4, 24, 24), (4, 24, 24), (4, 8, 8)]
    pictures = folder(root, train_transform=Views(v2.CenterCrop(9), v2.CenterCrop(5))).first_batch()["image"]
    assert [[each.width for each in view] for view in pictures] == [[9] * 4, [5] * 4]


def test_a_bad_sample_is_replaced_in_every_view(root):
    write(root, {"a/broken.jpg": b"no image"})
    views = epoch(folder(root, train_transform=VIEWS, on_error="skip").train_dataloader())
    assert [len(view) for view in views] == [10, 10, 10]


def test_datasets_and_mixtures_have_views(root):
    modules = [
        DatasetDataModule(ImageFolder(root), train_transform=VIEWS, val_split=0),
        MixedDataModule(
            [ImageFolderDataModule(root), ImageFolderDataModule(class_folders(root.parent / "more", 5))],
            train_transform=VIEWS,
            val_split=0,
            as_tuple=["image"],
        ),
    ]
    for module in modules:
        assert [view.shape[-1] for view in module.first_batch(batch_size=8)[0]] == [24, 24, 8]


def test_views_can_be_called_and_pickled():
    assert [view.shape[-1] for view in pickle.loads(pickle.dumps(VIEWS))(photo(0))] == [24, 24, 8]


def test_the_preview_shows_a_samples_views_side_by_side(root):
    one, three = (folder(root, train_transform=each).preview(count=1) for each in (LARGE, VIEWS))
    assert three.width - one.width == 208 + 2 + 69 + 2


def test_mistakes_are_explained(root):
    with pytest.raises(OptionError, match="for each view"):
        Views()
    with pytest.raises(OptionError, match="no views"):
        folder(root, train_transform=VIEWS, collate_fn=Mix()).first_batch()
    with pytest.raises(OptionError, match="one list"):
        Views([LARGE, SMALL])
    with pytest.raises(OptionError, match="last step"):
        folder(root, train_transform=[Views(LARGE, LARGE), torch.stack]).first_batch()
