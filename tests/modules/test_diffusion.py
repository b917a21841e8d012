"""What diffusion training needs: crops as fields, captions, repeats, pairs of batches, latents."""

import json
import random
from collections import Counter

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

import datamodules as dms
from datamodules import DropTags, OptionError, ShuffleTags
from tests.data import AS_BYTES, class_folders, column, gap, hwc, jpeg, npy, photo, png, rows, tar, write
from tests.servers import http_server
from tests.tiny import tokenizer
from tests.training import in_step_order

SIZES = [(90, 60), (50, 80), (64, 64), (121, 59)]
EXTRAS = ["original_size", "crop_top_left", "flipped", "index"]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    write(tmp_path, {f"{n}.png": png(n, size) for n, size in enumerate(SIZES)})


def captioned(texts="abcd", **options):
    records = [{"image": f"{n}.png", "text": text} for n, text in enumerate(texts)]
    return dms.ManifestDataModule(records, **{"image_size": 16, **options})


def as_dataset(**options):
    return dms.DatasetDataModule([{"image": photo(n, size)} for n, size in enumerate(SIZES)], **options)


@pytest.mark.parametrize("make", [captioned, as_dataset])
@pytest.mark.parametrize("flips_first", [False, True])
def test_the_extra_fields_say_what_was_cropped(make, flips_first):
    steps = [v2.RandomCrop(32), v2.RandomHorizontalFlip()][:: -1 if flips_first else 1]
    data = make(train_transform=[v2.Resize(40), *steps, AS_BYTES], extra_fields=EXTRAS)
    loader = data.train_dataloader()
    seen = [row for _ in range(4) for batch in loader for row in rows([{"id": batch["index"], **batch}])]
    for row in seen:
        original, (top, left) = photo(int(row["index"]), SIZES[row["index"]]), row["crop_top_left"].tolist()
        resized = v2.Resize(40)(original)
        expected = (resized.transpose(Image.FLIP_LEFT_RIGHT) if row["flipped"] else resized).crop(
            (left, top, left + 32, top + 32)
        )
        assert row["original_size"].tolist() == [original.height, original.width]
        assert gap(hwc(row["image"]), expected).max() <= 1
    assert [seen[0][name].dtype for name in EXTRAS] == [torch.int64, torch.int64, torch.bool, torch.int64]
    assert len({bool(row["flipped"]) for row in seen}) == 2


def test_the_extra_fields_with_buckets_in_a_mixture():
    data = dms.MixedDataModule([captioned(), captioned("ef")], buckets=[(32, 32)], extra_fields=EXTRAS, shuffle=False)
    assert column(data, "crop_top_left") == [[0, 8], [10, 0], [0, 0], [0, 17], [0, 8], [10, 0]]
    assert column(data, "index") == list(range(6))
    assert data.train_dataloader().path.startswith("fused")


@pytest.mark.parametrize("step", [v2.RandomRotation(10), lambda image: image])
def test_a_crop_that_cannot_be_told_is_refused(step):
    with pytest.raises(OptionError, match="crop_top_left cannot be told"):
        captioned(train_transform=[step, v2.RandomCrop(8), AS_BYTES], extra_fields=EXTRAS).first_batch()


def test_several_tokenizers_and_any_callable():
    def lengths(texts):
        return torch.tensor([[len(text), 0] for text in texts])

    batch = captioned(["a", "bcd"], tokenizer=[tokenizer(4), tokenizer(6)], shuffle=False).first_batch()
    assert (batch["input_ids"].shape, batch["attention_mask_2"].shape) == ((2, 4), (2, 6))
    data = captioned(["a", "bcd"], tokenizer={"one": tokenizer(4), "two": lengths}, shuffle=False)
    assert torch.equal(data.first_batch()["input_ids_one"], batch["input_ids"])
    assert column(data, "input_ids_two") == [[1, 0], [3, 0]]
    assert data.train_dataloader().path.startswith("fused")
    with pytest.raises(OptionError, match="a row for each"):
        captioned(tokenizer=lambda texts: [1]).first_batch()


def test_one_caption_in_each_epoch():
    texts = [["a1", "a2", "a3"], ["b1"], ["c1", "c2"], ["d1", "d2"]]
    data = dms.MixedDataModule([captioned(texts, val_split=1)], captions="one", buckets=True, image_size=32)
    loader = data.train_dataloader()
    epochs = [sorted(row["text"] for row in rows(loader)) for _ in range(30)]
    (held_out,) = column(data, "text", "val")
    assert {tuple(text[0] for text in epoch) for epoch in epochs} == {tuple(sorted(set("abcd") - {held_out[0]}))}
    assert {text for epoch in epochs for text in epoch} == {text for own in texts for text in own if own[0] != held_out}
    assert len(data.train_dataset) == 3
    assert len(captioned(texts).train_dataset) == 8


def shout(text):
    return f"{text.upper()}{random.randrange(1000)}"


@pytest.mark.parametrize("transform", [[ShuffleTags(keep=1), DropTags(0.3, keep=1)], shout])
def test_a_text_transform_is_seeded_and_for_training_only(transform):
    def texts(**options):
        loader = captioned(["k, a, b, c, d"] * 4, text_transform=transform, **options).train_dataloader()
        assert loader.path.startswith("fused")
        return [row["text"] for _ in range(2) for row in rows(loader)]

    state = random.getstate()
    assert texts(num_workers=0) == texts(num_workers=2, batch_size=3)
    assert (len(set(texts())) > 4, random.getstate()) == (True, state)
    data = captioned(["k, a, b"] * 4, text_transform=transform, tokenizer=tokenizer(), val_split=1)
    assert column(data, "text", "val") == ["k, a, b"]
    batch = data.first_batch()
    assert batch["input_ids"].tolist() == tokenizer()(batch["text"], padding="max_length")["input_ids"]


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.text("abc ", min_size=1).map(str.strip).filter(bool)), st.integers(0, 3), st.randoms())
def test_tags_are_only_moved_or_left_out(tags, keep, generator):
    shuffled, dropped = (each(",".join(tags), generator) for each in (ShuffleTags(keep=keep), DropTags(0.5, keep=keep)))
    shuffled, dropped = (text.split(", ") if text else [] for text in (shuffled, dropped))
    assert (sorted(shuffled), shuffled[:keep], dropped[:keep]) == (sorted(tags), tags[:keep], tags[:keep])
    assert Counter(dropped) <= Counter(tags)


def test_a_default_text_serves_images_that_have_none(tmp_path):
    write(
        tmp_path,
        {"in/0.png": png(0), "in/0.txt": "own", "in/1.png": png(1), "a.csv": "image,text\n0.png,own\n1.png,\n"},
    )
    records = [{"image": "0.png", "text": "own"}, {"image": "1.png"}]
    options = {"default_text": "default", "shuffle": False, "image_size": 8}
    for data in (
        dms.ImageFolderDataModule("in", **options),
        dms.PairedImageDataModule("in", **options),
        dms.ManifestDataModule("a.csv", **options),
        dms.ManifestDataModule(records, **options),
        dms.HuggingFaceDataModule(datasets.Dataset.from_list(records), **options),
        dms.HuggingFaceDataModule(datasets.Dataset.from_list(records).to_iterable_dataset(), **options),
        dms.WebDatasetDataModule(
            tar(tmp_path / "a.tar", {"0.png": png(0), "0.txt": "own", "1.png": png(1)}), **options
        ),
    ):
        assert column(data, "text") == ["own", "default"]


def test_kohyas_folders(tmp_path):
    files = {
        "3_my_dog/a.png": png(0),
        "3_my_dog/b.png": png(1, (30, 60)),
        "3_my_dog/b.txt": "own",
        "1_cat/c.png": png(2),
        "1_cat/c.txt": "\n",
    }
    data = dms.ImageFolderDataModule(
        write(tmp_path / "in", files), pattern="{repeats}_{text}/*", buckets=True, image_size=32
    )
    assert Counter(column(data, "text")) == {"my_dog": 3, "own": 3, "cat": 1}
    assert len(column(data, "text", "predict")) == 3


def test_repeats_by_column_class_or_folder(tmp_path):
    root = class_folders(tmp_path / "in", 6)
    by_class = dms.ImageFolderDataModule(root, repeats={"a": 3, "c": 0}, val_split=0, as_tuple=None, image_size=8)
    assert Counter(column(by_class, "label")) == {0: 6, 1: 2}
    records = [{"image": "in/a/000.jpg", "n": 2}, {"image": "in/b/001.jpg", "n": 1}]
    for repeats in ("n", {"a": 2}):
        data = dms.ManifestDataModule(records, repeats=repeats, image_size=8)
        assert Counter(column(data, "n")) == {2: 2, 1: 1}
        assert Counter(column(dms.MixedDataModule([data], repeats=2), "n")) == {2: 4, 1: 2}
    with pytest.raises(OptionError, match="no class or folder"):
        dms.ManifestDataModule(records, repeats={"z": 2}).first_batch()


@pytest.mark.parametrize("buckets", [None, True])
def test_dreambooths_pairs(tmp_path, buckets):
    write(
        tmp_path, {f"own/{n}.png": png(n, SIZES[n]) for n in range(3)} | {f"prior/{n}.png": png(n) for n in range(11)}
    )

    def module(rank, **options):
        parts = [dms.ImageFolderDataModule(name, default_text=name) for name in ("own", "prior")]
        return dms.MixedDataModule(
            parts, paired=True, batch_size=2, image_size=32, buckets=buckets, rank=rank, world_size=2, **options
        )

    batches = [list(module(rank).train_dataloader()) for rank in range(2)]
    counts = Counter(in_step_order([[batch["id"] for batch in own] for own in batches]))
    assert sorted(counts.values()) == [1] * 11 + [3, 4, 4]
    (tmp_path / "prior/4.png").write_bytes(b"")
    for batch in (
        *batches[0],
        *batches[1],
        *(each for rank in range(2) for each in module(rank, on_error="skip").train_dataloader()),
    ):
        half = len(batch["image"]) // 2
        assert batch["text"] == ["own"] * half + ["prior"] * half


LATENTS = [np.full((4, 2, 2 + n % 2), n, np.float16) for n in range(6)]


def test_latents_without_images(tmp_path):
    files = {f"{n}.npy": npy(each) for n, each in enumerate(LATENTS)} | {f"{n}.txt": f"t{n}" for n in range(6)}
    root, texts = write(tmp_path / "in", files), [f"t{n}" for n in range(6)]
    pq.write_table(pa.table({"latent": list(map(npy, LATENTS)), "text": texts}), "a.parquet")
    shard = tar(tmp_path / "a.tar", {name.replace(".npy", ".latent.npy"): each for name, each in sorted(files.items())})
    options = {"kinds": {"latent": "array"}, "buckets": True, "batch_size": 3}
    with http_server(tmp_path) as server:
        for data in (
            dms.ManifestDataModule([{"id": n, "latent": f"in/{n}.npy", "text": texts[n]} for n in range(6)], **options),
            dms.ManifestDataModule("a.parquet", **options),
            dms.ManifestDataModule(f"{server.url}/a.parquet", **options),
            dms.WebDatasetDataModule(shard, **options),
            dms.WebDatasetDataModule(f"{server.url}/a.tar", **options),
            dms.PairedImageDataModule(root, {"latent": "{id}.npy", "text": "{id}.txt"}, **options),
            dms.HuggingFaceDataModule(datasets.Dataset.from_dict({"latent": LATENTS, "text": texts}), **options),
        ):
            batches = list(data.train_dataloader())
            assert sorted(batch["latent"].shape for batch in batches) == [(3, 4, 2, 2), (3, 4, 2, 3)]
            assert {row["text"]: (row["latent"].dtype, int(row["latent"].max())) for row in rows(batches)} == {
                text: (torch.float16, n) for n, text in enumerate(texts)
            }


def test_rows_that_img2dataset_marks_as_failed_are_left_out():
    table = {
        "jpg": [jpeg(0), None, jpeg(1)],
        "caption": list("abc"),
        "status": ["success", "failed_to_download", "success"],
    }
    pq.write_table(pa.table(table), "a.parquet")
    for data in (dms.ManifestDataModule("a.parquet"), dms.HuggingFaceDataModule(datasets.Dataset.from_dict(table))):
        assert sorted(column(data, "text")) == ["a", "c"]


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_buckets_on_remote_data_resume_on_other_ranks(tmp_path, kind):
    sizes = [(200, 400) if n % 37 == 0 else (300, 200) if n % 2 else (240, 240) for n in range(150)]
    images = [jpeg(n, size, quality=98) for n, size in enumerate(sizes)]
    tar(tmp_path / "a.tar", {f"{n}.jpg": each for n, each in enumerate(images)})
    pq.write_table(pa.table({"image": images}), "a.parquet", 6)
    with http_server(tmp_path) as server:

        def on(rank, ranks, batch_size):
            make = dms.WebDatasetDataModule if kind == "tar" else dms.ManifestDataModule
            options = {"buckets": [(16, 8), (8, 12), (10, 10)], "extra_fields": EXTRAS, "cache": False}
            return make(f"{server.url}/a.{kind}", batch_size=batch_size, rank=rank, world_size=ranks, **options)

        def run(ranks, batch_size, state, steps=None):
            modules, seen = [on(rank, ranks, batch_size) for rank in range(ranks)], []
            for data in modules:
                data.load_state_dict(state)
                seen.append([batch for _, batch in zip(range(steps or 999), data.train_dataloader(), strict=False)])
            for batch in (batch for own in seen for batch in own):
                assert (
                    batch["original_size"]
                    == torch.tensor(batch["image"].shape[2:]) * batch["original_size"][0, 0] // batch["image"].shape[2]
                ).all()
            return in_step_order([[batch["index"].tolist() for batch in own] for own in seen]), modules[0].state_dict()

        first, state = run(2, 4, {}, steps=5)
        second, state = run(3, 5, state, steps=2)
        third, state = run(3, 5, json.loads(json.dumps(state)), steps=1)
        assert sorted(first + second + third + run(1, 7, state)[0]) == list(range(150))
