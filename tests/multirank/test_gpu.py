"""One job with a rank on each GPU. On gloo it shows that the test itself is sound."""

import pytest
import torch
from launching import python, script, torchrun

import easy_debug as ed

JOB = """
    import os, sys, torch, torch.distributed as dist
    from torch import nn

    backend, rank = sys.argv[1], int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8)).to(device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    torch.manual_seed(rank)
    for step in range(12):
        with torch.autocast(device.type, torch.bfloat16):
            loss = (model(torch.randn(32, 64, device=device)) - 1).square().mean()
        loss.backward()
        if step == 9:
            model.module[0].weight.grad.neg_()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach().float())
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.cuda)])
def test_a_job_at_auto_is_quiet_up_to_its_fault(backend):
    world = min(torch.cuda.device_count(), 2) if backend == "nccl" else 1
    words = ["run", "--level", "auto", "--no-check", script(JOB), backend]
    python(*torchrun(world), "-m", "easy_debug", *words, EASY_DUMP_STRICT=1)
    assert ed.check("logs/default", steps="0-8").ok
    (first,) = ed.check("logs/default").suspicions
    assert (first.step, first.name) == (9, "0.weight")
    calls = ed.open_run("logs/default").records(phase="collective", step=5)
    assert "all_reduce" in {call.name for call in calls}
