"""What made the samples of a fingerprinted run and of a log of collectives, on two ranks."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import easy_debug as ed

dist.init_process_group("gloo")
rank = dist.get_rank()


def fingerprints():
    """Step 1 has a NaN in the data of rank 1."""
    model = nn.Sequential(nn.Linear(4, 2))
    with torch.no_grad():
        model[0].weight.copy_(torch.arange(8.0).view(2, 4))
        model[0].bias.fill_(1)
    fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with ed.watch(model, optimizer, level="fingerprint", exclude="rng"):
        for step in range(2):
            batch = torch.arange(4.0)[None] + (torch.nan if (rank, step) == (1, 1) else rank)
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def collectives():
    """In step 1 the ranks reduce their two values in different orders."""
    x = torch.arange(4.0) + rank

    def loss():
        dist.all_reduce(x.clone())

    def accuracy():
        dist.all_reduce(x * 2)

    with ed.watch_collectives(level="tensor"):
        dist.broadcast(x.clone(), 0)
        dist.send(x, 1, tag=3) if rank == 0 else dist.recv(x.clone(), 0, tag=3)
        ed.set_step(1)
        for reduce in (loss, accuracy) if rank == 0 else (accuracy, loss):
            reduce()


for job in (fingerprints, collectives):
    os.environ["EASY_DUMP_RUN_ID"] = job.__name__
    ed.set_step(0)
    job()
    ed.reset_run_id()
dist.barrier()
dist.destroy_process_group()
