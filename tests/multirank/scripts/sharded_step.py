"""One job in several layouts, each a run of its own. In `skip`, rank 1 passes over a block of the same size."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import easy_debug as ed

dist.init_process_group("gloo")
rank = dist.get_rank()


def wrapped(layout, model):
    if layout in ("fsdp2", "skip"):
        for part in (*model, model):
            fully_shard(part)
        return model
    if layout.startswith("fsdp1"):
        return FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=layout.endswith("orig")
        )
    return nn.parallel.DistributedDataParallel(model)


for layout in ("ddp", "fsdp2", "fsdp1", "fsdp1-orig", "redundancy", "skip"):
    os.environ["EASY_DUMP_RUN_ID"] = layout
    torch.manual_seed(0)
    model = wrapped(layout, nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    if layout == "redundancy":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
    with ed.watch(model, optimizer), ed.watch_collectives():
        for batch in torch.randn(3, 2, 4, 5):
            model(batch[rank]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if layout == "skip":
            with torch.no_grad():
                model[1 + rank](batch[rank])
    ed.reset_run_id()
dist.barrier()
dist.destroy_process_group()
