import gc
import json
import re
from pathlib import Path

import pytest
from PIL import Image

from datamodules.app.config import compose, instantiate
from tests.app.running import command
from tests.data import class_folders, write

FOLDER = ["data=image_folder", "data.root=photos", "data.image_size=16"]


@pytest.fixture(autouse=True)
def _photos(tmp_path):
    class_folders(tmp_path / "photos", 20)


@pytest.mark.parametrize("name", ["train", "preview", "check", "split", "pack", "bench", "cache"])
def test_help_explains_each_command(name, capsys):
    assert command("--help") == 0
    assert f"    {name} " in capsys.readouterr().out
    assert command(name, "--help") == 0
    assert len(capsys.readouterr().out) > 200


def test_preview():
    assert command("preview", *FOLDER, "-o", "grid.png", "--count", "3") == 0
    assert Image.open("grid.png").width > 600


def test_check_exits_with_one_on_a_broken_file(tmp_path, capsys):
    assert command("check", *FOLDER) == 0
    assert "Unreadable files: none" in capsys.readouterr().out
    write(tmp_path, {"photos/a/bad.jpg": b""})
    assert command("check", "--json", *FOLDER) == 1
    assert [each["id"] for each in json.loads(capsys.readouterr().out)["unreadable"]] == ["a/bad.jpg"]
    assert "bad.jpg" in Path("check.html").read_text()


def test_split_and_pack_never_overwrite():
    for name in ("split", "pack"):
        assert command(name, *FOLDER, "-o", name) == 0
        assert "exists already" in command(name, *FOLDER, "-o", name)
        assert "inside the data" in command(name, *FOLDER, "-o", "photos/new")
    assert (len(list(Path("split").glob("train/*/*.jpg"))), len(list(Path("pack").glob("*.tar")))) == (18, 2)


def test_bench_names_the_path_and_the_slowest_stage(capsys):
    assert command("bench", *FOLDER, "--seconds", "0.01") == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("Path: fused", "samples/s", "read", "decode", "transform", "(slowest)"))


def test_bench_names_a_step_that_is_not_fused_and_its_cost(capsys):
    steps = "[{_target_:torchvision.transforms.v2.AugMix},{_target_:torchvision.transforms.ToTensor}]"
    assert command("bench", *FOLDER, f"data.train_transform={steps}", "--seconds", "0.01") == 0
    cost = re.search(r"Off the fused path.*\n  AugMix: ([\d,]+) µs, \d+% of", capsys.readouterr().out)
    assert int(cost[1].replace(",", "")) > 0


@pytest.mark.parametrize(("name", "views"), [("resnet_v2", 1), ("deit", 1), ("simclr", 2), ("dino", 10)])
def test_the_published_recipes_are_fused(name, views):
    data = instantiate(compose([*FOLDER, f"transform={name}", "data.image_size=224"]).data)
    assert data.train_dataloader().path.startswith("fused")
    images = data.first_batch()[0]
    assert len(images if views > 1 else [images]) == views
    assert data.first_batch("predict")["image"].shape[1:] == (3, 224, 224)


def test_cache_lists_and_clears_only_its_own_files(tmp_path, capsys):
    assert command("bench", *FOLDER, "data.cache_dir=kept", "--seconds", "0.01") == 0
    write(tmp_path, {"kept/notes.txt": "mine"})
    gc.collect()
    assert command("cache", "kept") == 0
    assert "ImageFolderDataModule from" in capsys.readouterr().out
    assert command("cache", "kept", "--clear") == 0
    assert {path.name for path in Path("kept").iterdir()} <= {"notes.txt", "datamodules.lock"}
    assert Path("kept/notes.txt").exists()


def test_a_config_of_the_users_own(tmp_path):
    write(tmp_path, {"mine/data/pets.yaml": "defaults: [image_folder, _self_]\nroot: photos\n"})
    assert command("preview", "--config-dir", "mine", "data=pets") == 0
    assert "nowhere" in command("preview", "data=nowhere")
