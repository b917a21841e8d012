"""Indexing is shared among ranks, and its folder is bounded, but never at the cost of a running job."""

import gc
import os
import time

import pytest
import torch.distributed as dist

from datamodules import WebDatasetDataModule
from datamodules.sources import index_folder
from datamodules.sources.tar import shards
from tests.data import PLAIN, ids, jpeg, tar
from tests.training import fit, on_ranks, succeeded


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAMODULES_HOME", str(tmp_path / "home"))


def indexes():
    return set(index_folder.folder().glob("[0-9a-f]*/[0-9a-f]*"))


def loader(path, mode="w"):
    return WebDatasetDataModule(tar(path, {"0.jpg": jpeg(0)}, mode), **PLAIN).train_dataloader()


def grow_old(days):
    for path in index_folder.folder().rglob("*"):
        os.utime(path, (time.time() - days * 86400, path.stat().st_mtime - days * 86400))


def _indexed_here(pattern):
    dist.init_process_group("gloo")
    read, own = shards.samples_in, []

    def slowly(file, *arguments):
        time.sleep(0.1)
        own.append(file.title)
        return read(file, *arguments)

    shards.samples_in = slowly
    return own, len(fit(WebDatasetDataModule(pattern, **PLAIN), max_epochs=1).ids())


def test_ranks_share_the_indexing(tmp_path):
    for number in range(120):
        tar(tmp_path / f"{number}.tar", {"0.jpg": jpeg(0)})
    (first, seen), (second, also_seen) = succeeded(on_ranks(2, _indexed_here, str(tmp_path / "*.tar")))
    assert len(first + second) == len({*first, *second}) == seen + also_seen == 120
    assert min(len(first), len(second)) > 0


def _another_job(path):
    return len(ids(loader(path)))


@pytest.mark.parametrize("reason", ["age", "room"])
def test_a_new_job_deletes_what_is_idle_and_spares_what_is_mapped(tmp_path, monkeypatch, reason):
    assert on_ranks(1, _another_job, tmp_path / "idle.tar") == [1]  # which is then killed
    idle = indexes()
    running = loader(tmp_path / "running.tar")
    in_use = indexes() - idle
    grow_old(40 if reason == "age" else 1)
    if reason == "room":
        index_folder.sweep()
        assert indexes() == idle | in_use
        usage = index_folder.shutil.disk_usage(tmp_path)._replace(free=0)
        monkeypatch.setattr(index_folder.shutil, "disk_usage", lambda path: usage)
        index_folder.sweep()
    assert on_ranks(1, _another_job, tmp_path / "new.tar") == [1]
    assert (len(idle), indexes() & (idle | in_use), len(ids(running))) == (1, in_use, 1)
    assert not any(path.parent.exists() for path in idle)


def test_an_outdated_index_goes_once_no_job_has_it(tmp_path):
    first = loader(tmp_path / "a.tar")
    old = indexes()
    grow_old(1)
    assert on_ranks(1, _another_job, tmp_path / "a.tar") == [1]
    index_folder.sweep()
    assert len(indexes()) == 2
    del first
    gc.collect()
    index_folder.sweep()
    assert (len(indexes()), indexes() & old) == (1, set())
