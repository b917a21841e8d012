"""Zip and tar archives give what the same files give on a disk."""

import gzip
import os
import tarfile
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import (
    DataError,
    ImageFolderDataModule,
    ManifestDataModule,
    PairedImageDataModule,
    WebDatasetDataModule,
)
from datamodules.table import archived
from tests.data import PLAIN, column, pixels, png, tar, write

OPTIONS = {**PLAIN, "num_workers": 0}
CLASSES = {"ant/1.png": png(1), "bee/1.png": png(2)}


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


PACKERS = {
    "a.zip": zipped,
    "a.ZIP": lambda path, files: zipped(path, files, zipfile.ZIP_STORED),
    "a.tar": tar,
    "a.tar.gz": lambda path, files: tar(path, files, "w:gz"),
}
names = st.from_regex(r"(a|a b|a\.b|a0|ü)/(x/)?[0-9]\.png", fullmatch=True)


@settings(max_examples=40)
@given(
    st.lists(names, min_size=1, max_size=8, unique=True), st.sampled_from(list(PACKERS)), st.sampled_from(["", "top/"])
)
def test_class_folders(tmp_path_factory, paths, name, top):
    place = tmp_path_factory.mktemp("classes")
    files = {path: png(n) for n, path in enumerate(paths)} | CLASSES
    junk = {"__MACOSX/ant/._1.png": b"x", f"{top}ant/.DS_Store": b"x"}
    archive = PACKERS[name](place / name, {top + path: content for path, content in files.items()} | junk)
    packed, plain = (ImageFolderDataModule(root, **OPTIONS) for root in (archive, write(place / "plain", files)))
    assert (packed.classes, column(packed, "label")) == (plain.classes, column(plain, "label"))
    assert pixels(packed.train_dataloader()) == pixels(plain.train_dataloader())


@pytest.mark.parametrize("name", PACKERS)
def test_pairs_patterns_and_manifests(tmp_path, name):
    files = {"train/images/1.png": png(1), "train/prompts/1.txt": "one", "lists/all.csv": "id,label\n1,x\n"}
    PACKERS[name](tmp_path / name, files)
    assert column(PairedImageDataModule(name, **OPTIONS), "text") == ["one"]
    assert ImageFolderDataModule(name, pattern="{split}/{label}/*.png").classes == ["images"]
    listed = ManifestDataModule(f"{name}/lists/all.csv", root=f"{name}/train/images", **OPTIONS)
    assert column(listed, "id") == ["1.png"]
    with pytest.raises(DataError, match=f"{name}/lists/all.csv"):
        ManifestDataModule(name).setup()


def test_a_split_for_each_archive_in_worker_processes(tmp_path):
    for split in ("train", "test"):
        zipped(f"{split}.zip", {f"{split}/{path}": content for path, content in CLASSES.items()})
    module = ImageFolderDataModule(train="train.zip", test="test.zip", **PLAIN, num_workers=2, target_transform=abs)
    assert column(module, "label", "test") == [0, 1]


def test_no_name_leads_outside(tmp_path):
    write(tmp_path, {"outside.png": png(0)})
    with pytest.raises(DataError, match="leads outside"):
        ImageFolderDataModule(zipped("a.zip", CLASSES | {"ant/../../outside.png": png(3)})).setup()
    for path in ("../outside.png", tmp_path / "outside.png"):
        zipped("b.zip", CLASSES | {"list.csv": f"ant/1.png,x\n{path},x\n"})
        module = ManifestDataModule("b.zip/list.csv", on_error="skip", **OPTIONS)
        assert column(module, "id", "predict") == ["ant/1.png"]


def test_a_member_past_the_limit_is_not_inflated(tmp_path, monkeypatch):
    monkeypatch.setattr(archived, "MAX_INFLATED_BYTES", 1 << 20)
    zipped("a.zip", CLASSES | {"ant/2.png": bytes(2 << 20)})
    with pytest.raises(DataError, match=r"a.zip/ant/2.png: it inflates past the limit of 1 MiB"):
        column(ImageFolderDataModule("a.zip", **OPTIONS), "id")
    header = tarfile.TarInfo("ant/1.png")
    header.size = 2 << 30
    write(tmp_path, {"a.tgz": gzip.compress(header.tobuf() + bytes(1 << 20))})
    with pytest.raises(DataError, match="inflates past the limit"):
        ImageFolderDataModule("a.tgz").setup()
    with pytest.raises(DataError, match="inflates past the limit of 16 MiB"):
        WebDatasetDataModule(
            tar(tmp_path / "b.tar", {"0.png": png(0), "0.txt.gz": gzip.compress(bytes(17 << 20))})
        ).setup()


def test_damage_and_change(tmp_path):
    whole = zipped(tmp_path / "a.zip", CLASSES, zipfile.ZIP_STORED).read_bytes()
    write(tmp_path, {"cut.zip": whole[:-30], "bit.zip": whole[:200] + b"!" + whole[201:]})
    with pytest.raises(DataError, match="not a whole zip file"):
        ImageFolderDataModule("cut.zip").setup()
    with pytest.raises(DataError, match=r"bit.zip/ant/1.png: the archive is damaged"):
        column(ImageFolderDataModule("bit.zip", **OPTIONS), "id")
    module = ImageFolderDataModule("a.zip", **OPTIONS)
    module.setup()
    os.replace(zipped("b.zip", {"wasp/1.png": png(3), "ant/1.png": png(4)}), "a.zip")
    with pytest.raises(DataError, match="changed or replaced"):
        column(module, "id")
    assert module.with_options().classes == ["ant", "wasp"]


def test_archives_beside_folders_and_within_paths(tmp_path):
    write(tmp_path, {f"photos/train/{path}": content for path, content in CLASSES.items()})
    zipped("photos/val.zip", {"bee/9.png": png(9)})
    with pytest.raises(DataError, match=r"val\.zip would go unused"):
        ImageFolderDataModule("photos").setup()
    module = ImageFolderDataModule(train="photos/train", test="photos/val.zip", **OPTIONS)
    assert column(module, "label", "test") == [1]
    assert len(column(ManifestDataModule(["photos/val.zip/bee/9.png"], **OPTIONS), "image")) == 1
