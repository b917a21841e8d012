"""The fused path in worker processes, which make their batches in shared memory."""

import multiprocessing
import os
import resource

import psutil
import pytest
import torch
from torchvision.transforms import v2

import datamodules as dms
from datamodules.collate import Collate
from datamodules.loading import context, samples
from datamodules.loading import loader as loader_file
from datamodules.system import limits, shared_memory
from datamodules.table import Files
from tests.data import TO_FLOAT, class_folders, folder, pixels, rows
from tests.modules.cases import CASES, module
from tests.training import Recorder, fit, on_ranks, succeeded

IN_PROCESSES = "fused, in 2 worker processes"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"), 300)


@pytest.fixture(autouse=True)
def as_for_large_images(monkeypatch):
    monkeypatch.setattr(samples, "BYTES_PER_JOB", 0)


def data(root, **options):
    return folder(root, **{"image_size": 48, "batch_size": 10, "num_workers": 2, **options})


def comparable(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.tolist(), getattr(value, "canvas_size", None)
    return value


@pytest.mark.parametrize("name", CASES)
def test_every_module_gives_the_batches_that_the_caller_would_make(tmp_path, monkeypatch, name):
    def batches(workers):
        loader = module(name, tmp_path, num_workers=workers).train_dataloader()
        return [{key: comparable(each) for key, each in row.items()} for _ in range(2) for row in rows(loader)]

    monkeypatch.setattr(loader_file, "_WORTH_PROCESSES", 0)
    assert batches(2) == batches(0)


@pytest.mark.parametrize("options", [{}, {"channels_last": True}, {"train_transform": dms.Views(TO_FLOAT, TO_FLOAT)}])
def test_batches_that_are_hoarded_stay_as_they_were_and_cost_no_descriptors(root, options):
    loader, alone = (data(root, num_workers=workers, **options).train_dataloader() for workers in (2, 0))
    hoard = list(loader)
    descriptors = psutil.Process().num_fds()
    hoard += [*loader, *loader]
    assert (loader.path, psutil.Process().num_fds() <= descriptors) == (IN_PROCESSES, True)
    for ours, expected in zip(hoard, [*alone, *alone, *alone], strict=True):
        torch.testing.assert_close(ours["image"], expected["image"], rtol=0, atol=0, check_stride=True)


def test_memory_is_reused_but_not_under_a_view(root):
    batches = iter(loader := data(root).train_dataloader())
    held = [next(batches)["image"].numpy()[1] for _ in range(3)]
    before = [each.copy() for each in held]
    addresses = {batch["image"].data_ptr() for _ in range(3) for batch in loader}
    assert all((each == copy).all() for each, copy in zip(held, before, strict=True))
    assert len(addresses) < 30


def _compare_later(images, expected, pipe):
    pipe.recv()
    pipe.send(bool((images.numpy() == expected).all()))


def test_a_batch_that_a_forked_child_still_has_is_not_overwritten(root):
    batches = iter(loader := data(root).train_dataloader())
    images = [next(batches)["image"] for _ in range(3)][-1]
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=_compare_later, args=(images, images.numpy().copy(), theirs)
    )
    child.start()
    del images, batches
    assert len(pixels(loader)) == 300
    ours.send("now")
    assert ours.recv()
    child.join()


def test_small_images_are_made_on_threads_once_they_are_all_cached(root, monkeypatch):
    monkeypatch.undo()
    loader, alone = (data(root, num_workers=workers).train_dataloader() for workers in (2, 0))
    others = set(multiprocessing.active_children())
    assert pixels(loader) == pixels(alone)
    workers = set(multiprocessing.active_children()) - others
    assert len(workers) == 2
    for worker in workers:
        worker.kill()
    assert pixels(loader) == pixels(alone)


@pytest.mark.parametrize("option", ["train_collate_fn", "train_sample_transform"])
def test_the_users_code_may_keep_an_image_that_it_was_given(root, option):
    kept = []

    def keep_the_first(given):
        image = (given[0] if isinstance(given, list) else given)["image"]
        if not kept:
            kept.extend([image, image.clone()])
        assert torch.equal(*kept)
        return Collate()(given) if isinstance(given, list) else given

    assert len(pixels(data(root, **{option: keep_the_first}).train_dataloader())) == 300


class CountsWorkers(Recorder):
    def on_validation_batch_end(self, *_):
        self.seen["workers"].append(sorted(child.pid for child in multiprocessing.active_children()))

    on_train_batch_end = on_validation_batch_end


def _workers_of_a_fit(root):
    options = {"num_sanity_val_steps": 1, "max_epochs": 2, "val_check_interval": 0.5}
    shared, alone = (
        fit(data(root, val_split=20, num_workers=workers, target_transform=abs), model=CountsWorkers(), **options).seen
        for workers in (2, 0)
    )
    workers, _ = shared.pop("workers"), alone.pop("workers")
    return shared == alone, {len(each) for each in workers[2:]}, len(set(map(tuple, workers[2:])))


def test_training_and_validation_share_their_workers(root):
    assert succeeded(on_ranks(1, _workers_of_a_fit, root)) == [(True, {2}, 1)]


def test_a_loader_that_starts_in_the_middle_of_anothers_pass(root):
    def both(workers):
        module = data(root, val_split=20, num_workers=workers, target_transform=abs)
        batches = iter(module.train_dataloader())
        return pixels([next(batches), *module.val_dataloader(), *batches])

    assert both(2) == both(0)


def _path_within_limits(root, memory, descriptors):
    os.sched_getaffinity = lambda pid: range(192)
    limits._MEMBERSHIP, context.available_memory = root / "none", lambda: memory
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    return folder(root, batch_size=1).train_dataloader().path


@pytest.mark.parametrize(
    ("memory", "descriptors", "workers"), [(1 << 40, 2048, 192), (1 << 31, 2048, 7), (1 << 40, 256, 32)]
)
def test_auto_keeps_within_memory_and_descriptors(root, memory, descriptors, workers):
    assert on_ranks(1, _path_within_limits, root, memory, descriptors) == [f"fused, in {workers} worker processes"]


class OwnFiles(Files):
    pass


def test_a_column_of_the_users_stays_on_threads(root):
    class Own(dms.ImageFolderDataModule):
        def read(self):
            table = super().read()["train"]
            return {"train": table.with_column("image", OwnFiles(str(root), table.columns["image"].paths))}

    assert Own(root, num_workers=2).train_dataloader().path == "fused, on 2 threads"


def _in_a_daemon(root):
    multiprocessing.current_process().daemon = True
    return (loader := data(root).train_dataloader()).path, pixels(loader)


def test_a_daemon_may_have_no_children(root):
    assert on_ranks(1, _in_a_daemon, root) == [("fused, on 2 threads", pixels(data(root).train_dataloader()))]


WITH_USER_CODE = [v2.RandomResizedCrop(96), v2.JPEG((30, 90)), *TO_FLOAT]


def _as_on_macos(root):
    multiprocessing.set_start_method("spawn", force=True)
    shared_memory.has_proc = shared_memory.has_memfd = lambda: False
    del os.sched_getaffinity, shared_memory.MappedFile.path
    return _both_paths(root)


def _both_paths(root):
    loaders = [
        data(root, train_transform=each, num_workers=1, rank=0, world_size=2).train_dataloader()
        for each in (None, WITH_USER_CODE)
    ]
    return [pixels(loader) + pixels(loader) for loader in loaders]


def test_without_proc_memfd_or_fork(root):
    assert succeeded(on_ranks(1, _as_on_macos, root)) == [_both_paths(root)]
