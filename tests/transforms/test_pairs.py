import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from datamodules import DataError, OptionError, PairedImageDataModule
from tests.data import PLAIN, TO_FLOAT, encode, gap, rows, write
from tests.tiny import tokenizer

# Blocks whose grey level tells their class id, so that any result shows whether it is aligned.
IDS = np.kron(np.random.default_rng(0).integers(1, 6, (4, 5)), np.ones((16, 16))).astype(np.uint8)
IMAGE = Image.fromarray(IDS * 40).convert("RGB")
NORMALISE = v2.Normalize([0.5], [0.5])


def triples(root, image=IMAGE, conditioning=IMAGE, mask=None, count=4, **options):
    files = {"images": image, "conditioning_images": conditioning, "masks": mask or Image.fromarray(IDS)}
    write(root, {f"{name}/{n}.png": encode(each) for name, each in files.items() for n in range(count)})
    return PairedImageDataModule(root, **{**PLAIN, **options})


def assert_aligned(row):
    levels = row["conditioning_image"][0] * 255 / 40
    inside = row["mask"] != 255
    assert row["mask"].dtype == torch.int64
    assert set(row["mask"].unique().tolist()) <= {1, 2, 3, 4, 5, 255}
    assert ((levels - row["mask"]).abs()[inside] < 0.5).float().mean() > 0.9
    assert (levels[~inside] < 0.5).float().mean() > 0.7 or (~inside).sum() < 100


@pytest.mark.parametrize(
    "steps",
    [
        [v2.RandomResizedCrop(48, (0.3, 1)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), *TO_FLOAT],
        [v2.RandomHorizontalFlip(), v2.Resize(50), v2.RandomCrop(56, padding=8), *TO_FLOAT],
        [v2.RandomRotation(40), v2.RandomResizedCrop(48, (0.5, 1)), *TO_FLOAT],
        [v1.RandomAffine(20, (0.2, 0.2)), v1.RandomPerspective(p=1), v1.ToTensor()],
        [
            v2.RandomApply([v2.RandomRotation(90)], 0.7),
            v2.RandomChoice([v2.CenterCrop(40), v2.RandomCrop(40)]),
            *TO_FLOAT,
        ],
        [v1.RandomChoice([v1.RandomHorizontalFlip(1), v1.RandomVerticalFlip(1)]), v1.RandomCrop(50), v1.ToTensor()],
        [v2.ToImage(), v2.RandomApply([TO_FLOAT[-1]]), v2.RandomCrop(40), v2.RandomHorizontalFlip(), TO_FLOAT[-1]],
        [*TO_FLOAT, v2.RandomRotation(30), v2.RandomCrop(40), v2.CenterCrop(50)],
        [v1.RandomOrder([v1.RandomRotation(30), v1.RandomVerticalFlip(), v1.RandomSolarize(256)]), *TO_FLOAT],
        [v2.RandomAffine(30, shear=9, interpolation=3), v2.RandomShortestSize([70, 90]), v2.RandomCrop(60), *TO_FLOAT],
        [v2.RandomResize(70, 90), v2.RandomPerspective(0.3), v2.RandomRotation(30, expand=True), *TO_FLOAT],
        [v2.RandomZoomOut(p=0.8), v1.RandomRotation(9), v2.ScaleJitter((60, 60), (0.8, 1.2), 0), *TO_FLOAT],
    ],
)
@pytest.mark.parametrize("fuse", [True, False])
def test_every_geometric_step_reaches_all_three(tmp_path, steps, fuse):
    loader = triples(tmp_path, train_transform=steps, fuse=fuse).train_dataloader()
    seen = rows(loader) + rows(loader)
    for row in seen:
        assert gap(row["image"], row["conditioning_image"]).mean() < 0.01
        assert_aligned(row)
    assert len({row["mask"].numpy().tobytes() for row in seen}) > 2


def test_colour_changes_reach_the_image_alone(tmp_path):
    steps = [v2.ColorJitter(0.5), v2.RandomRotation(20), v2.RandomInvert(1), v2.RandomCrop(40), *TO_FLOAT, NORMALISE]
    for row in rows(triples(tmp_path, train_transform=steps).train_dataloader()):
        assert_aligned(row)
        assert np.corrcoef(row["image"].ravel(), row["conditioning_image"].ravel())[0, 1] < -0.9


def test_albumentations_moves_all_three_and_is_seeded(tmp_path):
    import albumentations

    steps = [albumentations.Rotate(40, p=1), albumentations.RandomCrop(56, 56), albumentations.InvertImg(p=1)]
    options = {"train_transform": albumentations.Compose(steps)}
    first, second = (rows(triples(tmp_path, num_workers=count, **options).train_dataloader()) for count in (0, 2))
    for row, again in zip(first, second, strict=True):
        assert_aligned(row)
        assert gap(255 - row["image"], row["conditioning_image"] * 255).mean() < 1
        assert torch.equal(row["image"], again["image"])
    assert not torch.equal(first[0]["mask"], first[1]["mask"])


@pytest.mark.parametrize("ignore_index", [255, -100])
def test_albumentations_sees_the_masks_own_ids(tmp_path, ignore_index):
    import albumentations

    spot = np.zeros_like(IDS)
    spot[50:54, 70:74] = 3
    steps = albumentations.Compose([albumentations.CropNonEmptyMaskIfExists(8, 8), albumentations.PadIfNeeded(9, 9)])
    module = triples(tmp_path, mask=Image.fromarray(spot), train_transform=steps, ignore_index=ignore_index)
    with pytest.raises(OptionError, match="misalign the conditioning image"):
        module.train_dataloader()
    for row in rows(module.with_options(folders={"conditioning_image": None}).train_dataloader()):
        assert set(row["mask"].unique().tolist()) == {0, 3, ignore_index}


@pytest.mark.parametrize(
    "step", [v2.RandAugment(), lambda image: image, v2.RandomApply([v2.RandomRotation(5), v2.AugMix()])]
)
def test_a_step_of_unknown_kind_is_refused(tmp_path, step):
    with pytest.raises(OptionError, match="sample_transform"):
        triples(tmp_path, train_transform=[step, *TO_FLOAT]).train_dataloader()


def test_the_usual_controlnet_recipe(tmp_path):
    white = Image.new("RGB", (80, 64), "white")
    module = triples(
        tmp_path, Image.new("RGB", (80, 64)), white, train_transform=None, eval_transform=None, image_size=32
    )
    batch = next(iter(module.train_dataloader()))
    assert torch.equal(batch["image"], torch.full((4, 3, 32, 32), -1.0))
    assert torch.equal(batch["conditioning_image"], torch.ones(4, 3, 32, 32))


def test_a_partner_of_the_same_shape_is_scaled_to_fit(tmp_path):
    small = Image.fromarray(IDS[::2, ::2])
    loader = triples(
        tmp_path,
        conditioning=IMAGE.resize((160, 128), 0),
        mask=small,
        train_transform=[v2.Resize(48), v2.RandomCrop(40), *TO_FLOAT],
    ).train_dataloader()
    for row in rows(loader) + rows(loader):
        assert_aligned(row)


def test_a_partner_of_another_shape_names_both_files(tmp_path):
    module = triples(tmp_path, mask=Image.fromarray(IDS[:, :40]), train_transform=[v2.Resize((8, 8)), *TO_FLOAT])
    with pytest.raises(DataError, match=r"masks/0.png.*40×64.*80×64.*images/0.png"):
        rows(module.train_dataloader())


def palette_mask():
    mask = Image.fromarray(IDS, "P")
    mask.putpalette([level for id in range(6) for level in (id * 50, 255 - id * 50, 9)])
    return mask


def white_first(drawn):
    mask = Image.fromarray((~drawn).astype(np.uint8), "P")
    mask.putpalette([255, 255, 255, 0, 0, 0])
    return mask


@pytest.mark.parametrize(
    ("mask", "values", "expected"),
    [
        (palette_mask(), None, IDS),
        (Image.fromarray(IDS).convert("RGB"), None, IDS),
        (Image.fromarray(IDS.astype(np.uint16) * 300), None, IDS.astype(int) * 300),
        (Image.fromarray(IDS > 2), None, IDS > 2),
        (Image.fromarray(IDS.astype(np.uint8) * 50 + 5), np.arange(6) * 50 + 5, IDS),
        (Image.fromarray(IDS), {1: -100, 2: 0, 3: 0, 4: 0, 5: 0}, np.where(IDS == 1, -100, 0)),
        (Image.merge("LA", [Image.new("L", (80, 64)), Image.fromarray(IDS * 50)]), {0: 0, 255: 1}, IDS > 2),
        (Image.fromarray((IDS > 2).astype(np.uint8) * 255), {0: 0, 255: 1}, IDS > 2),
        (white_first(IDS > 2), {0: 0, 255: 1}, IDS > 2),
        (white_first(IDS > 0), {0: 0, 255: 1}, IDS > 0),
        (Image.new("RGBA", (80, 64), (255, 255, 255, 0)), {0: 0, 255: 1}, IDS * 0),
        (palette_mask().convert("RGB"), [(id * 50, 255 - id * 50, 9) for id in range(6)], IDS),
        (palette_mask(), {f"{id * 50},{255 - id * 50},9": id % 2 for id in range(6)}, IDS % 2),
    ],
)
def test_masks_give_class_ids(tmp_path, mask, values, expected):
    loader = triples(tmp_path, mask=mask, mask_values=values, count=1).train_dataloader()
    for _ in ("decoded", "cached"):
        assert np.array_equal(rows(loader)[0]["mask"], expected)


@pytest.mark.parametrize(
    ("mask", "values", "message"),
    [
        (Image.fromarray((IDS > 2).astype(np.uint8) * 255), None, "mask_values={0: 0, 255: 1}"),
        (palette_mask().convert("RGB"), None, "in colour"),
        (Image.fromarray(IDS % 2), {0: 0, 255: 1}, "1 is in the mask but not in mask_values"),
        (Image.fromarray(IDS), {1: 0, 2: 1}, "is in the mask but not in mask_values"),
    ],
)
def test_masks_that_would_mislead_are_refused(tmp_path, mask, values, message):
    with pytest.raises(DataError, match=message):
        rows(triples(tmp_path, mask=mask, mask_values=values).train_dataloader())


def test_black_and_white_masks_are_noticed_when_most_are_empty(tmp_path):
    module = triples(tmp_path, mask=Image.fromarray(IDS * 0), count=100)
    write(tmp_path, {"masks/41.png": encode(Image.fromarray((IDS > 2).astype(np.uint8) * 255))})
    with pytest.raises(DataError, match="black and white"):
        module.train_dataloader()


def test_prompt_dropout_is_for_training_and_comes_before_tokenizing(tmp_path):
    write(tmp_path, {f"prompts/{n}.txt": "a cat" for n in range(60)})
    module = triples(tmp_path, count=60, val_split=10, prompt_dropout=0.5, tokenizer=tokenizer())
    train = rows(module.train_dataloader())
    assert 12 < sum(row["text"] == "" for row in train) < 38
    assert all(
        row["attention_mask"].sum() == 4 * bool(row["text"]) and row["input_ids"].shape == (24,) for row in train
    )
    assert {row["text"] for row in rows(module.val_dataloader())} == {"a cat"}


@pytest.mark.parametrize("step", [v2.Pad(2), v2.RandomRotation((45, 45))])
def test_masks_may_be_padded_with_torchs_own_ignore_index(tmp_path, step):
    (row,) = rows(triples(tmp_path, count=1, ignore_index=-100, train_transform=[step, *TO_FLOAT]).train_dataloader())
    assert row["mask"].unique().tolist() == [-100, 1, 2, 3, 4, 5]
