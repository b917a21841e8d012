import csv
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from omegaconf import OmegaConf
from PIL import Image

from datamodules.app import demo
from datamodules.app.config import CONFIGS
from datamodules.options import Options
from tests.app.running import command
from tests.data import class_folders, encode, jpeg, write
from tests.modules.cases import CASES, LISTED, listed_images, write_mnist
from tests.objects.scenes import coco
from tests.servers import free_port, http_server
from tests.sources.test_torchvision import write_cifar

SCRIPT = Path(__file__).parents[2] / "train.py"
QUICK = ["trainer.max_epochs=1", "trainer.enable_progress_bar=false", "data.image_size=16", "trainer.accelerator=cpu"]
FOLDER = ["data=image_folder", "data.root=photos", "data.batch_size=4"]


def train(*overrides, output="run"):
    assert command("train", *QUICK, f"hydra.run.dir={output}", *overrides) == 0
    return json.loads(Path(output, "metrics.json").read_text()) if "task=predict" not in overrides else None


@pytest.fixture
def photos(tmp_path):
    return class_folders(tmp_path / "photos", 30)


def _given(case, **more):
    def overrides(root, monkeypatch):
        arguments = CASES[case](root / case)[1] | {name: each and root / case / each for name, each in more.items()}
        return [f"data.{name}={value}" for name, value in arguments.items()]

    return overrides


def _small_demo(root, monkeypatch):
    monkeypatch.setattr(demo, "_COUNTS", {"train": 4, "val": 2, "test": 2})
    return ["data.root=shapes"]


def _cifar(name):
    return lambda root, patch: [f"data.root={write_cifar(root, getattr(torchvision.datasets, name), patch)}"]


_MODULE = "{_target_:datamodules.ImageFolderDataModule,root:photos}"
DATA = {
    "demo": (_small_demo, "accuracy"),
    "image_folder": (_given("image_folder"), "accuracy"),
    "torchvision": (_given("torchvision"), "accuracy"),
    "mnist": (lambda root, _: [f"data.root={write_mnist(root)}"], "accuracy"),
    "fashion_mnist": (_given("torchvision"), "accuracy"),
    "cifar10": (_cifar("CIFAR10"), "accuracy"),
    "cifar100": (_cifar("CIFAR100"), "accuracy"),
    "manifest": (_given("manifest"), "accuracy"),
    "controlnet": (_given("paired"), "loss"),
    "segmentation": (_given("paired"), "iou"),
    "detection": (lambda root, _: [f"data.train={coco(root, count=12)}", "data.image_size=64"], "loss"),
    "captions": (_given("paired"), "loss"),
    "webdataset": (_given("webdataset"), "accuracy"),
    "huggingface": (_given("huggingface"), "accuracy"),
    "vision_language": (_given("vision_language", processor="processor"), "loss"),
    "dataset": (lambda *_: ["data.train={_target_:torchvision.datasets.ImageFolder,root:photos}"], "accuracy"),
    "mixed": (lambda *_: [f"data.modules=[{_MODULE},{_MODULE}]", "data.weights=[1,2]"], "accuracy"),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in CONFIGS.glob("data/*.yaml")))
def test_every_data_config_trains(tmp_path, photos, monkeypatch, name):
    overrides, metric = DATA[name]
    metrics = train(f"data={name}", *overrides(tmp_path, monkeypatch))
    assert 0 < metrics["train/loss"] < 10
    assert f"train/{metric}" in metrics


@pytest.mark.parametrize(
    "choice",
    [
        *(
            f"{group}={path.stem}"
            for group in ("collate", "callbacks", "debug")
            for path in sorted(CONFIGS.glob(f"{group}/*.yaml"))
        ),
        "model=cnn logger=none trainer=cpu trainer.precision=64",
        "model=torchvision model.backbone=squeezenet1_1 data.image_size=32",
        "experiment=finetune model.pretrained=false model.backbone=timm/test_resnet data.image_size=64",
        "data.buckets=true data.sampler=balanced data.channels_last=true data.normalize_on_device=true",
    ],
)
def test_the_other_groups(photos, choice):
    if choice == "collate=concatenate":  # for samples that hold several rows, which no reference model takes
        assert "do not stack" in command("train", *QUICK, *FOLDER, choice)
    else:
        assert train(*FOLDER, *choice.split())["train/loss"] > 0


def test_simclr_reports_its_nearest_neighbours_and_trains_without_labels(tmp_path):
    """Each class is one colour, which any features tell apart."""
    colours = {"red": (200, 0, 0), "blue": (0, 0, 200)}
    files = {
        f"{name}/{n}.png": encode(Image.new("RGB", (20, 20), each)) for name, each in colours.items() for n in range(8)
    }
    simclr = "experiment=simclr", "data=image_folder", "data.image_size=16"
    assert (
        train(*simclr, f"data.root={write(tmp_path / 'colours', files)}", "data.val_split=4")["val/knn_accuracy"] == 1
    )
    assert list(train(*simclr, f"data.root={tmp_path / 'colours/red'}")) == ["train/loss"]
    assert "model=simclr" in command("train", *QUICK, *simclr, "data.root=colours", "model=cnn")


@pytest.mark.parametrize(("label", "metric"), [(lambda n: n / 4, "mean_error"), (lambda n: ["a", "b"][: n % 3], "f1")])
def test_regression_and_multi_label_targets(tmp_path, label, metric):
    write(
        listed_images(tmp_path),
        {"a.json": json.dumps([{"image": path, "label": label(n)} for n, (path, _) in enumerate(LISTED)])},
    )
    assert f"train/{metric}" in train("data=manifest", "data.train=a.json")
    train(
        "data=manifest",
        "data.predict=a.json",
        "task=predict",
        "ckpt_path=run/checkpoints/last.ckpt",
        output="predicted",
    )
    assert len(Path("predicted/predictions.csv").read_text().splitlines()) == 1 + len(LISTED)


def test_fit_then_test_predict_and_resume_from_the_checkpoint(tmp_path, photos, capsys):
    fitted = train(
        *FOLDER, "data.test_split=6", "model=torchvision", "model.backbone=squeezenet1_1", "data.image_size=32"
    )
    assert "test/accuracy" in capsys.readouterr().out
    checkpoint = ["ckpt_path=run/checkpoints/best.ckpt", "data.image_size=null"]
    tested = train(*FOLDER, "data.test_split=6", "task=test", *checkpoint, output="tested")
    assert tested["test/loss"] == pytest.approx(fitted["test/loss"])

    write(tmp_path / "flat", {"=1+1.jpg": jpeg(0), "b.jpg": jpeg(1)})
    train("data=image_folder", "data.root=flat", "task=predict", *checkpoint, output="predicted")
    with open("predicted/predictions.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == ["'=1+1.jpg", "b.jpg"]
    assert all(row["class"] in "abc" and 0.33 <= float(row["confidence"]) <= 1 for row in rows)

    train(*FOLDER, "data.test_split=6", "trainer.max_epochs=2", *checkpoint, output="resumed")
    assert torch.load("resumed/checkpoints/last.ckpt")["global_step"] == 2 * 6
    assert torch.load("resumed/checkpoints/last.ckpt")["reference_model"]["image_size"] == 32


def test_a_checkpoint_is_not_evaluated_without_its_transform_or_on_nothing(photos):
    own = "data.train_transform=[{_target_:torchvision.transforms.ToTensor}]"
    train(*FOLDER, own)
    again = ["train", *QUICK, *FOLDER, "task=validate", "ckpt_path=run/checkpoints/last.ckpt"]
    assert "other transforms than the default" in command(*again)
    assert "no val split" in command(*again, own, "data.val_split=0")


def test_folds_as_a_multirun(photos):
    assert command("train", "-m", *QUICK, *FOLDER, "data.folds=3", "data.fold=0,1,2", "hydra.sweep.dir=sweep") == 0
    assert [Path(f"sweep/{n}/data.log").read_text().count(f"val 10 (fold {n} of 3") for n in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data=segmentation"], "data.root has no value"),
        (["data=image_folder", "data.root=nowhere"], "nowhere is neither a folder"),
        ([*FOLDER, "data.batchsize=4"], "Did you mean 'batch_size'"),
        ([*FOLDER, "trainer.max_epoch=4"], "max_epoch"),
        ([*FOLDER, "task=test"], "needs a checkpoint"),
        ([*FOLDER, "task=predcit"], "Did you mean 'predict'"),
        ([*FOLDER, "ckpt_path=gone.ckpt"], "no checkpoint at"),
        ([*FOLDER, "ckpt_path=photos/a/000.jpg"], "cannot be read as a checkpoint"),
        ([*FOLDER, "model=torchvision", "model.backbone=resnet17"], "Did you mean"),
        ([*FOLDER, "model=timm", "model.backbone=timm/nothing"], "nothing"),
        ([*FOLDER, "model=segmentation"], "mask"),
    ],
)
def test_a_mistake_ends_in_a_short_message(photos, overrides, message):
    said = command("train", *QUICK, *overrides)
    assert message in said
    assert len(said.splitlines()) == 1


def test_no_credential_is_written_to_the_output(tmp_path):
    with http_server(CASES["webdataset"](tmp_path / "served")[1]["train"].parent) as server:
        train(
            "data=webdataset",
            f"data.train='{server.url}/only.tar?key=hunter2'",
            "data.storage_options={headers:{key:hunter2}}",
        )
    assert not [path for path in Path("run").rglob("*.*") if b"hunter2" in path.read_bytes()]


def test_the_yaml_lists_every_option_at_its_default():
    listed = OmegaConf.to_container(OmegaConf.load(CONFIGS / "data/common/options.yaml"))
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    assert listed == {"_convert_": "all", **{name: [] if value == () else value for name, value in defaults.items()}}


def launch(*arguments, **environment):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(SCRIPT.parent), **environment}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output


def test_a_multirun_under_ddp_has_one_folder_for_each_run(photos):
    finish(
        launch(
            "-m",
            "datamodules",
            "train",
            *QUICK,
            *FOLDER,
            "trainer=ddp_cpu",
            "data.folds=2",
            "data.fold=0,1",
            "--multirun",
        )
    )
    assert [path.parent.name for path in sorted(Path("multirun").rglob("metrics.json"))] == ["0", "1"]
    assert (len(list(Path("multirun").glob("*/*"))), Path("outputs").exists()) == (1, False)


def test_two_torchrun_nodes_with_caches_of_their_own(tmp_path):
    shard, port = CASES["webdataset"](tmp_path / "shards")[1]["train"].relative_to(tmp_path), free_port()
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    overrides = [
        *QUICK,
        "data=webdataset",
        f"data.train={shard}",
        "data.batch_size=4",
        "trainer=ddp_cpu",
        "trainer.devices=1",
        "trainer.num_nodes=2",
    ]
    nodes = [
        launch(
            *torchrun, f"--node-rank={n}", SCRIPT, *overrides, f"data.cache_dir=node{n}", DATAMODULES_HOME=f"node{n}"
        )
        for n in range(2)
    ]
    for node in nodes:
        finish(node)
    (run,) = Path("outputs").glob("*/*")
    assert torch.load(run / "checkpoints/last.ckpt")["global_step"] == 3
    for home in (Path("node0"), Path("node1")):
        assert list(home.glob("*.pixels"))
        assert list(home.glob("indexes/[0-9a-f]*/[0-9a-f]*"))


def test_named_sets_are_scored_apart(tmp_path):
    write(tmp_path, {f"{n}.jpg": jpeg(n) for n in range(6)})
    write(tmp_path, {f"{name}.csv": f"{2 * n}.jpg,a\n{2 * n + 1}.jpg,b\n" for n, name in enumerate("xyz")})
    train("data=manifest", "data.train=x.csv", "data.val={clean:y.csv,shifted:z.csv}", "data.test={far:z.csv}")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["val/loss"] == metrics["val/clean/loss"] != metrics["val/shifted/loss"]
    assert metrics["test/far/loss"] == pytest.approx(metrics["val/shifted/loss"])
