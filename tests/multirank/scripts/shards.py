"""Dumps real DTensors on a 3 x 2 mesh, and trains under the wrappers that the gallery leaves out."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import easy_debug as ed

sys.path.append(str(Path(__file__).parents[3] / "distributed"))
from jobs import Job, shard_fully
from tiny_gpt import Block

dist.init_process_group("gloo")
rank = dist.get_rank()
mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("data", "tensor"))


def begin(name):
    ed.reset_run_id()
    ed.set_step(0)
    os.environ["EASY_DUMP_PATH"] = name


def shard_all(whole):
    tensors = {"partial": DTensor.from_local(whole / 3, mesh, [Partial(), Replicate()])}
    for placements in (
        [Shard(0), Shard(1)],
        [Shard(0), Shard(0)],
        [Replicate(), Shard(0)],
        [Shard(1), Replicate()],
    ):
        tensors[" ".join(map(repr, placements))] = distribute_tensor(whole, mesh, placements)
    layer = nn.Linear(5, len(whole), bias=False)
    layer.weight.data = whole.clone()
    tensors["strided"] = fully_shard(
        parallelize_module(layer, mesh["tensor"], ColwiseParallel()), mesh=mesh["data"]
    ).weight
    return tensors


for name in ("good", "bad", "fingerprint"):
    begin(name)
    for rows in (2, 7, 10, 13):
        whole = torch.arange(rows * 5.0).view(rows, 5).sin()
        whole[-2, 3] += name == "bad"
        for key, tensor in shard_all(whole).items():
            ed.easy_dump(tensor, key, rows, level="fingerprint" if name == "fingerprint" else None)
state = shard_all(whole)
# Torch cannot save uneven strided shards.
dcp.save({key: value for key, value in state.items() if "Shard" in key}, checkpoint_id="checkpoint")
torch.save(state["strided"], f"shard{rank}.pt")
assert (
    ed.validate_correctness(lambda x: x * 2, lambda x: x + x)(state["strided"]).placements
    == state["strided"].placements
)


class Wrapped(Job):
    world = 6

    def __init__(self, wrap):
        super().__init__()
        self.share, self.shares, self.spread = self.rank, self.world, wrap


for original in (False, True):
    begin(f"fsdp1-{original}")
    options = {
        "device_id": torch.device("cpu"),
        "auto_wrap_policy": ModuleWrapPolicy([Block]),
        "use_orig_params": original,
    }
    Wrapped(lambda model, options=options: FullyShardedDataParallel(model, **options)).run()
begin("hsdp")
Wrapped(lambda model: shard_fully(model, mesh)).run()
dist.barrier()
dist.destroy_process_group()
