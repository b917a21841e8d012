"""The general tools: records in memory, filters, patterns, templates, separate splits, and `loader`."""

import gzip
import io
import json
import logging
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from datamodules import (
    DataError,
    DatasetDataModule,
    HuggingFaceDataModule,
    ImageFolderDataModule,
    ManifestDataModule,
    MixedDataModule,
    OptionError,
    PairedImageDataModule,
    WebDatasetDataModule,
)
from tests.data import PLAIN, column, encode, hwc, photo, png, rows, tar, write

OPTIONS = {**PLAIN, "num_workers": 0}
PATHS = ["bee/0.png", "ant/1.png", "bee/2.png"]
FRAME = pandas.DataFrame({"image": PATHS, "label": ["bee", "ant", "bee"], "score": [0.5, None, 0.25]})


@pytest.fixture(autouse=True)
def _images(tmp_path):
    write(tmp_path, {path: png(number) for number, path in enumerate(PATHS)})


IN_MEMORY = {
    "DataFrame": FRAME,
    "indexed, with categories": FRAME.astype({"label": "category"}).set_index("image"),
    "picked rows, with Paths": FRAME.assign(image=list(map(Path, PATHS))).set_axis([7, 3, 5]),
    "Arrow": pa.Table.from_pandas(FRAME),
    "dict": {"image": list(map(Path, PATHS)), "label": np.array(["bee", "ant", "bee"])},
    "list of dicts": FRAME.to_dict("records"),
    "pairs": list(zip(PATHS, FRAME.label, strict=True)),
    "path to label": dict(zip(PATHS, FRAME.label, strict=True)),
}


@pytest.mark.parametrize("records", IN_MEMORY.values(), ids=IN_MEMORY)
def test_records_in_memory_are_a_manifest(records):
    module = ManifestDataModule(records, val=records, test={"a": records}, **{**OPTIONS, "val_split": None})
    for split in ("train", "val", "test/a"):
        seen = rows(module.dataloader(split))
        assert [(row["id"], int(row["label"])) for row in seen] == list(zip(PATHS, [1, 0, 1], strict=True))
        assert (hwc(seen[2]["image"]) == photo(2)).all()


def with_scores(place, kind, scores, **options):
    records = [{"image": PATHS[0], "label": f"c{n}", "score": score} for n, score in enumerate(scores)]
    frame = pandas.DataFrame(records).astype({"score": float})
    if kind == "tar":
        members = (
            (f"{n}.{end}", each)
            for n, row in enumerate(records)
            for end, each in (("png", png(0)), ("json", json.dumps(row)))
        )
        return WebDatasetDataModule(tar(place / "a.tar", members), **options)
    if kind in ("dataset", "stream"):
        dataset = datasets.Dataset.from_pandas(frame[::-1], preserve_index=False).select(range(len(frame))[::-1])
        if kind == "stream":
            return HuggingFaceDataModule(dataset.to_iterable_dataset(), classes=list(frame.label), **options)
        return HuggingFaceDataModule(dataset, **options)
    if kind == "frame":
        return ManifestDataModule(frame, **options)
    write(
        place,
        {"list": {"csv": frame.to_csv(index=False), "parquet": frame.to_parquet(), "json": json.dumps(records)}[kind]},
    )
    return ManifestDataModule(place / "list", **options)


@pytest.mark.parametrize("kind", ["csv", "json", "parquet", "frame", "tar", "dataset", "stream"])
@settings(max_examples=8)
@given(st.lists(st.none() | st.sampled_from([0, 0.25, 2, 10]), max_size=5), st.sampled_from([">", "!=", "in"]))
def test_filters_keep_the_rows_that_pass(tmp_path, kind, scores, operator):
    scores, name = [*scores, 10], "json.score" if kind == "tar" else "score"
    module = with_scores(
        tmp_path, kind, scores, filters=[[name, operator, [2, 10] if operator == "in" else 0.25]], **OPTIONS
    )
    kept = [
        f"c{n}" for n, each in enumerate(scores) if each is not None and (each > 0.25 or (operator, each) == ("!=", 0))
    ]
    assert [module.classes[label] for label in column(module, "label")] == kept
    assert kind == "stream" or module.classes == kept


def test_filters_name_source_columns_and_come_before_the_checks():
    frame = FRAME.assign(species=["bee", None, "wasp"]).drop(columns="label")
    either = [[("species", "=", "wasp")], [("score", ">=", 0.5)]]
    module = ManifestDataModule(frame, columns={"label": "species"}, filters=either, **OPTIONS)
    assert column(module, "id") == [PATHS[0], PATHS[2]]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ([("scor", ">", 0)], "Did you mean 'score'"),
        ([("label", ">", 0)], "holds text"),
        ([("score", "about", 0)], "does not suit"),
        ([("score", ">", 9)], "No row"),
        ("score > 0", "list of conditions"),
    ],
)
def test_a_wrong_filter_is_explained(filters, message):
    with pytest.raises(ValueError, match=message):
        ManifestDataModule(FRAME, filters=filters).setup()


def test_a_pattern_reads_listed_paths_and_members(tmp_path):
    assert column(ManifestDataModule(PATHS, pattern="{label}/*", **OPTIONS), "label") == [1, 0, 1]
    shard = tar(
        tmp_path / "a.tar", {f"{split}/cat.{n}.png": png(n) for n, split in enumerate(["train", "train", "test"])}
    )
    module = WebDatasetDataModule(shard, pattern="{split}/{label}.*.png", **OPTIONS)
    assert (module.classes, len(column(module, "id")), len(column(module, "id", "test"))) == (["cat"], 2, 1)
    with pytest.raises(DataError, match=r"'ant/1\.png', which does not fit"):
        ManifestDataModule(PATHS, pattern="bee/{label}.png").setup()


def test_a_template_makes_paths(tmp_path):
    write(tmp_path, {"list.csv": "no,kind\n0,bee\n1,ant\n", "bare.csv": "0,bee\n1,ant\n"})
    for name, image in (("list.csv", "{kind}/{no}.png"), ("list.csv", "*/{no}.png"), ("bare.csv", "*/{0}.png")):
        assert column(ManifestDataModule(name, columns={"image": image}, **OPTIONS), "id") == PATHS[:2]
    write(tmp_path, {"wasp/1.png": png(0)})
    with pytest.raises(DataError, match="Narrow the star"):
        ManifestDataModule("list.csv", columns={"image": "*/{no}.png"}).setup()


def test_each_split_may_be_a_folder_or_a_manifest(tmp_path):
    write(tmp_path, {f"photos/{path}": png(0) for path in PATHS} | {"held/bee/9.png": png(1), "new/9.png": png(2)})
    write(tmp_path, {"val/notes.txt": "9.png\tbee\t0\t0\n", "val/images/9.png": png(3)})
    given = {"train": "photos", "val": "val/notes.txt", "test": {"held": "held"}, "predict": "new"}
    module = ImageFolderDataModule(**given, columns={"image": 0, "label": 1}, image_size=8, num_workers=0)
    assert module.classes == ["ant", "bee"]
    assert [module.first_batch(split)[1].tolist() for split in ("val", "test/held")] == [[1], [1]]
    assert module.first_batch("predict")["id"] == ["9.png"]
    for wrong in ({"root": ".", "train": "photos"}, {}, {"root": "photos", "columns": {"label": 1}}):
        with pytest.raises(OptionError):
            ImageFolderDataModule(**wrong).setup()


def npy(value):
    np.save(out := io.BytesIO(), np.full((5, 4, 6), value, np.float32))
    return out.getvalue()


def bands(file):
    return torch.from_numpy(np.load(file))


def test_every_module_takes_a_loader(tmp_path):
    write(tmp_path, {"x/1.npy": npy(1), "x/2.npy": npy(2)})
    shard = tar(tmp_path / "a.tar", {"1.npy": npy(1), "2.npy.gz": gzip.compress(npy(2))})
    dataset = datasets.Dataset.from_dict({"image": [npy(1), npy(2)]})
    options = {"loader": bands, "shuffle": False, "val_split": 0, "num_workers": 0}
    for module in (
        ManifestDataModule({"image": ["x/1.npy", "x/2.npy"]}, **options),
        WebDatasetDataModule(shard, columns={"image": "npy"}, **options),
        HuggingFaceDataModule(dataset, **options),
        HuggingFaceDataModule(dataset.to_iterable_dataset(), **options),
        MixedDataModule([ManifestDataModule({"image": [f"x/{n}.npy"]}) for n in (1, 2)], **options),
    ):
        images = module.first_batch()["image"]
        assert (images.shape, images[:, 0, 0, 0].tolist()) == ((2, 5, 4, 6), [1, 2])
    with pytest.raises(OptionError, match="no effect"):
        DatasetDataModule(torch.zeros(4, 2), loader=bands).setup()


def test_masks_move_with_what_a_loader_gives(tmp_path):
    ids = np.arange(24, dtype=np.uint8).reshape(4, 6)
    write(tmp_path, {"pairs/1.npy": npy(1), "pairs/1_ids.png": encode(Image.fromarray(ids))})
    folders, flip = {"image": "{id}.npy", "mask": "{id}_ids.png"}, v2.RandomHorizontalFlip(1)
    batch = PairedImageDataModule("pairs", folders, loader=bands, train_transform=flip).first_batch()
    assert (batch["image"].shape, batch["mask"][0].tolist()) == ((1, 5, 4, 6), ids[:, ::-1].tolist())
    with pytest.raises(OptionError, match="ToImage"):
        PairedImageDataModule("pairs", folders, loader=np.load, train_transform=flip).first_batch()


def test_null_partitions_and_lists_of_classes():
    FRAME.assign(site=["a", None, "b"]).to_parquet("parts", partition_cols=["site"])
    assert sorted(column(ManifestDataModule("parts/*/*.parquet", root=".", **OPTIONS), "site"), key=str) == [
        None,
        "a",
        "b",
    ]
    features = datasets.Features(
        image=datasets.Value("string"), label=datasets.List(datasets.ClassLabel(names=["z", "y", "x"]))
    )
    datasets.Dataset.from_dict({"image": PATHS[:2], "label": [[0, 2], []]}, features).to_parquet("tags.parquet")
    module = ManifestDataModule("tags.parquet", **OPTIONS)
    assert (module.classes, column(module, "label")) == (["z", "y", "x"], [[1, 0, 1], [0, 0, 0]])


def test_a_key_ends_at_the_first_dot_and_members_may_be_gzipped(tmp_path):
    members = {"7.cam.0.png.gz": gzip.compress(png(1)), "7.cam.1.png": png(2), "7.txt.gz": gzip.compress(b"seven")}
    module = WebDatasetDataModule(tar(tmp_path / "a.tar", members), columns={"image": "cam.0.png"}, **OPTIONS)
    (row,) = rows(module.train_dataloader())
    assert (row["id"], row["text"], row["cam.1.png"]) == ("a.tar/7", "seven", png(2))
    assert (hwc(row["image"]) == photo(1)).all()


@pytest.mark.parametrize("streaming", [False, True])
def test_captions_that_the_library_leaves_as_bytes(tmp_path, streaming):
    shard = tar(tmp_path / "a.tar", {"0.png": png(0), "0.caption": "Bär"})
    dataset = datasets.load_dataset("webdataset", data_files=str(shard), streaming=streaming)
    assert column(HuggingFaceDataModule(dataset, **OPTIONS), "text") == ["Bär"]


def test_splits_in_a_datasets_column_are_kept():
    dataset = datasets.Dataset.from_dict({"image": PATHS, "split": ["train", "test", "train"]})
    assert column(HuggingFaceDataModule(dataset, **OPTIONS), "id", "test") == [PATHS[1]]


def test_one_line_says_how_a_manifest_was_read(tmp_path, caplog):
    write(tmp_path, {"list.csv": f"My list\nFile;species;site\n{PATHS[0]};bee;3\n"})
    with caplog.at_level(logging.INFO):
        ManifestDataModule("list.csv", columns={"label": "species"}).setup()
    (line,) = (each for each in caplog.messages if each.startswith("Read"))
    assert "';' and a header on line 2, with label from 'species', image from 'File'; 'site' as they are" in line


def test_a_blank_is_not_outside_a_list():
    frame = FRAME.assign(language=["en", "", "de"])
    assert column(ManifestDataModule(frame, filters=[("language", "not in", ["en"])], **OPTIONS), "id") == PATHS[2:]
    with pytest.raises(OptionError, match="needs a list"):
        ManifestDataModule(frame, filters=[("language", "not in", "en")]).setup()


def test_other_things_in_memory():
    for records in (FRAME[["image", "label"]].to_numpy(), pandas.DataFrame(zip(PATHS, "bab", strict=True))):
        assert column(ManifestDataModule(records, **OPTIONS), "label") == [1, 0, 1]
    assert column(ManifestDataModule(FRAME.image, **OPTIONS), "id") == PATHS
    module = ManifestDataModule({"N": [0], "kind": ["bee"]}, columns={"image": "{kind}/{n:01d}.png"}, **OPTIONS)
    assert column(module, "id") == PATHS[:1]
    for wrong, message in ((iter(PATHS), "Make a list"), (pandas.concat([FRAME, FRAME.label], axis=1), "two columns")):
        with pytest.raises(ValueError, match=message):
            ManifestDataModule(wrong).setup()


@pytest.mark.parametrize("ending", ["", ","])
def test_files_that_were_joined(tmp_path, ending):
    first = f"image,label\n{PATHS[0]},1{ending}\n"
    write(
        tmp_path, {"a.csv": f"{first}\ufeffimage,label\n{PATHS[1]},0\n", "b.csv": f"{first}label,image\n0,{PATHS[1]}\n"}
    )
    assert column(ManifestDataModule("a.csv", **OPTIONS), "label") == [1, 0]
    with pytest.raises(DataError, match="line 3 is the header again"):
        ManifestDataModule("b.csv").setup()


def test_held_out_data_takes_only_its_own_rows_and_tells_of_overlaps(caplog):
    module = ManifestDataModule(FRAME, FRAME.assign(split=["test", "val", "test"]), **{**OPTIONS, "val_split": None})
    assert column(module, "id", "val") == [PATHS[1]]
    assert "1 images of val are in train too" in caplog.text


def test_dotted_names_and_cut_members_of_a_shard(tmp_path):
    members = {f"{key}.{end}": each for key in ("a", "b", "c", "a.1") for end, each in (("png", png(0)), ("cls", "0"))}
    assert len(column(WebDatasetDataModule(tar(tmp_path / "a.tar", members), **OPTIONS), "id")) == 4
    with pytest.raises(DataError, match="compression is damaged"):
        WebDatasetDataModule(tar(tmp_path / "b.tar", {"0.png": png(0), "0.cls.gz": gzip.compress(b"123")[:13]})).setup()
    shard = tar(tmp_path / "c.tar", {"train/0.png": png(0), "test/1.png": png(1)})
    with pytest.raises(DataError, match=r'pattern="\{split\}/\*\*"'):
        WebDatasetDataModule(shard).setup()
    assert column(WebDatasetDataModule(shard, pattern="{split}/**", **OPTIONS), "id") == ["c.tar/train/0"]
