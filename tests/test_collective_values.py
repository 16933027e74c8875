"""How long the watcher holds what a collective returns. The group is gloo's, and has one rank."""

import pytest
import torch
import torch.distributed as dist
from launching import until
from nccl_model import forgetting_the_group
from recording import recording
from torch.multiprocessing.reductions import StorageWeakRef

import easy_debug as ed


@pytest.fixture
def group():
    with forgetting_the_group():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield dist.group.WORLD
        dist.destroy_process_group()


def test_outputs_of_functional_collectives_go_when_the_job_drops_them(group):
    ops = torch.ops._c10d_functional
    with recording("run", strict=1), ed.watch_collectives(level="fingerprint"):
        outputs = [
            StorageWeakRef(
                ops.wait_tensor(ops.all_reduce(torch.ones(4), "sum", group.group_name)).untyped_storage()
            )
            for _ in range(3)
        ]
        until(lambda: all(output.expired() for output in outputs), 20)


def test_every_result_is_recorded_however_many_calls_the_job_holds(group):
    with recording("run", strict=1) as run, ed.watch_collectives():
        for work in [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(70)]:
            work.wait()
    calls = ed.open_run(run).records(phase="collective")
    assert [[leaf["path"] for leaf in call.leaves] for call in calls] == [["in.0", "out.0"]] * 70
