"""The same conversations from each kind of source."""

import csv
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import datamodules as dms
from datamodules import DataError, tools
from tests.data import column, ids, photo, png, tar, write
from tests.language.families import family
from tests.servers import http_server

IMAGES = [[0], [], [1, 2], [2]]
SAID = [(f"question {n}", f"answer {n}") for n in range(4)]
EXPECTED = [
    [
        {"role": "user", "content": [*[{"type": "image"}] * len(own), {"type": "text", "text": asked}]},
        {"role": "assistant", "content": [{"type": "text", "text": said}]},
    ]
    for own, (asked, said) in zip(IMAGES, SAID, strict=True)
]
PATHS = [[f"{n}.png" for n in own] for own in IMAGES]
LLAVA = [
    {"conversations": [{"from": "human", "value": "<image>\n" * len(own) + asked}, {"from": "gpt", "value": said}]}
    | ({"image": own if len(own) > 1 else own[0]} if own else {})
    for own, (asked, said) in zip(PATHS, SAID, strict=True)
]
TRL = [{"messages": turns, "images": own} for turns, own in zip(EXPECTED, PATHS, strict=True)]
UNMARKED = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in SAID]


@pytest.fixture(autouse=True)
def _files(tmp_path):
    write(tmp_path, {f"{n}.png": png(n) for n in range(3)})


def llava_json(root):
    return write(root, {"a.json": json.dumps(LLAVA)}) / "a.json"


def trl_lines(root):
    return write(root, {"a.jsonl": "\n".join(map(json.dumps, TRL))}) / "a.jsonl"


def paths_within_turns(root):
    def filled(turns, own):
        parts = [{"type": "image", "image": path} for path in own] + turns[0]["content"][-1:]
        return {"messages": [{"role": "user", "content": parts}, turns[1]]}

    return list(map(filled, EXPECTED, PATHS))


def prompt_and_completion(root):
    return [
        {"prompt": turns[:1], "completion": turns[1:], "images": own}
        for turns, own in zip(UNMARKED, PATHS, strict=True)
    ]


def frame(root):
    return pd.DataFrame(LLAVA)


def parquet(root):
    pq.write_table(
        pa.table({"messages": UNMARKED, "images": [list(map(png, own)) for own in IMAGES]}), root / "a.parquet"
    )
    return root / "a.parquet"


def shard(root):
    members = {}
    for n, (turns, own) in enumerate(zip(UNMARKED, IMAGES, strict=True)):
        names = [f"{n}.png"] if len(own) == 1 else [f"{n}.{at + 9}.png" for at in range(len(own))]
        members |= {
            f"{n}.json": json.dumps({"messages": turns}),
            **dict(zip(names[::-1], map(png, own[::-1]), strict=True)),
        }
    return tar(root / "a.tar", members)


def dataset(root):
    made = datasets.Dataset.from_dict(
        {"messages": EXPECTED, "images": [[{"bytes": png(n)} for n in own] for own in IMAGES]}
    )
    return made.cast_column("images", datasets.List(datasets.Image()))


def cauldron(root):
    texts = [[{"user": asked, "assistant": said, "source": "x"}] for asked, said in SAID]
    return datasets.Dataset.from_dict({"texts": texts, "images": [list(map(photo, own)) for own in IMAGES]})


def options(**more):
    return {"processor": family("llava")[0], "shuffle": False, "num_workers": 0, **more}


def assert_expected(data):
    batch = next(iter(data.train_dataloader()))
    assert batch["messages"] == EXPECTED
    pixels = family("llava")[0].image_processor([photo(n) for own in IMAGES for n in own], return_tensors="pt")
    torch.testing.assert_close(batch["pixel_values"], pixels["pixel_values"])


@pytest.mark.parametrize(
    "source",
    [llava_json, trl_lines, paths_within_turns, prompt_and_completion, frame, parquet, shard, dataset, cauldron],
)
def test_each_source_gives_the_same_batch(tmp_path, source):
    if source is paths_within_turns:
        with pytest.raises(DataError, match=r"messages\.content\.image"):
            dms.VisionLanguageDataModule(source(tmp_path), **options()).first_batch()
    columns = {"images": "messages.content.image"} if source is paths_within_turns else None
    assert_expected(dms.VisionLanguageDataModule(source(tmp_path), columns=columns, **options()))


def test_every_module_takes_a_processor(tmp_path):
    assert_expected(dms.HuggingFaceDataModule(dataset(tmp_path), **options()))
    assert_expected(dms.HuggingFaceDataModule(dataset(tmp_path).to_iterable_dataset(), **options()))
    assert_expected(
        dms.MixedDataModule([dms.ManifestDataModule(LLAVA[:1]), dms.ManifestDataModule(TRL[1:])], **options())
    )
    with http_server(shard(tmp_path).parent) as server:
        assert_expected(dms.WebDatasetDataModule(f"{server.url}/a.tar", **options()))
        assert len(ids(dms.WebDatasetDataModule(f"{server.url}/a.tar", **options(pack=70)).train_dataloader())) == 4


def test_a_conversation_in_a_csv_cell(tmp_path):
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["image", "conversations"], ["0.png", json.dumps(LLAVA[0]["conversations"])]])
    batch = dms.ManifestDataModule("a.csv", image_size=8).first_batch()
    assert (batch["messages"], batch["image"].shape) == (EXPECTED[:1], (1, 3, 8, 8))


@pytest.mark.parametrize("cache", [False, True])
def test_without_a_processor_each_image_gets_the_transform(tmp_path, cache):
    data = dms.HuggingFaceDataModule(dataset(tmp_path), image_size=8, shuffle=False, cache=cache, val_split=0)
    for _ in range(2):
        shapes = [[each.shape for each in own] for own in column(data, "images", "predict")]
        assert shapes == [[(3, 8, 8)] * len(own) for own in IMAGES]
    assert data.train_dataloader().path.startswith("fused")
    assert data.preview().width > 200


def test_a_split_keeps_the_conversations_about_an_image_together():
    pairs = [{"messages": UNMARKED[0], "images": [f"{n}.png", f"{n + 1}.png"]} for n in (0, 1)]
    for seed in range(8):
        data = dms.ManifestDataModule([*pairs, *[{"messages": UNMARKED[0]}] * 4], val_split=0.5, split_seed=seed)
        assert len({"train/0", "train/1"} & set(data.tables["val"].take("id"))) != 1


def test_a_bad_conversation_names_its_sample(tmp_path):
    bad = [
        {"id": "short", "image": "0.png", "conversations": [{"from": "human", "value": "<image><image>"}]},
        {"id": "odd", "conversations": [{"from": "human", "value": "a"}, {"text": "b"}]},
        {"id": "gone", "image": ["0.png", "9.png"], "conversations": LLAVA[2]["conversations"]},
        {"id": "mute", "conversations": [{"from": "human", "value": "a"}]},
    ]
    good = [{**each, "id": str(n)} for n, each in enumerate(LLAVA)]
    data = dms.VisionLanguageDataModule(val=[*good, *bad], **options(on_error="skip"))
    assert ids(data.val_dataloader()) == list("0123")
    causes = {"short": "places for 2 images, but it has 1", "odd": 'needs "role"', "gone": "9.png", "mute": "no answer"}
    assert {id: cause for id, cause in causes.items() if cause in data.skipped[id]} == causes


def test_the_tools_keep_every_image_and_turn(tmp_path):
    data = dms.ManifestDataModule(llava_json(tmp_path), shuffle=False)
    assert_expected(dms.WebDatasetDataModule(tools.pack(data, "packed")["train"], **options()))
    for number, source in enumerate([data, dms.ManifestDataModule(parquet(tmp_path))]):
        tools.export_split(source, f"split{number}", "manifest")
        assert_expected(dms.ManifestDataModule(f"split{number}/train.jsonl", **options()))
    assert tools.check(data).samples == {"train": 4}
    assert not tools.check(data).unreadable
    write(tmp_path, {"2.png": png(2)[:60]})
    assert len(tools.check(data).unreadable) == 2
