"""Each fault ends in a right result or a prompt, clear error, and leaves nothing behind."""

import gc
import multiprocessing
import os
import resource
import signal
import tempfile
import threading
import time
from pathlib import Path

import numba
import psutil
import pytest
import torch
from torchvision.transforms import v2

from datamodules import DataError, OptionError, WebDatasetDataModule, WorkerError
from datamodules.sources import index_folder
from tests.data import PLAIN, TO_FLOAT, class_folders, folder, ids, jpeg, pixels, tar
from tests.training import Recorder, fit, on_ranks, succeeded

IN_WORKERS = [v2.RandomResizedCrop(96), v2.JPEG((30, 90)), *TO_FLOAT]


@pytest.fixture
def root(tmp_path):
    return class_folders(tmp_path / "data", 20)


@pytest.fixture
def leaves_nothing():
    def running():
        workers = {child.pid for child in multiprocessing.active_children()}
        return workers | {thread for thread in threading.enumerate() if thread.name.startswith("datamodules")}

    gc.collect()
    before = running()
    yield
    eventually(lambda: running() <= before)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def dies(sample):
    if sample["id"] == "b/004.jpg":
        os.kill(os.getpid(), signal.SIGKILL)
    return sample


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_killed_worker(root, on_error, leaves_nothing):
    with pytest.raises(WorkerError, match="killed by SIGKILL"):
        ids(folder(root, sample_transform=dies, on_error=on_error).train_dataloader())


@pytest.mark.parametrize("transform", [None, IN_WORKERS], ids=["threads", "processes"])
def test_a_stalled_read(root, transform, leaves_nothing):
    os.mkfifo(root / "a/stalls.jpg")
    with pytest.raises(WorkerError, match=r"timeout=2 s.*stalls\.jpg"):
        ids(folder(root, train_transform=transform, timeout=2).train_dataloader())
    os.close(os.open(root / "a/stalls.jpg", os.O_RDWR))  # the storage comes back, and a stuck thread can end


def test_a_loader_that_is_dropped_in_mid_pass(root, leaves_nothing):
    assert len(next(iter(folder(root, train_transform=IN_WORKERS).train_dataloader()))["id"]) == 4


def _interrupted(root):
    class PressesCtrlC(Recorder):
        def on_train_batch_end(self, *_):
            os.killpg(0, signal.SIGINT)

    os.setpgid(0, 0)  # a group of our own, as a shell gives a command
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit):
        fit(folder(root, train_transform=IN_WORKERS), model=PressesCtrlC(), max_epochs=2)
    return psutil.Process().children(), [each.name for each in threading.enumerate() if "datamodules" in each.name]


def test_ctrl_c(root):
    assert on_ranks(1, _interrupted, root) == [([], [])]


def _killed_with_workers(root):
    batches = iter(folder(root, train_transform=IN_WORKERS, num_workers=3).train_dataloader())
    next(batches)
    Path("workers").write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
    os.kill(os.getpid(), signal.SIGKILL)


def test_workers_end_with_a_killed_parent(root):
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert on_ranks(1, _killed_with_workers, root) == [-signal.SIGKILL]
    workers = [int(pid) for pid in Path("workers").read_text().split()]
    assert len(workers) == 3
    eventually(lambda: all(map(gone, workers)))


def _named_files_in_use(root):
    tempfile.tempdir = str(Path("temporary").resolve())
    os.mkdir(tempfile.tempdir)
    loader = folder(root, train_transform=IN_WORKERS).train_dataloader()
    batches = [*loader, *loader]
    processes = [psutil.Process(), *psutil.Process().children()]
    mapped = [each.path for process in processes for each in process.memory_maps() if each.path.startswith("/dev/shm")]
    return len(batches), len(processes) > 1, mapped, os.listdir(tempfile.tempdir)


def test_neither_dev_shm_nor_a_temporary_file_is_used(root):
    assert on_ranks(1, _named_files_in_use, root) == [(10, True, [], [])]


def _started_by(method, root, transform=IN_WORKERS):
    multiprocessing.set_start_method(method, force=True)
    loader = folder(root, train_transform=transform, num_workers=1).train_dataloader()
    return pixels(loader) + pixels(loader)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods(root, method):
    assert succeeded(on_ranks(1, _started_by, method, root)) == succeeded(on_ranks(1, _started_by, "fork", root))


def _spawned_with_a_lambda(root):
    return _started_by("spawn", root, lambda image: image)


def test_what_spawn_cannot_pickle_is_explained(root):
    (error,) = on_ranks(1, _spawned_with_a_lambda, root)
    assert isinstance(error, OptionError)
    assert "top level" in str(error)


def test_forking_while_threads_load(root):
    threaded, forking = folder(root, batch_size=1).train_dataloader(), folder(root, train_transform=IN_WORKERS)
    assert all(len(ids(forking.train_dataloader())) == 20 for _, _ in zip(range(3), threaded, strict=False))


def _forked_while_compiling(root):
    from numba.core.compiler_lock import global_compiler_lock

    def compiles(sample):
        return sample | {"answer": numba.njit(lambda: 42)()}

    def compile_slowly():
        with global_compiler_lock:
            started.set()
            time.sleep(1)

    loader, started = (
        folder(root, sample_transform=compiles, num_workers=1, timeout=60).train_dataloader(),
        threading.Event(),
    )
    loader.start()
    threading.Thread(target=compile_slowly).start()
    started.wait()
    return next(iter(loader))["answer"].tolist()


def test_forking_while_a_thread_compiles(root):
    assert on_ranks(1, _forked_while_compiling, root) == [[42] * 4]


def test_an_unpacked_shard_outlives_a_newer_copy(tmp_path):
    shard = tar(tmp_path / "a.tgz", {"0.jpg": jpeg(0)}, "w:gz")
    running = WebDatasetDataModule(shard, **PLAIN).train_dataloader()
    os.utime(shard, (1, 1))
    assert (_count(shard), len(ids(running))) == (1, 1)


@pytest.fixture
def shard(tmp_path):
    return tar(tmp_path / "data/a.tar", {f"{n}.jpg": jpeg(n) for n in range(200)})


def _count(shard):
    return len(ids(WebDatasetDataModule(shard, **PLAIN).train_dataloader()))


def test_the_data_folder_is_never_written_to(root, shard):
    def contents():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [root, *root.rglob("*")]}

    for path in [root, *root.rglob("*")]:
        path.chmod(0o555)
    before = contents()
    assert _count(shard) == 200
    assert len(fit(folder(root, val_split=4, cache_dir="cache"), max_epochs=1).ids()) == 16
    assert contents() == before


def test_an_index_that_a_killed_run_left_half_written(shard, monkeypatch, tmp_path):
    monkeypatch.setenv("DATAMODULES_HOME", str(tmp_path / "home"))
    _count(shard)
    (file,) = index_folder.folder().glob("[0-9a-f]*/*[0-9a-f]")
    whole = file.read_bytes()
    file.write_bytes(whole[:900])
    file.with_name(f".{file.name}.123.partial").write_bytes(whole[:500])
    assert _count(shard) == 200
    assert [each.read_bytes() for each in index_folder.folder().glob("[0-9a-f]*/*[0-9a-f]")] == [whole]


def test_two_jobs_index_the_same_data_at_once(shard):
    assert on_ranks(3, _count, shard) == [200] * 3


def _on_a_full_disk(shard):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return _count(shard)


def test_a_full_disk(shard, monkeypatch, tmp_path):
    monkeypatch.setenv("DATAMODULES_HOME", str(tmp_path / "home"))
    (error,) = on_ranks(1, _on_a_full_disk, shard)
    assert isinstance(error, DataError)
    assert "DATAMODULES_HOME" in str(error)
    assert not list(index_folder.folder().glob("[0-9a-f]*/*[0-9a-f]"))


@pytest.mark.parametrize("transform", [None, IN_WORKERS], ids=["threads", "processes"])
@pytest.mark.parametrize(
    "hold", [lambda images: images[1, :, 5], lambda images: images.numpy()[1], lambda images: images.detach()]
)
def test_a_batch_that_is_still_viewed_is_never_overwritten(root, transform, hold):
    loader = folder(root, image_size=96, train_transform=transform).train_dataloader()
    held = hold(next(iter(loader))["image"])
    before = torch.as_tensor(held).clone()
    addresses = [batch["image"].data_ptr() for _ in range(6) for batch in loader]
    assert torch.equal(torch.as_tensor(held), before)
    assert len(set(addresses)) < len(addresses) / 2
