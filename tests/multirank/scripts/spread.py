"""Trains small models whose columns, vocabulary, experts or layers are spread over the ranks, each with and without a fault."""

import os
from collections import OrderedDict
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import easy_debug as ed

WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
WORDS, WIDTH, LENGTH, EXPERTS = 37, 12, 16, 4
ORDERS = {
    "row": torch.arange(LENGTH),
    "zigzag": torch.arange(LENGTH).view(4, -1)[[0, 3, 1, 2]].flatten(),
    "striped": torch.arange(LENGTH).view(-1, 2).T.flatten(),
}


def gathered(x, dim):
    return torch.cat(differentiable.all_gather(x.contiguous()), dim) if WORLD > 1 else x


class Mixing(nn.Module):
    """Each token gets the mean of those up to it, which other ranks may have."""

    def __init__(self, order, is_faulty):
        super().__init__()
        self.value = nn.Linear(WIDTH, WIDTH)
        self.queries, self.keys = order.chunk(WORLD)[RANK], order.flip(0) if is_faulty else order

    def forward(self, x):
        weights = (self.queries[:, None] >= self.keys).float()
        return (weights / weights.sum(1, keepdim=True)) @ gathered(self.value(x), 1)


class Experts(nn.Module):
    """Every rank sees all rows, and its experts take theirs."""

    def __init__(self, numbering):
        super().__init__()
        self.router, every = (
            nn.Linear(WIDTH, EXPERTS),
            [nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)) for _ in range(EXPERTS)],
        )
        self.own = (
            range(RANK, EXPERTS, WORLD)
            if numbering == "dealt"
            else range(EXPERTS)[RANK * EXPERTS // WORLD :][: EXPERTS // WORLD]
        )
        names = self.own if numbering == "global" else range(len(self.own))
        self.experts = nn.ModuleDict({str(name): every[number] for name, number in zip(names, self.own)})

    def forward(self, x):
        weights, chosen = self.router(x.flatten(0, 1)).softmax(-1).max(-1)
        rows, chosen = gathered(x.flatten(0, 1), 0), gathered(chosen, 0)
        made = torch.zeros_like(rows)
        for number, expert in zip(self.own, self.experts.values()):
            made = made.index_put((torch.nonzero(chosen == number)[:, 0],), expert(rows[chosen == number]))
        made = differentiable.all_reduce(made).chunk(WORLD)[RANK] if WORLD > 1 else made
        return (made * weights[:, None]).view_as(x)


def spread_run(name, middle, cut, forgets=""):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), middle(), nn.Linear(WIDTH, WORDS))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ed.set_run_id(name)
    with ed.watch(model, optimizer):
        for _ in range(2):
            ids = torch.randint(WORDS, (4, LENGTH + 1))
            F.cross_entropy(model(ids[:, :-1][cut]).flatten(0, 1), ids[:, 1:][cut].flatten()).backward()
            for key, weight in model.named_parameters() if WORLD > 1 else ():
                if "experts" not in key:
                    dist.all_reduce(weight.grad)
                weight.grad /= 1 if forgets and forgets in key else WORLD
            optimizer.step()
            optimizer.zero_grad()
    ed.reset_run_id()
    ed.set_step(0)


def vocabulary_run(name, is_faulty):
    torch.manual_seed(0)
    model, ids = (
        nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)),
        torch.randint(WORDS, (4, LENGTH)),
    )
    if WORLD > 1:
        model[1].weight = nn.Parameter(
            torch.cat([model[1].weight.data, torch.randn(48 - WORDS, WIDTH)]).chunk(WORLD)[RANK]
        )
    model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW([model[1].weight], 0.01)
    ed.set_run_id(name)
    with ed.watch(model, optimizer):
        for _ in range(2):
            logits = gathered(model(ids), 2)
            (
                F.cross_entropy((logits if is_faulty else logits[..., :WORDS]).flatten(0, 1), ids.flatten())
                / WORLD
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
    ed.reset_run_id()
    ed.set_step(0)


def pipeline_run(name, scale):
    """One process pads its texts to the longest. A pipeline takes them in another order, and needs one length."""
    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(WORDS, WIDTH), "act": nn.Tanh(), "head": nn.Linear(WIDTH, WORDS)}
    texts = [torch.randint(1, WORDS, (length,)) for length in (5, 9, 7, 4)]
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    layers["head"].register_forward_hook(lambda module, args, output: output * scale)
    own = list(layers.items())
    model = nn.Sequential(OrderedDict(own if WORLD == 1 else own[2:] if RANK else own[:2]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0, reduction="sum")

    ed.set_run_id(name)
    with ed.watch(model, optimizer):
        if WORLD == 1:
            loss(model(ids), ids).backward()
        else:
            ids = F.pad(ids.flip(0), (0, 3))
            schedule = ScheduleGPipe(
                PipelineStage(model, RANK, WORLD, torch.device("cpu")), 2, loss, scale_grads=False
            )
            schedule.step(target=ids) if RANK else schedule.step(ids)
        optimizer.step()
    ed.reset_run_id()
    ed.set_step(0)


if WORLD > 1:
    dist.init_process_group("gloo")
for how, order in ORDERS.items() if WORLD > 1 else [("row", ORDERS["row"])]:
    for is_faulty in (False, True)[:WORLD]:
        columns = (slice(None), order.chunk(WORLD)[RANK])
        spread_run(f"{how}-{WORLD}{'-faulty' * is_faulty}", partial(Mixing, order, is_faulty), columns)
for numbering in ("global", "local", "dealt")[: 3 if WORLD > 1 else 1]:
    for forgets in ("", "experts.1")[:WORLD]:
        rows = torch.arange(4).chunk(WORLD)[RANK]
        spread_run(f"{numbering}-{WORLD}{'-faulty' * bool(forgets)}", partial(Experts, numbering), rows, forgets)
for is_faulty in (False, True)[:WORLD]:
    vocabulary_run(f"vocabulary-{WORLD}{'-faulty' * is_faulty}", is_faulty)
    pipeline_run(f"pipeline-{WORLD}{'-faulty' * is_faulty}", 1.01 if is_faulty else 1.0)
if WORLD > 1:
    dist.destroy_process_group()
