"""Measurements that are not a race between loaders: scale, memory, the GIL, and whole training runs."""

import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import datamodules as dms
from benchmarks import detection, gpu, peers, recipes
from benchmarks.inputs import Inputs
from benchmarks.measure import batch_size, isolated, memory
from benchmarks.workloads import TRAIN, WORKLOADS
from datamodules.app.models import Classifier
from datamodules.system.shared_memory import memfd_create
from datamodules.tools import check

STUDIES: dict[str, Callable[[Inputs], None]] = {}
_QUIET: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def study(run: Callable[[Inputs], None]) -> Callable[[Inputs], None]:
    STUDIES[run.__name__] = run
    return run


def _epoch(loader: Any) -> float:
    """Seconds for each sample."""
    start = time.perf_counter()
    samples = sum(map(batch_size, loader))
    return (time.perf_counter() - start) / samples


def _loader(root: Path, **options: Any) -> Any:
    return dms.ImageFolderDataModule(root, **{"batch_size": 64, "val_split": 0, **options}).train_dataloader()


def _first_batch(make: Callable[[], dms.DataModule]) -> str:
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    next(iter(make().train_dataloader()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{time.perf_counter() - start:.1f} s, {(peak - before) / 1e6:,.0f} MB"


@study
def large_manifests(inputs: Inputs) -> None:
    """From nothing to the first shuffled batch, under default options. Every row has a path of its own."""
    root = inputs.scratch / "large"
    root.mkdir(exist_ok=True)
    for number in range(5000):
        if not (link := root / f"n{number:08}").is_symlink():
            link.symlink_to(inputs.imagenet)
    lines = {"txt": "{}, class{}\n", "jsonl": '{{"image": "{}", "label": "class{}"}}\n'}
    for count in (1_000_000, 10_000_000):
        for suffix, line in lines.items():
            with (file := root / f"{count}.{suffix}").open("w") as out:
                out.writelines(
                    line.format(f"n{n // 2000:08}/{n % 10}/{n % 2000:05}.jpg", n % 1000) for n in range(count)
                )
            first, later = (isolated(partial(_first_batch, partial(dms.ManifestDataModule, file))) for _ in range(2))
            print(f"{count:>10,} rows of {suffix}: first run {first}; later runs {later}", flush=True)


@study
def large_coco(inputs: Inputs) -> None:
    source, file = inputs.samples / "coco-objects", inputs.scratch / "train2017.json"
    detection.write_coco_sized(file, source / "annotations/instances_val2017.json")

    def set_up() -> str:
        before, start = psutil.Process().memory_info().rss, time.perf_counter()
        dms.DetectionDataModule(file, root=source / "val2017").setup()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return f"{time.perf_counter() - start:.1f} s, {(peak - before) / 1e6:,.0f} MB"

    print(f"{file.stat().st_size / 1e6:.0f} MB: first setup {isolated(set_up)}; later {isolated(set_up)}", flush=True)


@study
def large_folders(inputs: Inputs) -> None:
    sources = sorted(inputs.small_jpegs.glob("*/*.jpg"))
    for count in (100_000, 1_000_000):
        root = inputs.scratch / f"folder-{count}"
        for number in () if (root / f"999/{count - 1}.jpg").exists() else range(count):
            (root / str(number % 1000)).mkdir(parents=True, exist_ok=True)
            os.link(sources[number % len(sources)], root / f"{number % 1000}/{number}.jpg")
        print(
            f"{count:>10,} files: {isolated(partial(_first_batch, partial(dms.ImageFolderDataModule, root)))}",
            flush=True,
        )


@study
def gil(inputs: Inputs) -> None:
    """All the CPU time of the training process, on every thread: an upper bound on the time that holds its GIL."""

    def microseconds(make: Callable[[], Any]) -> float:
        loader = make()
        _epoch(loader), _epoch(loader)
        start = time.process_time()
        samples = sum(map(batch_size, chain(loader, loader)))
        return (time.process_time() - start) / samples * 1e6

    for name in ("imagenet", *recipes.NAMES, "small_jpegs", "segmentation", "mosaic", "rt_detr", "sdxl"):
        contenders = WORKLOADS[name](inputs)
        uncached, cached = (isolated(partial(microseconds, contenders[key])) for key in ("ours", "ours, cached"))
        print(f"µs a sample in the training process, {name}: {uncached:.1f} uncached, {cached:.1f} cached", flush=True)


@study
def busy_thread(inputs: Inputs) -> None:
    """A model that is bound by dispatch on one core, and one worker on another, which the model keeps busy."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))
    first_core, second_core, *_ = sorted(os.sched_getaffinity(0))

    def seconds(passes: int, batches: Iterable[Any]) -> float:
        """For one pass through the model."""
        start, steps = time.perf_counter(), 0
        for _ in batches:
            for _ in range(passes):
                model(torch.ones(1, 8))
            steps += 1
        return (time.perf_counter() - start) / steps / passes

    def speed_kept(make: Callable[[], Any]) -> float:
        torch.set_num_threads(1)
        loader = make()
        _epoch(loader), _epoch(loader)
        for child in psutil.Process().children():
            child.cpu_affinity([second_core])
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, [first_core])
        passes = math.ceil(1.25 * 64 * _epoch(loader) / seconds(100, range(20)))
        shares = []
        for _ in range(5):
            batches = iter(loader)
            seconds(passes, islice(batches, 3))  # the wait for an epoch's first batch is another matter
            beside = seconds(passes, islice(batches, 12))
            del batches
            time.sleep(0.5)
            shares.append(seconds(passes, range(12)) / beside)
        return statistics.median(shares)

    feeds = {
        "ours": partial(_loader, inputs.imagenet, num_workers=1, cache=False),
        "ours, cached": partial(_loader, inputs.imagenet, num_workers=1),
        "stock": lambda: DataLoader(ImageFolder(inputs.imagenet, TRAIN), 64, num_workers=1, persistent_workers=True),
    }
    for name, make in feeds.items():
        print(f"The model keeps {isolated(partial(speed_kept, make)):.0%} of its speed beside {name}", flush=True)


@study
def short_runs(inputs: Inputs) -> None:
    """Whole fits under the default cache, against cache=False."""

    def seconds(epochs: int, cache: Any) -> float:
        data = dms.ImageFolderDataModule(inputs.imagenet, batch_size=64, cache=cache)
        data.first_batch()
        start = time.perf_counter()
        lightning.Trainer(max_epochs=epochs, **_QUIET).fit(Probe(), data)
        return time.perf_counter() - start

    for epochs in (1, 2, 5):
        rounds = [[isolated(partial(seconds, epochs, cache)) for cache in ("auto", False)] for _ in range(3)]
        default, without = map(statistics.median, zip(*rounds, strict=True))
        print(f"{epochs} epochs: {default:.1f} s by default, {without:.1f} s with cache=False", flush=True)


@study
def many_shards(inputs: Inputs) -> None:
    def seconds(pattern: str, home: str) -> float:
        os.environ["DATAMODULES_HOME"], start = home, time.perf_counter()
        dms.WebDatasetDataModule(pattern).setup()
        return time.perf_counter() - start

    for count in (4_000, 40_000):
        pattern = f"{inputs.tiny_shards}/{{0..{count - 1}}}.tar"
        with tempfile.TemporaryDirectory(dir=inputs.scratch) as home:
            first, later = (isolated(partial(seconds, pattern, home)) for _ in range(2))
        print(f"{count:,} shards: first setup {first:.1f} s, later {later:.1f} s", flush=True)


@study
def filling(inputs: Inputs) -> None:
    """A virtual machine may have to ask its host for each page that is new to it, so memory is touched beforehand."""

    def first_epoch(cache: Any) -> float:
        loader = _loader(inputs.imagenet, cache=cache)
        next(iter(_loader(inputs.photo_pngs)))
        scratch = memfd_create("warm")
        os.posix_fallocate(scratch, 0, 3 << 30)
        for offset in range(0, 3 << 30, 1 << 24):
            os.pwrite(scratch, bytes(1 << 24), offset)
        os.close(scratch)
        return _epoch(loader)

    rounds = [[isolated(partial(first_epoch, cache)) for cache in (False, "auto")] for _ in range(5)]
    without, filled = map(statistics.median, zip(*rounds, strict=True))
    print(f"The epoch that fills the cache takes {filled / without - 1:.0%} longer than one with cache=False")


@study
def flat_memory(inputs: Inputs) -> None:
    def over_epochs(**options: Any) -> list[int]:
        loader, before = _loader(inputs.coco, **options), memory()
        return [round(_epoch(loader) and memory() - before) for _ in range(20)]

    for name, options in {
        "cached": {},
        "uncached": {"cache": False},
        "in processes": {"target_transform": abs},
    }.items():
        sizes = isolated(partial(over_epochs, **options))
        print(f"MB after epochs 2, 5, 10 and 20, {name}: {[sizes[at - 1] for at in (2, 5, 10, 20)]}", flush=True)


class Stock(lightning.LightningDataModule):
    """What one would write without this package."""

    def __init__(self, root: str, batch_size: int) -> None:
        super().__init__()
        self.root, self.batch_size = root, batch_size

    def train_dataloader(self) -> Any:
        return peers.stock(ImageFolder(self.root, TRAIN), self.batch_size)


@study
def training_step(inputs: Inputs) -> None:
    """A small CNN's steps on torch's own threads, fed from memory and by each loader."""

    def per_sample(make: Callable[[], Any]) -> float:
        model, loader = Classifier(10), make()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def trained() -> Any:
            for batch in loader:
                model.score({"image": batch[0], "label": batch[1]})[0].backward()
                optimizer.step()
                yield batch

        return min(_epoch(trained()) for _ in range(3)) * 1e3

    root = inputs.photo_pngs
    feeds = {
        "batches in memory": lambda: list(_loader(root, batch_size=16)),
        "ours, cached": partial(_loader, root, batch_size=16),
        "ours": partial(_loader, root, batch_size=16, cache=False),
        "stock": Stock(str(root), 16).train_dataloader,
    }
    print(
        "ms a sample:", ", ".join(f"{name} {isolated(partial(per_sample, make)):.2f}" for name, make in feeds.items())
    )


class Probe(lightning.LightningModule):
    """So light that loading sets the pace, as it does beside a fast GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.head = torch.nn.Linear(3 * 7 * 7, 10)

    def training_step(self, batch: Any) -> Any:
        return torch.nn.functional.cross_entropy(self.head(batch[0][..., ::32, ::32].flatten(1)), batch[1])

    validation_step = training_step

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01)


@study
def end_to_end(inputs: Inputs) -> None:
    """The whole of `train.py`, imports included, for ten epochs."""
    common = [sys.executable, "train.py", f"hydra.run.dir={inputs.scratch / 'run'}", f"model._target_={__name__}.Probe"]
    folder = ["data=image_folder", f"data.root={inputs.imagenet}", "data.batch_size=64", "data.val_split=0"]
    stock = ["~data", f"+data={{_target_:{__name__}.Stock,root:{inputs.imagenet},batch_size:64}}"]
    for name, overrides in {"ours, cached": folder, "ours": [*folder, "data.cache=false"], "stock": stock}.items():
        start = time.perf_counter()
        subprocess.run([*common, *overrides], check=True, capture_output=True)
        print(f"train.py, {name}: {time.perf_counter() - start:.1f} s", flush=True)


study(gpu.resnet50)


@study
def accuracy(inputs: Inputs) -> None:
    """A small CNN on CIFAR-10's sample under the DeiT recipe, with several seeds, fused and not."""

    def trained(seed: int, fuse: bool) -> float:
        lightning.seed_everything(seed, verbose=False)
        options = {"train_transform": recipes.deit(32), "batch_size": 50, "val_split": 0, "fuse": fuse}
        data, model = dms.ImageFolderDataModule(inputs.samples / "cifar10-jpg", **options), Classifier(10)
        trainer = lightning.Trainer(max_epochs=40, **_QUIET)
        trainer.fit(model, data)
        return float(trainer.test(model, data, verbose=False)[0]["test/accuracy"])

    for fuse in (True, False):
        scores = [isolated(partial(trained, seed, fuse)) for seed in range(6)]
        print(f"Test accuracy, fuse={fuse}: {statistics.mean(scores):.1%} ± {statistics.stdev(scores):.1%}", flush=True)


_FIRST_BATCH = """
import sys, time, datamodules, benchmarks.recipes
transform, start = benchmarks.recipes.transform(sys.argv[1]), time.perf_counter()
next(iter(datamodules.ImageFolderDataModule(sys.argv[2], train_transform=transform).train_dataloader()))
print(f"{time.perf_counter() - start:.1f} s", end="")
"""


@study
def compiling(inputs: Inputs) -> None:
    """From making the module to its first batch, with nothing compiled and then again."""
    for name in recipes.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            command, environment = (
                [sys.executable, "-c", _FIRST_BATCH, name, inputs.insects],
                {**os.environ, "NUMBA_CACHE_DIR": folder},
            )
            first, later = (
                subprocess.check_output(command, env=environment, text=True, stderr=subprocess.DEVNULL)
                for _ in range(2)
            )
        print(f"First batch of {name}: {first} in the first run, {later} later", flush=True)


@study
def check_scaling(inputs: Inputs) -> None:
    def seconds(root: Path) -> float:
        start = time.perf_counter()
        check(dms.ImageFolderDataModule(root))
        return time.perf_counter() - start

    random = np.random.default_rng(0)
    photos = [Image.open(file).convert("RGB").resize((400, 300)) for file in sorted(inputs.imagenet.glob("*/00[01]*"))]
    for count in (5_000, 50_000):
        root = inputs.scratch / f"patches-{count}"
        for number in () if (root / f"9/{count - 1}.jpg").exists() else range(count):
            (root / str(number % 10)).mkdir(parents=True, exist_ok=True)
            left, top = random.integers(200, size=2)
            patch = photos[number % len(photos)].rotate(random.uniform(0, 360)).crop((left, top, left + 96, top + 96))
            patch.save(root / f"{number % 10}/{number}.jpg")
        print(f"check on {count:,} images: {isolated(partial(seconds, root)):.1f} s", flush=True)
