"""Compiles and parallelises a small model in every order, each as a run of its own.

It prints the losses of each, and how many graphs were compiled.
With the argument `watch` it calls watch(). Without, it knows nothing of being watched but for naming each run.
"""

import gc
import itertools
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import easy_debug as ed

dist.init_process_group("gloo")
rank = dist.get_rank()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def whole(model, blocks):
    return torch.compile(model, backend="aot_eager")


def whole_in_place(model, blocks):
    model.compile(backend="aot_eager")
    return model


def each_block(model, blocks):
    for number, block in enumerate(blocks):
        blocks[number] = torch.compile(block, backend="aot_eager")
    return model


def each_block_in_place(model, blocks):
    for block in blocks:
        block.compile(backend="aot_eager")
    return model


def ddp(model, blocks):
    return DistributedDataParallel(model)


def fsdp2(model, blocks):
    for block in blocks:
        fully_shard(block)
    return fully_shard(model)


def train(steps, fault):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = Net()
    blocks = model.blocks
    for step in steps:
        model = step(model, blocks)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if "watch" in sys.argv:
        ed.watch(model, optimizer)
    losses = []
    for step in range(2):
        data = torch.randn(2, 4, 8)
        loss = model(data[0 if fault and step else rank]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


results = {}
for pair in itertools.product((whole, whole_in_place, each_block, each_block_in_place), (ddp, fsdp2)):
    for steps in (pair, pair[::-1]):
        name = "-".join(step.__name__ for step in steps)
        os.environ["EASY_DUMP_PATH"] = name
        ed.set_step(0)
        counters.clear()
        results[name] = train(steps, fault=True), counters["stats"]["unique_graphs"]
        torch.compiler.reset()
        gc.collect()
        ed.reset_run_id()
os.environ["EASY_DUMP_PATH"] = "end"
if rank == 0:
    print(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
