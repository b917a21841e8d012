import numpy as np
import pytest
from PIL import Image, ImageDraw

from datamodules import ManifestDataModule, PairedImageDataModule
from datamodules.tools import check, to_html
from tests.data import class_folders, encode, folder, jpeg, photo, png, write
from tests.modules.cases import CASES, COUNT, module


def found(groups):
    return sorted(sorted(copy.id for copy in group) for group in groups)


def test_planted_faults_are_found_and_nothing_else(tmp_path):
    class_folders(tmp_path / "train", 60, "ab", (160, 120))
    original = photo(2, (160, 120))
    planted = {
        "val/a/same.jpg": jpeg(0, (160, 120)),
        "val/a/smaller.jpg": encode(original.resize((80, 60), Image.Resampling.LANCZOS), "JPEG", quality=60),
        "val/a/other.jpg": jpeg(99, (160, 120)),
        "val/a/cut.jpg": jpeg(98, (160, 120))[:2000],
        "train/b/relabelled.png": png(4, (160, 120)),
        "train/a/<b>twice.jpg": jpeg(6, (160, 120)),
    }
    report = check(folder(write(tmp_path, planted), val_split=None))
    assert [each.id for each in report.unreadable] == ["val/a/cut.jpg"]
    assert found(report.leaks) == [["train/a/000.jpg", "val/a/same.jpg"], ["train/a/002.jpg", "val/a/smaller.jpg"]]
    assert found(report.conflicts) == [["train/a/004.jpg", "train/b/relabelled.png"]]
    assert found(report.duplicates) == [["train/a/006.jpg", "train/a/<b>twice.jpg"]]
    assert (report.ok, report.class_counts["train"]) == (False, {"a": 31, "b": 31})
    page = to_html(report)
    assert ("&lt;b&gt;twice" in page, "<b>twice" in page, "http" in page) == (True, False, False)


def test_images_that_are_merely_alike_are_not_copies(tmp_path):
    for n in range(30):
        image = Image.new("RGB", (200, 200), "white")
        ImageDraw.Draw(image).ellipse([20, 20, 180, 180], "blue")
        ImageDraw.Draw(image).rectangle(
            [50 + 16 * (n % 6), 55 + 18 * (n // 6), 60 + 16 * (n % 6), 65 + 18 * (n // 6)], "white"
        )
        write(tmp_path, {f"a/{n}.jpg": encode(image, "JPEG")})
    assert check(folder(tmp_path)).duplicates == []


def test_statistics(tmp_path):
    images = [photo(0, (40, 30)), photo(1, (20, 50))]
    report = check(folder(write(tmp_path, {f"a/{n}.png": encode(image) for n, image in enumerate(images)})))
    levels = np.concatenate([np.reshape(image, (-1, 3)) for image in images]) / 255
    assert (report.mean, report.std) == (
        pytest.approx(levels.mean(0), abs=1e-4),
        pytest.approx(levels.std(0), abs=1e-4),
    )
    assert report.size_range() == {"width": [20, 30, 40], "height": [30, 40, 50]}


def test_missing_and_misshapen_partners(tmp_path):
    write(tmp_path, {"images/0.png": png(0), "images/1.png": png(1), "source/1.png": png(1, (9, 50))})
    report = check(PairedImageDataModule(tmp_path))
    assert [each.id for each in report.incomplete] == ["images/0.png"]
    assert "cannot be aligned" in report.unreadable[0].message


def test_an_images_captions_are_no_duplicates_but_may_leak(tmp_path):
    write(
        tmp_path, {"0.png": png(0), "train.csv": "image,text\n0.png,a\n0.png,b\n", "val.csv": "image,text\n0.png,c\n"}
    )
    report = check(ManifestDataModule("train.csv", "val.csv"))
    assert (len(report.leaks), report.duplicates) == (1, [])


@pytest.mark.parametrize("name", CASES)
def test_it_reads_every_module(tmp_path, name):
    report = check(module(name, tmp_path))
    assert (report.samples["train"], report.samples["val"], report.unreadable) == (COUNT - 5, 5, [])
