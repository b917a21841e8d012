"""A job's share of the machine, read from control groups as the kernel writes them."""

import os

import psutil
import pytest

from datamodules.system import limits
from tests.data import class_folders, folder, write
from tests.training import fit, on_ranks, succeeded

MB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has 32 cores, and takes the files of its control groups."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(32))
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    return lambda files: write(tmp_path, files)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 32),
        ({"cgroup": "0::/pod/app", "pod/cpu.max": "550000 100000", "pod/app/cpu.max": "max 100000"}, 6),
        (
            {
                "cgroup": "3:cpu,cpuacct:/a",
                "cpu,cpuacct/a/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
            },
            4,
        ),
        ({"cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_cores_within_a_quota(machine, files, cores):
    machine(files)
    assert (limits.usable_cores(), limits.usable_cores(2), limits.usable_cores(64)) == (cores, cores // 2, 1)


@pytest.mark.parametrize(
    "files",
    [
        {
            "cgroup": "0::/job/step",
            "job/step/memory.max": "max",
            "job/memory.max": str(100 * MB),
            "job/memory.current": str(90 * MB),
            "job/memory.stat": f"anon {60 * MB}\nactive_file {10 * MB}\ninactive_file {20 * MB}",
        },
        {
            "cgroup": "4:memory:/job",
            "memory/job/memory.limit_in_bytes": str(100 * MB),
            "memory/job/memory.usage_in_bytes": str(90 * MB),
            "memory/job/memory.stat": f"active_file 0\ntotal_active_file {10 * MB}\ntotal_inactive_file {20 * MB}",
        },
    ],
    ids=["v2", "v1"],
)
def test_memory_within_a_limit_counts_page_cache_as_free(machine, files):
    assert limits.available_memory() > psutil.virtual_memory().available / 2
    machine(files)
    assert limits.available_memory() == 40 * MB


@pytest.mark.parametrize(
    ("environment", "cores"),
    [({"NTASKS": 8, "NNODES": 2, "CPUS_PER_TASK": 12}, 12), ({"NTASKS": 2, "NNODES": 2, "CPUS_PER_TASK": 32}, 8)],
    ids=["a task for each rank", "a task for each node"],
)
def test_slurm(machine, monkeypatch, environment, cores):
    for name, value in environment.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert limits.usable_cores(4) == cores


def _path_in_a_fit(root):
    os.sched_getaffinity = lambda pid: range(6)
    limits._MEMBERSHIP = root / "none"
    module = folder(root)
    return fit(module, max_epochs=1).trainer.train_dataloader.path


def test_each_rank_takes_its_share_of_the_cores(tmp_path):
    assert succeeded(on_ranks(2, _path_in_a_fit, class_folders(tmp_path, 8))) == ["fused, on 3 threads"] * 2


def test_ranks_that_are_given_by_hand_share_the_cores_too(machine, tmp_path):
    module = folder(class_folders(tmp_path / "data", 8), rank=1, world_size=4)
    assert module.train_dataloader().path == "fused, on 8 threads"
