import json

import pytest

from datamodules import DataError, MixedDataModule, PairedImageDataModule
from tests.data import PLAIN, column, encode, jpeg, photo, write

JPG, MASK = jpeg(0), encode(photo(0).convert("L").point(lambda level: level // 90))


def read(root, names, **options):
    content = {".jpg": JPG, ".png": MASK}
    write(root, names if isinstance(names, dict) else {name: content.get(name[-4:], "words") for name in names.split()})
    return PairedImageDataModule(root, **{**PLAIN, "val_split": None, **options})


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("images/1.jpg masks/1.png masks/.DS_Store", {}, {"train": "image mask"}),
        ("JPEGImages/1.jpg SegmentationClass/1.png", {}, {"train": "image mask"}),
        ("Images/x/1.jpg Masks/x/1_mask.png", {}, {"train": "image mask"}),
        ("source/1.jpg target/1.jpg prompts/1.txt", {}, {"train": "image conditioning_image text"}),
        (
            "train/images/1.jpg train/masks/1.png valid/images/2.jpg valid/masks/2.png",
            {},
            dict.fromkeys(["train", "val"], "image mask"),
        ),
        (
            "images/train/1.jpg masks/train/1.png images/val/2.jpg masks/val/2.png",
            {},
            dict.fromkeys(["train", "val"], "image mask"),
        ),
        ("1.jpg 1.txt more/2.jpg more/2.jpg.caption README.txt", {}, {"train": "image text"}),
        ("train/1.jpg train/1.txt val/2.jpg val/2.txt", {}, dict.fromkeys(["train", "val"], "image text")),
        ("photos/1.jpg labels/1.png", {"folders": {"image": "photos", "mask": "labels"}}, {"train": "image mask"}),
        ("images/1.jpg masks/1.png prompts/1.txt", {"folders": {"mask": None}}, {"train": "image text"}),
    ],
)
def test_layouts(tmp_path, names, options, expected):
    module = read(tmp_path, names, **options)
    assert {split: set(module.first_batch(split)) - {"id"} for split in expected} == {
        split: set(each.split()) for split, each in expected.items()
    }
    assert module.tables.keys() == {*expected, "predict"}


def test_prompt_files_hold_text_or_json(tmp_path):
    prompts = ["plain\r\n", "\ufefftwo\nlines\n", json.dumps({"text": "from JSON"}), "{red|blue} circle", "007", ""]
    files = {name: each for n, prompt in enumerate(prompts) for name, each in ((f"{n}.jpg", JPG), (f"{n}.txt", prompt))}
    assert column(read(tmp_path, files), "text") == ["plain", "two\nlines", "from JSON", "{red|blue} circle", "007", ""]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images/1.jpg images/lonely.jpg masks/1.png", "lonely.jpg has no mask"),
        ("images/1.jpg masks/1.png masks/lonely.png", "lonely.png has no image"),
        ("1.jpg 1.txt lonely.jpg", "lonely.jpg has no text"),
        ("images/1.jpg images/1.png masks/1.png", "same stem"),
        ("1.jpg 1.txt val/2.jpg val/2.txt", "images in no split"),
        ("train/images/1.jpg train/labels/1.png val/images/1.jpg val/masks/1.png", "would go unused"),
        ("images/1.jpg", "have no partners"),
        ("train/images/1.jpg train/masks/1.png val/images/1.jpg", "val alone has no mask"),
    ],
)
def test_what_does_not_match_is_named(tmp_path, names, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, names).setup()


def test_skipping_drops_incomplete_pairs(tmp_path):
    module = read(tmp_path, "images/1.jpg images/2.jpg masks/1.png masks/3.png", on_error="skip")
    assert (column(module, "id"), list(module.skipped)) == (["images/1.jpg"], ["images/2.jpg", "masks/3.png"])


def test_no_usual_recipe_flips_a_captioned_image(tmp_path):
    left_is_dark = encode(photo(0).point(lambda level: 255).convert("L").rotate(0, translate=(20, 0)), "JPEG")
    files = {
        name: each for n in range(12) for name, each in ((f"{n}.jpg", left_is_dark), (f"{n}.txt", "dark on the left"))
    }
    images = column(read(tmp_path, files, train_transform=None, eval_transform=None, image_size=8), "image")
    assert all(image[..., 0].mean() < image[..., -1].mean() for image in images)


def test_a_stray_folder_neither_hides_samples_nor_merges_splits(tmp_path):
    assert column(read(tmp_path / "a", "1.jpg 1.txt img/2.jpg img/2.txt"), "id") == ["1.jpg", "img/2.jpg"]
    names = " ".join(f"images/{split}/1.jpg masks/{split}/1.png" for split in ("train", "val", "holdout"))
    module = read(tmp_path / "b", names)
    with pytest.raises(DataError, match=r"ignore=\['holdout'\]"):
        module.setup()
    assert column(module.with_options(ignore=["holdout"]), "id") == ["images/train/1.jpg"]


def test_a_folder_named_images_among_other_captioned_folders(tmp_path):
    module = read(tmp_path, "car/1.jpg car/1.txt images/1.jpg images/1.txt images/1.exr")
    with pytest.raises(DataError, match="in 'car' as well as in 'images'"):
        module.setup()
    assert column(module.with_options(folders={"image": "."}), "id") == ["car/1.jpg", "images/1.jpg"]
    assert column(module.with_options(folders={"image": "images"}), "id") == ["images/1.jpg"]


def test_a_bad_caption_file_can_be_skipped_in_each_part_of_a_mixture(tmp_path):
    part = read(tmp_path, {"1.jpg": JPG, "1.txt": "fine", "2.jpg": JPG, "2.txt": b"\xff\xfe\xfa"})
    with pytest.raises(DataError, match=r"2\.txt is not text"):
        part.setup()
    module = MixedDataModule([part, part], on_error="skip", shuffle=False)
    assert (column(module, "id"), list(module.skipped)) == (["0/1.jpg", "1/1.jpg"], ["0/2.jpg", "1/2.jpg"])
