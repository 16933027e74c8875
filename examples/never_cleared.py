"""A job that knows nothing of Easy Debug. It accumulates two micro-batches, and never clears the gradients."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(30):
    for batch in torch.randn(2, 8, 16):
        loss = (model(batch) - batch.sum(-1, keepdim=True)).square().mean()
        (loss / 2).backward()
    optimizer.step()
