"""Data with two readings is refused, and each argument that the message offers gives the reading that it promises."""

import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from datamodules import (
    DataModulesError,
    ImageFolderDataModule,
    ManifestDataModule,
    OptionError,
    PairedImageDataModule,
    WebDatasetDataModule,
)
from tests.data import PLAIN, column, encode, ids, jpeg, png, rows, tar, write

PNG = png(0, (16, 16))
TOP = np.repeat(np.uint8([1, 0]), 8)[:, None].repeat(16, 1)
OPTIONS = {**PLAIN, "num_workers": 0}


def picture(array, kind="PNG", **options):
    return encode(Image.fromarray(array), kind, **options)


def tiff(array, **options):
    tifffile.imwrite(out := io.BytesIO(), array, **options)
    return out.getvalue()


def folder(*names, **files):
    return ImageFolderDataModule, ".", dict.fromkeys(names, PNG) | {f"a/{name}": each for name, each in files.items()}


def manifest(text, name="list.csv", images=("a.png", "b.png", "c.png", "d.png"), more=()):
    return ManifestDataModule, name, {name: text} | dict.fromkeys(images, PNG) | dict(more)


def pairs(files):
    return PairedImageDataModule, ".", files


def trained(module):
    return ids(module.train_dataloader())


def classes(module):
    return module.classes


def field(name):
    return lambda module: column(module, name)


def brightest(module):
    return int(column(module, "image")[0].max())


def corners(module):
    return [int(mask[0, 0]) for mask in column(module, "mask")]


def is_aligned(module):
    (row,) = rows(module.train_dataloader())
    return bool(((row["image"][0] > 128) == row["mask"].bool()).all())


def turned(array):
    exif = Image.Exif()
    exif[0x0112] = 3
    return picture(array, "JPEG", exif=exif)


def paletted(numbers, colours):
    image = Image.fromarray(numbers)
    image.putpalette(colours)
    return encode(image)


PALETTES = {"masks/0.png": paletted(1 - TOP, [255] * 3 + [0] * 3), "masks/1.png": paletted(TOP * 0, [0] * 3)}
TWICE = [f"{above}{name}/1.png" for above in ("", "Leaves/") for name in ("rust", "scab")]
LISTED = {f"{kind}/{n}.png": each for n in range(2) for kind, each in (("images", PNG), ("masks", picture(TOP)))}

# The data, and for each argument as the message words it, what to look at and what that must be.
CASES = {
    "splits as classes": (
        folder("train/cat.0.png", "train/dog.0.png", "test1/1.png"),
        {
            'pattern="train/{label}.*.*"': (classes, ["cat", "dog"]),
            "classes=['test1', 'train']": (classes, ["test1", "train"]),
        },
    ),
    "pairs as classes": (
        folder("images/1.png", "masks/1.png"),
        {"classes=['images', 'masks']": (classes, ["images", "masks"])},
    ),
    "splits within classes": (
        folder("cat/train/1.png", "cat/test/1.png"),
        {
            'pattern="{label}/{split}/**"': (trained, ["cat/train/1.png"]),
            'pattern="{label}/**"': (trained, ["cat/test/1.png", "cat/train/1.png"]),
        },
    ),
    "unpacked twice": (
        folder(*TWICE),
        {
            "ignore=['Leaves']": (classes, ["rust", "scab"]),
            'pattern="{label}/**"': (classes, ["Leaves", "rust", "scab"]),
        },
    ),
    "masks as samples": (
        folder("train/a/1.png", "train/a/1_mask.png", "test/a/2.png"),
        {'pattern="{split}/{label}/**"': (trained, ["train/a/1.png", "train/a/1_mask.png"])},
    ),
    "val without labels": (
        folder("train/a/1.png", "train/b/1.png", "val/images/1.png"),
        {"ignore=['val']": (classes, ["a", "b"])},
    ),
    "two splits in a folder": (
        folder("train/a/1.png", "train_valid/a/1.png"),
        {"ignore=['train_valid']": (trained, ["train/a/1.png"])},
    ),
    "numbered splits": (
        manifest("image,label,split\na.png,x,0\nb.png,x,1\nc.png,x,2\n"),
        {
            'columns={"split": None}': (trained, ["a.png", "b.png", "c.png"]),
        },
    ),
    "splits under another name": (
        manifest("image,label,data set\na.png,x,Train\nb.png,x,valid\n"),
        {
            'columns={"split": "data set"}': (trained, ["a.png"]),
            'columns={"split": None}': (trained, ["a.png", "b.png"]),
        },
    ),
    "several labels in a cell": (
        manifest("image,label\na.png,Mass\nb.png,Edema|Mass\n"),
        {'label_type="multilabel"': (field("label"), [[0, 1], [1, 1]])},
    ),
    "labels parted by spaces": (
        manifest("image,label\na.png,1\nb.png,2 0\n"),
        {'label_type="multilabel"': (field("label"), [[0, 1, 0], [1, 0, 1]])},
    ),
    "codes": (manifest("image,label\na.png,042\nb.png,42\n"), {"classes=['042', '42']": (field("label"), [0, 1])}),
    "short captions": (
        manifest("".join(f"{name}.png\tfox, {name}\n" for name in "abcd")),
        {
            'columns={"text": 1}': (field("text"), [f"fox, {name}" for name in "abcd"]),
            'columns={"label": 1}': (field("label"), [0, 1, 2, 3]),
        },
    ),
    "captions under another name": (
        manifest("filepath\ttitle\na.png\ta fox in deep snow\n"),
        {
            'columns={"text": "title"}': (field("text"), ["a fox in deep snow"]),
            'columns={"text": None}': (trained, ["a.png"]),
        },
    ),
    "tags that share their words": (
        manifest("image,label\na.png,p q\nb.png,p q r\nc.png,p q s\nd.png,p q r s\n"),
        {'label_type="multilabel"': (classes, list("pqrs"))},
    ),
    "masks under another name": (
        manifest("image,label,truth\na.png,x,m.png\n", images=["a.png"], more={"m.png": picture(TOP)}),
        {
            'columns={"mask": "truth"}': (corners, [1]),
            'kinds={"truth": "guide"}': (lambda module: module.first_batch()["truth"].shape, (1, 3, 16, 16)),
            'kinds={"truth": "value"}': (field("truth"), ["m.png"]),
        },
    ),
    "masks for some": (
        manifest("image,label,mask\na.png,x,\nb.png,x,c.png\n"),
        {'columns={"mask": None}': (trained, ["a.png", "b.png"])},
    ),
    "splits within records": (
        manifest(json.dumps([{"image": f"{n}.png", "meta": {"split": s}} for n, s in (("a", "train"), ("b", "test"))])),
        {
            'columns={"split": "meta.split"}': (trained, ["a.png"]),
            'columns={"split": None}': (trained, ["a.png", "b.png"]),
        },
    ),
    "a label file beside folders": (
        (ImageFolderDataModule, ".", {"part_1/ISIC_01.png": PNG, "part_2/ISIC_02.png": PNG, "meta.csv": "ISIC_01,nv"}),
        {"ignore=['meta.csv']": (classes, ["part_1", "part_2"])},
    ),
    "two folders of masks": (
        pairs(LISTED | {f"manual/{n}.png": picture(TOP * 2) for n in range(2)}),
        {'folders={"mask": "manual"}': (corners, [2, 2]), "ignore=['manual']": (corners, [1, 1])},
    ),
    "lists that overlap": (
        pairs(LISTED | {"ImageSets/train.txt": "0\n1\n", "ImageSets/val.txt": "1\n"}),
        {"ignore=['ImageSets']": (trained, ["images/0.png", "images/1.png"])},
    ),
    "boxes as captions": (
        pairs({"1.png": PNG, "1.txt": "0 0.5 0.5 0.25 0.25\n"}),
        {'folders={"image": ".", "text": "."}': (field("text"), ["0 0.5 0.5 0.25 0.25"])},
    ),
    "twelve bits of sixteen": (
        (ImageFolderDataModule, ".", {"a/1.png": picture(TOP * np.uint16(4095))}),
        {"pixel_range=(0, 4095)": (brightest, 255)},
    ),
    "palettes": (pairs(LISTED | PALETTES), {"mask_values=['0,0,0', '255,255,255']": (corners, [1, 0])}),
    "a mask on the upright image": (
        pairs({"images/0.jpg": turned(TOP[::-1] * 255), "masks/0.png": picture(TOP)}),
        {"exif_orientation=True": (is_aligned, True)},
    ),
}


@pytest.mark.parametrize(("data", "readings"), CASES.values(), ids=CASES)
def test_following_the_advice_gives_the_right_data(tmp_path, data, readings):
    kind, location, files = data
    write(tmp_path, files)
    with pytest.raises(DataModulesError) as refusal:
        list(kind(location, **OPTIONS).train_dataloader())
    for argument, (look, expected) in readings.items():
        assert argument in str(refusal.value)
        assert look(kind(location, **OPTIONS, **eval(f"dict({argument})"))) == expected


def test_a_caption_that_starts_with_many_numbers_is_no_box(tmp_path):
    caption = "5" + " 10" * 200 + " is the scoreboard"
    write(tmp_path, {"1.png": PNG, "1.txt": caption})
    assert column(PairedImageDataModule(".", **OPTIONS), "text") == [caption]


def test_exif_can_be_ignored(tmp_path):
    write(tmp_path, {"images/0.jpg": turned(TOP * 255), "masks/0.png": picture(TOP)})
    assert is_aligned(PairedImageDataModule(".", exif_orientation=False, **OPTIONS))


def test_a_cache_dir_follows_the_pixel_range(tmp_path):
    write(tmp_path, {"photos/a/1.png": picture(TOP * np.uint16(1020))})
    for white, expected in ((1020, 255), (4080, 64), (510, 255)):
        assert (
            brightest(ImageFolderDataModule("photos", pixel_range=(0, white), cache_dir="kept", **OPTIONS)) == expected
        )


def test_a_tiff_whose_zero_is_white(tmp_path):
    write(tmp_path, {"a/1.tif": tiff(np.full((8, 8), 65535, np.uint16), photometric="miniswhite")})
    assert brightest(ImageFolderDataModule(".", **OPTIONS)) == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (tiff(np.zeros((3, 8, 8), np.uint8), photometric="minisblack"), "3 pages"),
        (tiff(np.full((8, 8, 4), 50, np.uint8), photometric="rgb"), "fourth band"),
        (tiff(np.full((8, 8, 4), 50, np.uint8), photometric="rgb", extrasamples=["unspecified"]), "4 bands"),
        (tiff(np.full((8, 8), 200, np.int32)), "pixel_range"),
    ],
    ids=["pages", "infrared", "unnamed band", "integers"],
)
def test_a_tiff_that_would_lose_data_names_the_loader(tmp_path, content, cause):
    write(tmp_path, {"a/1.tif": content})
    with pytest.raises(DataModulesError, match=f"{cause}.*loader="):
        brightest(ImageFolderDataModule(".", **OPTIONS))
    (image,) = ImageFolderDataModule(".", loader=tifffile.imread, val_split=0, num_workers=0).first_batch()[0]
    assert np.array_equal(image, tifffile.imread("a/1.tif"))


def test_a_wrong_root_is_found_at_setup_with_the_right_one(tmp_path):
    write(tmp_path, {"trainLabels.csv": "id,label\n1,frog\n", "train/1.png": PNG})
    with pytest.raises(DataModulesError, match=f'root="{tmp_path / "train"}"'):
        ManifestDataModule("trainLabels.csv", on_error="skip").setup()
    assert trained(ManifestDataModule("trainLabels.csv", root=tmp_path / "train", **OPTIONS)) == ["1.png"]


@pytest.mark.parametrize(
    ("name", "cells", "meaning"),
    [
        ("split", ["1.0", "0.0"], {1: "train", 0: "test"}),
        ("partition", ["0", "2"], {0: "train", 2: "test"}),
        ("Usage", ["Training", "PrivateTest"], {"PrivateTest": "test"}),
    ],
)
def test_what_a_splits_value_means_is_never_guessed(tmp_path, name, cells, meaning):
    write(tmp_path, manifest("image,label,{}\na.png,x,{}\nb.png,x,{}\n".format(name, *cells))[2])
    for options in ({}, {"columns": {"split": name}}):
        with pytest.raises(DataModulesError, match="split_values=") as refusal:
            ManifestDataModule("list.csv", **options).setup()
        assert ": 'train'" not in str(refusal.value)
    assert trained(ManifestDataModule("list.csv", split_values=meaning, **options, **OPTIONS)) == ["a.png"]


def test_lists_of_paths_by_split(tmp_path):
    write(tmp_path, manifest('{"train": ["a.png"], "test": ["b.png"]}', "lists.json")[2])
    module = ManifestDataModule("lists.json", **OPTIONS)
    assert (module.classes, trained(module), ids(module.test_dataloader())) == (None, ["a.png"], ["b.png"])


def test_another_machines_test_images_are_not_taken_for_those_of_training(tmp_path):
    write(tmp_path, manifest("image,label\n/gone/test/a.png,x\n")[2])
    with pytest.raises(DataModulesError, match="root="):
        ManifestDataModule(test="list.csv").setup()


def test_a_few_files_that_miss_the_pattern_are_bad_samples(tmp_path):
    write(tmp_path, dict.fromkeys(["7_0_a.png", "8_1_b.png", "9_0_c.png", "6_d.png"], PNG))
    module = ImageFolderDataModule(".", pattern="{label}_*_*", label_type="regression", **OPTIONS)
    with pytest.raises(DataModulesError, match=r'6_d.png does not fit.*on_error="skip"'):
        module.setup()
    assert column(module.with_options(on_error="skip"), "label") == [7, 8, 9]
    assert column(module.with_options(pattern="{label:d}_*"), "label") == [6, 7, 8, 9]
    with pytest.raises(DataModulesError, match="'7_0' is not a number"):
        module.with_options(pattern="{label}_*").setup()


def test_a_star_does_not_merge_splits(tmp_path):
    write(tmp_path, dict.fromkeys(["train/a/1.png", "test/a/1.png"], PNG))
    with pytest.raises(DataModulesError, match="trained on"):
        ImageFolderDataModule(".", pattern="*/{label}/*").setup()
    for pattern, count in (("{split}/{class}/*", 1), ("{part}/{label}/*", 2)):
        assert column(ImageFolderDataModule(".", pattern=pattern, **OPTIONS), "label") == [0] * count


def test_flags_as_splits(tmp_path):
    write(tmp_path, manifest("image,label,is_valid\na.png,x,False\nb.png,x,True\n")[2])
    with pytest.raises(DataModulesError, match=r'"split": "is_valid"\} and split_values'):
        ManifestDataModule("list.csv").setup()
    options = {"columns": {"split": "is_valid"}, "split_values": {False: "train", True: "val"}}
    assert trained(ManifestDataModule("list.csv", **options, **OPTIONS)) == ["a.png"]


def test_dotted_paths_lead_into_records(tmp_path):
    task = {"id": 7, "data": {"image": "a.png"}, "annotations": [{"result": [{"value": {"choices": ["Cat", "Dog"]}}]}]}
    write(tmp_path, manifest(json.dumps([task]), "export.json")[2])
    columns = {"image": "data.image", "label": "annotations.result.value.choices"}
    module = ManifestDataModule("export.json", columns=columns, **OPTIONS)
    assert (module.classes, column(module, "label"), trained(module)) == (["Cat", "Dog"], [[1, 1]], ["7"])


def test_several_columns_of_numbers_are_one_target(tmp_path):
    write(tmp_path, manifest("image,age,Weight\na.png,3,0.5\nb.png,1,2\n")[2])
    module = ManifestDataModule("list.csv", columns={"label": ["weight", "age"]}, **OPTIONS)
    assert (module.classes, column(module, "label")) == (None, [[0.5, 3], [2, 1]])


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("image,label\nC:\\me\\run\\a.png,1\nC:\\me\\run\\b.png,0\n", None),
        ("image,label\n/gone/run/a.png,1\n/gone/run/b.png,0\n", None),
        ("a.png 1.000000000000000000e+00\nb.png 0.000000000000000000e+00\n", None),
        ("1 a.png\n0 b.png\n", {"image": 1, "label": 0}),
        ("a 1 1\nb 0 1\n", {"image": 0, "label": 1}),
        ("a.png 1 mono\nb.png 0 poly\n", {"image": 0, "label": 1}),
        ('"size","label"\n"a.png",9,1\n"b.png",9,0\n', None),
    ],
)
def test_lists_as_other_programs_write_them(tmp_path, text, columns):
    write(tmp_path, manifest(text)[2])
    module = ManifestDataModule("list.csv", columns=columns, **OPTIONS)
    assert (trained(module), column(module, "label")) == (["a.png", "b.png"], [1, 0])


def test_ids_that_a_spreadsheet_respelt_are_refused(tmp_path):
    write(
        tmp_path,
        manifest("id,image,label\n0998,a.png,x\n1000,b.png,x\n")[2] | {"split.csv": "id,split\n998,val\n1000,train\n"},
    )
    with pytest.raises(DataModulesError, match="'998', where the data has '0998'"):
        ManifestDataModule("list.csv", split_file="split.csv").setup()


def test_numbered_members_of_a_shard(tmp_path):
    shard = tar(tmp_path / "a.tar", {f"{key}.{number}.jpg": jpeg(number) for key in "ab" for number in range(2)})
    with pytest.raises(DataModulesError, match="several samples or one"):
        WebDatasetDataModule(shard).setup()
    for columns, count in (({"image": "jpg"}, 4), ({"image": "0.jpg", "conditioning_image": "1.jpg"}, 2)):
        assert len(trained(WebDatasetDataModule(shard, columns=columns, **OPTIONS))) == count


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("**/{label}_*.png", ["big_cat", "dog"]),
        ("x/*/{label}_*.PNG", ["dog"]),
        ("**/{label}/{label}_*", ["dog"]),
        ("*/{label}_*_*", ["big"]),
        ("**/*_{label:d}.png", ["1", "2"]),
    ],
)
def test_patterns(tmp_path, pattern, expected):
    write(tmp_path, dict.fromkeys(["x/big_cat_1.png", "x/dog/dog_2.png"], PNG))
    assert ImageFolderDataModule(".", pattern=pattern).classes == expected


@pytest.mark.parametrize(
    "options", [{"pattern": "{a b}/*"}, {"pattern": "{id}/*"}, {"pattern": "*a" * 13}, {"split_values": {0: "train"}}]
)
def test_a_wrong_pattern_is_explained(tmp_path, options):
    write(tmp_path, {"a/1.png": PNG})
    with pytest.raises(OptionError, match="pattern"):
        ImageFolderDataModule(".", **options).setup()
