import os

import pytest
import torch.distributed as dist

from datamodules.cache.folder import identity
from datamodules.system.shared_memory import MappedFile
from tests.training import on_ranks, succeeded


def _meet_again_and_again(name):
    dist.init_process_group("gloo")
    create = os.memfd_create

    def create_after_others_ran(label):
        os.sched_yield()
        return create(label)

    os.memfd_create = create_after_others_ran
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    met = []
    for turn in range(60):
        dist.barrier()
        met.append(MappedFile.open_shared(f"{name}-{turn}"))
    dist.barrier()
    return [identity(file) for file in met]


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this build of Python has no memfd")
def test_processes_that_arrive_together_meet_in_one_file():
    first, *others = succeeded(on_ranks(3, _meet_again_and_again, f"test-{os.getpid()}"))
    assert others == [first, first]
    assert len(set(first)) == len(first)
