"""Starts its second rank and a helper as subprocesses. With `drift`, only rank 0 updates the average."""

import copy
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn

role = sys.argv[1]
torch.manual_seed(0)
model = nn.Linear(4, 4)
if role == "helper":
    model(torch.ones(4))
    sys.exit()
other = subprocess.Popen([sys.executable, __file__, "1", *sys.argv[2:]]) if role == "0" else None
dist.init_process_group("gloo", f"file://{os.path.abspath(sys.argv[2])}", rank=int(role), world_size=2)
if other:
    subprocess.run([sys.executable, __file__, "helper"], check=True)
wrapped, optimizer, average = (
    nn.parallel.DistributedDataParallel(model),
    torch.optim.SGD(model.parameters(), 0.1),
    None,
)
for step in range(3):
    wrapped(torch.arange(8.0).view(2, 4) + int(role)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    average = average or copy.deepcopy(model).requires_grad_(False)
    if "drift" in sys.argv and other and not step:
        average.bias += 1
counts = torch.tensor([3.0, 1.0 + int(role)])
dist.all_reduce(counts)
dist.broadcast_object_list(["a secret"])
dist.destroy_process_group()
sys.exit(other and other.wait())
