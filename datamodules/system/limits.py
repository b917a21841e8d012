"""What this process may use of the machine, within its container's or job's limits."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores(ranks_here: int = 1) -> int:
    """One rank's share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    if int(os.environ.get("SLURM_NTASKS", 1)) > int(os.environ.get("SLURM_NNODES", 1)):
        # With a task for each rank, SLURM has shared the cores out already.
        return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", max(1, cores // ranks_here))))
    return max(1, cores // ranks_here)


def available_memory() -> int:
    """Bytes that can still be allocated, counting page cache that the kernel would give up."""
    available = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            (used,) = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            files = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))
            available = min(available, int(limit[0]) - int(used) + files)
    return max(0, available)


def most_descriptors() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if soft == resource.RLIM_INFINITY else soft


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and those above it, in cgroups v1 or v2."""
    for line in _words(_MEMBERSHIP):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
