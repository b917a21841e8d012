import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, ManifestDataModule, OptionError
from datamodules.options import Options
from datamodules.splits.assignment import assign_splits as split
from datamodules.table import Numbers, Table, Values
from tests.data import class_folders, folder, jpeg, write

class_sizes = st.lists(st.integers(4, 60), min_size=1, max_size=8)


def split_ids(sizes, **options):
    ids = [f"{label}/{n}" for label, size in enumerate(sizes) for n in range(size)]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    table = Table({"id": Values(pa.array(ids)), "label": Numbers(labels)}, [str(n) for n in range(len(sizes))])
    return {name: set(each.take("id")) for name, each in split({"train": table}, Options(**options)).items()}


def ids_of(module):
    return {name: table.take("id") for name, table in module.tables.items() if name != "predict"}


@given(class_sizes, st.floats(0.05, 0.35), st.floats(0.05, 0.3), st.integers(0, 9))
def test_splits_partition_the_data_in_proportion(sizes, val, test, seed):
    parts = split_ids(sizes, val_split=val, test_split=test, split_seed=seed)
    assert sum(map(len, parts.values())) == len(set().union(*parts.values())) == sum(sizes)
    for name, share in (("val", val), ("test", test)):
        assert len(parts[name]) == max(1, round(share * sum(sizes)))
        found = Counter(int(id.split("/")[0]) for id in parts[name])
        assert all(abs(found[label] - share * size) < 2 for label, size in enumerate(sizes))
    assert len({id.split("/")[0] for id in parts["train"]}) == len(sizes)


@given(class_sizes, st.integers(1, 5), st.data())
def test_adding_k_files_moves_about_k(sizes, added, data):
    grown = list(sizes)
    for _ in range(added):
        grown[data.draw(st.integers(0, len(sizes) - 1))] += 1
    before, after = split_ids(sizes, val_split=0.2), split_ids(grown, val_split=0.2)
    assert len(before["train"] & after["val"] | before["val"] & after["train"]) <= added + 2


@given(class_sizes, st.integers(2, 4))
def test_folds_cover_everything_once_and_leave_test_alone(sizes, folds):
    parts = [split_ids([*sizes, 5], folds=folds, fold=fold, test_split=2) for fold in range(folds)]
    assert Counter(id for each in parts for id in each["val"]) == Counter(parts[0]["train"] | parts[0]["val"])
    assert max(len(each["val"]) for each in parts) - min(len(each["val"]) for each in parts) <= 1
    assert all(each["test"] == parts[0]["test"] for each in parts)


def test_the_assignment_never_changes_between_releases():
    assert split_ids([10, 10], val_split=2, test_split=2)["val"] == {"0/5", "1/8"}


def test_defaults_counts_and_seeds():
    assert len(split_ids([50, 50])["val"]) == 10
    assert split_ids([50, 50], val_split=0).keys() == split_ids([1, 1]).keys() == {"train"}
    assert split_ids([50], val_split=7)["val"] != split_ids([50], val_split=7, split_seed=1)["val"]


@pytest.mark.parametrize("group_by", [r"^\d/(\d)", lambda id: id[2]])
def test_groups_stay_together(group_by):
    parts = split_ids([60, 60], val_split=0.3, group_by=group_by)
    assert not {id[2] for id in parts["train"]} & {id[2] for id in parts["val"]}


def test_a_shared_image_joins_two_groups(tmp_path):
    rows = [
        {"image": f"{(n + 1) // 2}.jpg" if n % 4 else f"own{n}.jpg", "patient": n // 2, "label": 0} for n in range(40)
    ]
    write(tmp_path, {"a.json": json.dumps(rows), "own0.jpg": jpeg(0)})
    tables = ManifestDataModule("a.json", val_split=0.5, group_by="patient").tables
    assert not set(tables["train"].take("patient")) & set(tables["val"].take("patient"))
    assert not set(tables["train"].hashes("image")) & set(tables["val"].hashes("image"))


def test_a_copy_elsewhere_splits_alike(tmp_path):
    root = class_folders(tmp_path / "here", 30)
    assert ids_of(folder(root, val_split=0.3)) == ids_of(
        folder(shutil.copytree(root, tmp_path / "there"), val_split=0.3)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_split": 1.5}, "fraction below 1"),
        ({"val_split": 30}, "Cannot take 30"),
        ({"val_split": None, "folds": 3}, "go together"),
        ({"val_split": 0.1, "folds": 3, "fold": 0}, "exclude each other"),
        ({"val_split": 0.2, "group_by": "patient"}, "not among the columns"),
    ],
)
def test_impossible_splits_are_refused(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        folder(class_folders(tmp_path, 12), **options).setup()


def test_asking_for_a_split_that_the_data_has_raises(tmp_path):
    class_folders(tmp_path / "train", 9), class_folders(tmp_path / "val", 3)
    with pytest.raises(OptionError, match="has its own"):
        folder(tmp_path, val_split=0.2).setup()


def test_a_split_file_pins_the_split_as_the_data_grows(tmp_path, caplog):
    root = write(class_folders(tmp_path / "data", 30), {"=sum/1,2.jpg": jpeg(0), "=sum/'x.jpg": jpeg(1)})
    first = ids_of(folder(root, val_split=0.3, test_split=0.2, split_file="split.csv"))
    written = (tmp_path / "split.csv").read_text()
    assert "\n=" not in written
    class_folders(root, 30, start=30)
    later = ids_of(folder(root, val_split=None, split_seed=9, split_file="split.csv"))
    assert (later["val"], later["test"], len(later["train"])) == (first["val"], first["test"], len(first["train"]) + 30)
    assert (tmp_path / "split.csv").read_text() == written
    assert "val 10 (pinned by" in caplog.text


def test_a_split_file_as_a_spreadsheet_saves_it(tmp_path):
    write(
        class_folders(tmp_path / "data", 3),
        {"../split.csv": "\ufeffMy split;\r\nID;Split\r\na/000.jpg;Validation\r\n;\r\nb/001.jpg;TRAIN\r\n"},
    )
    assert ids_of(folder("data", val_split=None, stratify=False, split_file="split.csv")) == {
        "train": ["b/001.jpg", "c/002.jpg"],
        "val": ["a/000.jpg"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,split\na/000.jpg,trian\n", "line 2.*Did you mean 'train'"),
        ("id,split\na/000.jpg,val\na/000.jpg,train\n", "line 3.*two splits"),
        ("id,split\na/000.jpg,val\n", "'a', which train has not"),
        ("id,split\nother.jpg,val\n", "none of this data's ids"),
        ("id,split,format_version\na/000.jpg,val,2\n", "upgrade"),
    ],
)
def test_a_bad_split_file_is_explained(tmp_path, text, message):
    write(class_folders(tmp_path / "data", 3), {"../split.csv": text})
    with pytest.raises(DataError, match=message):
        folder("data", split_file="split.csv").setup()


@pytest.mark.parametrize("subset", [[3, 4, 5], np.arange(6) > 2, [False] * 3 + [True] * 3])
def test_a_subset_is_indices_or_flags(subset):
    assert split_ids([3, 3], val_split=0, subset=subset)["train"] == {"1/0", "1/1", "1/2"}
    with pytest.raises(OptionError, match="a flag for each sample"):
        split_ids([3, 3], val_split=0, subset=[True, False])


def test_a_class_of_one_is_trained_on_in_every_fold():
    assert all("2/0" in split_ids([10, 10, 1], folds=3, fold=fold)["train"] for fold in range(3))


@pytest.mark.parametrize(
    ("edited", "message"), [("val val val", "no sample for training"), ("val train train", "are one image")]
)
def test_a_split_file_that_was_edited_into_a_leak(tmp_path, edited, message):
    lines = map("{},{}\n".format, ["0.jpg", "0.jpg#1", "1.jpg"], edited.split())
    write(tmp_path, {"list.csv": "image,text\n0.jpg,a\n0.jpg,b\n1.jpg,c\n", "split.csv": "id,split\n" + "".join(lines)})
    write(tmp_path, {"0.jpg": jpeg(0)})
    with pytest.raises(DataError, match=message):
        ManifestDataModule("list.csv", split_file="split.csv").setup()
