"""What recording costs on two ranks. Runs under torchrun, and rank 0 reports."""

import contextlib
import functools
import os
import statistics
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from gpt import SMALL, gpt, trainer
from timing import AUTO_ROUNDS, ratio, recording, seconds, show
from torch.distributed.fsdp import fully_shard

import easy_debug as ed

os.environ["ENABLE_EASY_DUMP"] = "1"
dist.init_process_group("gloo")


def both_ways(work: Callable[[], object], rounds: int, calls: int) -> list[tuple[float, float]]:
    pairs = []
    for _ in range(rounds + 1):
        with ed.watch_collectives():
            work()
            watched = seconds(work, calls)
        work()
        pairs.append((watched, seconds(work, calls)))
    return pairs[1:]


# A group of one, on one rank: with peers, the wait for them would drown what we add.
alone = dist.new_group([0])
for kind, size, target in (
    ("a call that is only logged", 1024, "60 µs"),
    ("a small call, with its values", 4, ""),
):
    if dist.get_rank() == 0:
        pairs = both_ways(functools.partial(dist.all_reduce, torch.ones(size), group=alone), 15, 500)
        added, plain = statistics.median(a - b for a, b in pairs), statistics.median(b for _, b in pairs)
        note = f"the call itself takes {plain * 1e6:.0f} µs"
        show(f"`watch_collectives`, added to {kind}", f"{added * 1e6:.0f} µs", target, note)
# Until then the other rank would compute beside the one that measures.
dist.barrier()


def sharded() -> torch.nn.Module:
    model = gpt(SMALL)
    for part in (*model[1:-2], model):
        fully_shard(part)
    return model


for name, model in (("DDP", torch.nn.parallel.DistributedDataParallel(gpt(SMALL))), ("FSDP2", sharded())):
    figure = statistics.median(a / b for a, b in both_ways(trainer(model, SMALL)[1], 21, 2))
    if dist.get_rank() == 0:
        show(f"{name} step with `watch_collectives`, 2 ranks", f"{figure:.2f}×", "1.03×")

for level, target, rounds in (("auto", None, AUTO_ROUNDS), ("fingerprint", 1.45, (25, 1))):
    model = sharded()
    optimizer, step = trainer(model, SMALL)
    with (
        recording(level, strict=1),
        ed.watch(model, optimizer, level=level),
        contextlib.redirect_stdout(None if dist.get_rank() else sys.stdout),
    ):
        ratio(
            f"FSDP2 step with all phases at `{level}`, 2 ranks",
            target,
            step,
            trainer(sharded(), SMALL)[1],
            *rounds,
        )
dist.destroy_process_group()
