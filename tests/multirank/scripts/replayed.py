"""Models that are spread by hand, and say nothing of it. As a script, it records each on its ranks."""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn
from torch.nn import functional

import easy_debug as ed

WIDTH = 12


class Summed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: collectives.all_reduce(x.detach()))
    backward = staticmethod(lambda _, gradient: gradient)


class Shared(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: collectives.all_reduce(gradient.contiguous()))


class Gated(nn.Module):
    """A rank has its part of the gates and its part of the values, in one matrix."""

    def __init__(self, world):
        super().__init__()
        self.world, self.drop = world, nn.Dropout(0.2)
        self.fused, self.down = nn.Linear(WIDTH, 48 // world), nn.Linear(24 // world, WIDTH, bias=False)

    def forward(self, x):
        gate, value = self.fused(Shared.apply(x) if self.world > 1 else x).chunk(2, -1)
        partial = self.down(self.drop(functional.silu(gate) * value))
        return x + (Summed.apply(partial) if self.world > 1 else partial)


class Experts(nn.Module):
    """Half of the rows go to each expert, so that their counts agree by chance."""

    def __init__(self, world, rank):
        super().__init__()
        self.world = world
        self.experts = nn.ModuleDict(
            {str(at): nn.Linear(WIDTH, WIDTH) for at in range(2) if world == 1 or at == rank}
        )

    def forward(self, x):
        if self.world == 1:
            return torch.cat([expert(rows) for expert, rows in zip(self.experts.values(), x.chunk(2))])
        (expert,) = self.experts.values()
        rows = expert(collectives.all_to_all_single(torch.empty_like(x), x))
        return collectives.all_to_all_single(torch.empty_like(x), rows)


class Routed(nn.Module):
    """Every rank holds the expert, and gives it some of the others' rows."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        if not dist.is_initialized():
            return self.expert(x)
        rows = self.expert(collectives.all_to_all_single(torch.empty_like(x), x))
        return collectives.all_to_all_single(torch.empty_like(x), rows)


class Centred(nn.Linear):
    def forward(self, x):
        mean = x.detach().mean(0)
        if dist.is_initialized():
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        return super().forward(x - mean)


def build(name, world=1, rank=0):
    torch.manual_seed(10 * world + rank)
    if name.startswith("gated"):
        model = nn.Sequential(Gated(world), Gated(world))
    elif name == "routed":
        model = nn.Sequential(Routed())
    else:
        model = nn.Sequential(Experts(world, rank) if name.startswith("experts") else Centred(WIDTH, WIDTH))
    return model, torch.optim.AdamW(model.parameters())


def train(name, rank):
    model, optimizer = build(name, 2, rank)
    if name == "gated-faulty" and rank == 1:
        model[1].fused.register_forward_hook(lambda _, args, output: output * 1.01)
    if name == "experts-faulty" and rank == 1:
        model[0].experts["1"].register_forward_hook(lambda _, args, output: output * 1.01)
    called = nn.parallel.DistributedDataParallel(model) if name in ("centred", "routed") else model
    with ed.watch(called, optimizer), ed.watch_collectives():
        for step in range(2):
            seed = step if name.startswith("gated") else 10 * step + rank
            called(
                torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(seed))
            ).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in ("gated", "gated-faulty", "experts", "experts-faulty", "routed", "centred"):
        os.environ["EASY_DUMP_PATH"] = case
        ed.reset_run_id()
        ed.set_step(0)
        train(case, dist.get_rank())
    dist.destroy_process_group()
