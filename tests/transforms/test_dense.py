"""Maps, further images, and partners at another scale."""

import albumentations
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from datamodules import DataError, ManifestDataModule, OptionError, PairedImageDataModule, WebDatasetDataModule, tools
from tests.data import AS_BYTES, encode, noise, npy, photo, rows, write

IDS = np.arange(48 * 64, dtype=np.uint16).reshape(48, 64) + 256
DEPTH = np.float32(IDS) / 3


def listed(root, files, kinds, **options):
    """Four rows with the same files, each named after its field."""
    records = [{name.partition(".")[0]: name for name in files}] * 4
    return ManifestDataModule(records, root=write(root, files), kinds=kinds, num_workers=0, **options)


STEPS = [
    v2.RandomHorizontalFlip(),
    v2.RandomVerticalFlip(),
    v2.RandomResizedCrop(32),
    v2.RandomCrop(40, 4, pad_if_needed=True),
    v2.Pad(3, padding_mode="reflect"),
    v2.CenterCrop(56),
    v2.RandomZoomOut(side_range=(1, 2)),
]
WARPS = [
    v2.RandomAffine(0, (0.2, 0.1), (0.6, 1.5), interpolation=2),
    v2.RandomRotation(30),
    v2.RandomRotation(30, expand=True),
    v2.RandomPerspective(p=1),
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(STEPS + WARPS), min_size=1, max_size=2), st.booleans())
def test_a_map_moves_as_a_mask_does_and_is_padded_with_nan(tmp_path, steps, fuse):
    files = {"image.png": encode(photo(0, (64, 48))), "mask.png": encode(Image.fromarray(IDS)), "depth.npy": npy(DEPTH)}
    for row in rows(
        listed(tmp_path, files, {"depth": "map"}, train_transform=[*steps, AS_BYTES], fuse=fuse).train_dataloader()
    ):
        expected = torch.where(row["mask"] == 255, torch.nan, row["mask"].float() / 3)
        agree = torch.isclose(row["depth"], expected, 0, 0, equal_nan=True).float().mean()
        assert agree > (0.9 if any(each in WARPS for each in steps) else 0.999)  # a tie may round either way


def test_under_albumentations(tmp_path):
    files = {"image.png": encode(photo(0, (64, 48))), "mask.png": encode(Image.fromarray(IDS)), "depth.npy": npy(DEPTH)}
    steps = albumentations.Compose(
        [albumentations.HorizontalFlip(), albumentations.RandomCrop(60, 30, pad_if_needed=True)]
    )
    batch = listed(
        tmp_path, {**files, "after.png": files["image.png"]}, {"depth": "map", "after": "image"}, train_transform=steps
    ).first_batch()
    assert torch.equal(batch["depth"].nan_to_num(85), batch["mask"].float() / 3)
    assert torch.equal(batch["after"], batch["image"])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("depth.png", encode(Image.fromarray(IDS)), IDS),
        ("depth.png", encode(Image.new("L", (64, 48), 51)), np.full((48, 64), 0.2)),
        ("depth.tif", encode(Image.fromarray(DEPTH), "TIFF"), DEPTH),
        ("depth.npz", npy(DEPTH[None, ::2, ::2], np.savez), DEPTH[::2, ::2].repeat(2, 0).repeat(2, 1)),
        ("depth.safetensors", safetensors.torch.save({"depth": torch.tensor(DEPTH), "other": torch.ones(1)}), DEPTH),
    ],
    ids=["16 bits", "soft mask", "floats", "smaller", "safetensors"],
)
def test_maps_in_folders_and_through_pack(tmp_path, name, content, expected):
    root = write(
        tmp_path / "data", {"images/0.png": encode(photo(0, (64, 48))), f"depths/0.{name.partition('.')[2]}": content}
    )
    options = {"kinds": {"depth": "map"}, "train_transform": AS_BYTES}
    data = PairedImageDataModule(root, {"depth": "depths"}, **options)
    packed = WebDatasetDataModule(tools.pack(data, "out")["train"], **options)
    for each in (data, packed):
        assert torch.equal(each.first_batch()["depth"][0], torch.tensor(np.float32(expected)))
    assert (tools.check(data).ok, data.preview().width > 400) == (True, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.array([{}])), "pickle"),
        (npy(np.zeros((48, 64, 2))), "one value"),
        (npy(DEPTH[:20]), "cannot be aligned"),
    ],
    ids=["objects", "flow", "shape"],
)
def test_a_bad_map_is_named(tmp_path, content, message):
    with pytest.raises(DataError, match=f"depth.npy.*{message}"):
        listed(
            tmp_path, {"image.png": encode(photo(0, (64, 48))), "depth.npy": content}, {"depth": "map"}
        ).first_batch()


@pytest.mark.parametrize("fuse", [True, False])
def test_further_images_get_every_step_or_the_geometry_alone(tmp_path, fuse):
    files = dict.fromkeys(["image.png", "after.png", "edges.png"], encode(photo(0)))
    steps = [v2.RandomResizedCrop(16), v2.ColorJitter(0.5, 0.5), v2.JPEG((20, 90)), v2.RandomHorizontalFlip(), AS_BYTES]
    kinds = {"after": "image", "edges": "guide"}
    batch, plain = (
        listed(tmp_path, files, kinds, train_transform=each, fuse=fuse).first_batch()
        for each in (steps, [steps[0], v2.Identity(), v2.Identity(), *steps[3:]])
    )
    assert torch.equal(batch["after"], batch["image"])
    assert (batch["edges"] * 255 - plain["image"]).abs().max() < 1.01


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([*STEPS[:2], STEPS[3], STEPS[5], STEPS[6], v2.RandomCrop(24)]), max_size=3), st.booleans()
)
def test_a_partner_keeps_its_own_scale(tmp_path, steps, is_smaller):
    small = noise(0, (16, 12))
    pictures = [encode(small.resize((64, 48), Image.Resampling.NEAREST)), encode(small)]
    files = dict(zip(["image.png", "other.png"], pictures if is_smaller else pictures[::-1], strict=True))
    steps = steps if is_smaller else [v2.Pad(8), *steps]
    data = listed(tmp_path, files, {"other": "scaled"}, train_transform=[*steps, v2.ToTensor()], collate_fn=list)
    for sample in data.first_batch():
        large, little = (sample["image"], sample["other"]) if is_smaller else (sample["other"], sample["image"])
        assert torch.allclose(large, little.repeat_interleave(4, 1).repeat_interleave(4, 2), atol=1e-6)


def test_patches_by_default_and_sizes_that_do_not_divide(tmp_path):
    files = {"image.png": encode(photo(0, (64, 48))), "low.png": encode(photo(0, (16, 12)))}
    data = listed(tmp_path, files, {"low": "scaled"}, image_size=32)
    assert [data.first_batch(split)["low"].shape[2:] for split in ("train", "predict")] == [(8, 8), (12, 16)]
    with pytest.raises(OptionError, match="multiples of 4"):
        data.first_batch(image_size=30)
