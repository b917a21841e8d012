import os

import torch.distributed as dist

from datamodules.cache.folder import identity
from datamodules.system import shared_memory
from datamodules.system.shared_memory import MappedFile
from tests.training import on_ranks, succeeded


def _meet_again_and_again(name):
    dist.init_process_group("gloo")
    create = shared_memory.memfd_create

    def create_after_others_ran(label):
        os.sched_yield()
        return create(label)

    shared_memory.memfd_create = create_after_others_ran
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    met = []
    for turn in range(60):
        dist.barrier()
        met.append(MappedFile.open_shared(f"{name}-{turn}"))
    dist.barrier()
    return [identity(file) for file in met]


def test_processes_that_arrive_together_meet_in_one_file():
    first, *others = succeeded(on_ranks(3, _meet_again_and_again, f"test-{os.getpid()}"))
    assert others == [first, first]
    assert len(set(first)) == len(first)


def test_memory_is_anonymous_on_condas_python_too(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    file = MappedFile.anonymous("batch")
    assert (os.readlink(file.path), os.get_inheritable(file.descriptor)) == ("/memfd:batch (deleted)", False)
