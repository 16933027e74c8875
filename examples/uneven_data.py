"""A DDP job that knows nothing of Easy Debug. Its last rank has one batch fewer, and leaves the others waiting."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)

batches = torch.randn(4 * dist.get_world_size() - 1, 8, 16)
for batch in batches[dist.get_rank() :: dist.get_world_size()]:
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
