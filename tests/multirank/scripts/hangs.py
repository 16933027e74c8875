"""One way to hang for each name. All go wrong at step 2, on the line that ends in the name."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import all_reduce

import easy_debug as ed

ed.watch_collectives()
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(4)
open(f"pid{rank}", "w").write(str(os.getpid()))
groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for step in range(4):
    fault = sys.argv[1] if step == 2 else None
    if (fault, rank) == ("early-end", 1):
        break
    model(x).sum().backward()  # early-end
    if (fault, rank) == ("sleep", 1):
        time.sleep(600)  # asleep
    if (fault, rank) == ("raise", 1):
        raise KeyError("label")  # raise
    if (fault, rank) == ("extra-broadcast", 1):
        dist.broadcast(x, 0)  # extra-broadcast
    if fault == "cycle" and rank < 2:
        all_reduce(x, group=groups[rank])  # cycle
    if (fault, rank) == ("unmatched-send", 1):
        dist.send(x, 2)  # unmatched-send
    if fault == "shapes":
        all_reduce(torch.ones(4 + (rank == 1)))  # shapes
    all_reduce(x.clone())  # sleep
    optimizer.step()
