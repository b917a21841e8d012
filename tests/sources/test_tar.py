import json
import pickle
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DataError, WebDatasetDataModule
from datamodules.sources.tar import members as tar_index
from tests.data import PLAIN, column, hwc, jpeg, photo, png, rows, tar

PNG = png(0)


def read(shards, **options):
    return WebDatasetDataModule(shards, **{**PLAIN, "batch_size": 1, "num_workers": 0, **options})


keys = st.from_regex(r"(v1\.0/|\./|a b/)?(cat\.[0-9]|[0-9]{1,3}|ü{60}|x{120})", fullmatch=True)


@given(
    st.lists(keys, min_size=1, max_size=6, unique_by=lambda key: key.removeprefix("./")),
    st.sampled_from(["w", "w:gz", "w:bz2", "w:xz"]),
    st.randoms(),
)
def test_members_in_any_order_with_any_names(tmp_path, names, mode, random):
    members = [("._0.png", b"litter"), ("README.txt", "about"), ("__MACOSX/1.png", b"litter")]
    for number, name in enumerate(names):
        members += [(f"{name}.{random.choice(['png', 'JPG', 'image'])}", png(number)), (f"{name}.txt", f"{number}\n")]
    random.shuffle(members)
    seen = rows(read(tar(tmp_path / "a.tar", members, mode)).train_dataloader())
    assert {row["id"]: row["text"] for row in seen} == {
        f"a.tar/{name.removeprefix('./')}": str(n) for n, name in enumerate(names)
    }
    assert all((hwc(row["image"]) == photo(int(row["text"]))).all() for row in seen)


@pytest.mark.parametrize(
    "given", ["shards", "shards/*.tar", "shards/{0..2}.tar", [f"shards/{n}.tar" for n in range(3)]]
)
def test_ways_to_name_shards_whose_keys_repeat(tmp_path, given):
    for n in range(3):
        tar(tmp_path / f"shards/{n}.tar", {"0.png": PNG, "0.cls": str(n)})
    assert column(read(given), "id") == ["0.tar/0", "1.tar/0", "2.tar/0"]
    assert column(read(given), "label") == [0, 1, 2]


def test_suffixes_name_the_fields(tmp_path):
    members = {"0.image": PNG, "0.conditioning_image": png(1), "0.mask.png": png(2), "0.prompt": '{"text": "hi"}'}
    assert list(read(tar(tmp_path / "a.tar", members)).tables["train"].columns) == [
        "id",
        "image",
        "conditioning_image",
        "mask",
        "text",
    ]
    members = {"0.left.png": PNG, "0.right.png": png(1), "0.json": json.dumps({"species": "ant", "caption": "one"})}
    module = read(
        tar(tmp_path / "b.tar", members),
        columns={"image": "right.png", "conditioning_image": "left.png", "label": "json.species"},
    )
    (row,) = rows(module.train_dataloader())
    assert (hwc(row["image"]) == photo(1)).all()
    assert (module.classes, row["text"]) == (["ant"], "one")


def test_pickles_stay_bytes_and_nothing_is_extracted(tmp_path):
    payload = pickle.dumps(["never loaded"])
    shard = tar(tmp_path / "in/a.tar", {"../up.png": PNG, "../up.pkl": payload})
    assert column(read(shard), "pkl") == [payload]
    assert [path.name for path in tmp_path.rglob("*.*")] == ["a.tar"]


def test_links_joined_archives_and_repeated_keys(tmp_path):
    first = tar(tmp_path / "a.tar", {"0.png": PNG})
    with tarfile.open(first, "a") as archive:
        link = tarfile.TarInfo("1.png")
        link.type, link.linkname = tarfile.LNKTYPE, "0.png"
        archive.addfile(link)
    first.write_bytes(first.read_bytes() + tar(tmp_path / "b.tar", {"0.png": png(1)}).read_bytes())
    seen = rows(read(first).train_dataloader())
    assert [(row["id"], (hwc(row["image"]) == photo(0)).all()) for row in seen] == [
        ("a.tar/0", True),
        ("a.tar/1", True),
        ("a.tar/0#1", False),
    ]


@given(st.floats(0, 1), st.sampled_from(["w", "w:gz"]))
def test_a_cut_anywhere_is_found(tmp_path, share, mode):
    shard = tar(tmp_path / "cut.tar", {f"{n}.jpg": jpeg(n) for n in range(4)}, mode)
    content = shard.read_bytes()
    shard.write_bytes(content[: int(share * (len(content.rstrip(b"\0")) - 1)) // 256 * 256])
    with pytest.raises(DataError, match=r"cut\.tar"):
        read(shard).setup()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"0.png": PNG, "0.txt": "a", "1.txt": "b"}, "a.tar, sample 1: the image is missing"),
        ({"0.png": PNG, "0.txt": "a", "1.png": PNG}, "a.tar, sample 1: the text is missing"),
        ({"0.png": PNG, "0.cls": "0", "1.png": PNG}, "member 1.png: the label is missing"),
        ({"0.png": PNG, "1.png": PNG, "1.json": "{"}, "1.json cannot be read"),
        ({"0.png": PNG, "1.png": PNG[:99]}, "a.tar, member 1.png: "),
    ],
)
def test_a_bad_sample_is_named_or_skipped(tmp_path, members, message):
    shard = tar(tmp_path / "a.tar", members)
    with pytest.raises(DataError, match=message):
        rows(read(shard).train_dataloader())
    assert set(column(read(shard, on_error="skip"), "id")) == {"a.tar/0"}


def test_a_member_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_index, "MAX_TEXT_BYTES", 10)
    with pytest.raises(DataError, match=r"0\.txt is sparse, or past the limit"):
        read(tar(tmp_path / "a.tar", {"0.png": PNG, "0.txt": "x" * 20})).setup()


def test_a_missing_shard_is_named(tmp_path):
    tar(tmp_path / "0.tar", {"0.png": PNG})
    with pytest.raises(DataError, match=r"no file at .*1\.tar"):
        read("{0,1}.tar").setup()


def test_a_second_image_is_never_a_sample_of_its_own(tmp_path):
    shard = tar(tmp_path / "a.tar", {"0.jpg": PNG, "0.png": PNG, "0.depth.png": PNG, "1.jpg": PNG, "1.png": PNG})
    with pytest.raises(DataError, match="two members for its image"):
        read(shard).setup()
    assert column(read(shard, columns={"conditioning_image": "png"}), "id") == ["a.tar/0", "a.tar/1"]


def test_other_names_for_texts_and_labels(tmp_path):
    members = {
        "0.jpg": PNG,
        "0.jpg.txt": "hi",
        "0.cls": "1",
        "0.class_name": "one",
        "0.species": "ant",
        "0.json": '{"a": {"b": "x"}}',
    }
    shard = tar(tmp_path / "a.tar", members)
    assert (column(read(shard), "text"), column(read(shard), "label")) == (["hi"], [1])
    assert [read(shard, columns={"label": each}).tables["train"].classes for each in ("species", "json.a.b")] == [
        ["ant"],
        ["x"],
    ]
    with pytest.raises(DataError, match="typo"):
        read(shard, columns={"label": "json.typo"}).setup()


def test_source_and_target_are_controlnets_pair(tmp_path):
    (row,) = rows(read(tar(tmp_path / "a.tar", {"0.source.png": png(1), "0.target.png": png(2)})).train_dataloader())
    assert (hwc(row["image"]) == photo(2)).all()
    assert "conditioning_image" in row
