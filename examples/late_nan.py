"""A job that knows nothing of Easy Debug, and gets a NaN from one batch at step 40."""

import torch
from torch import nn


class UnitLength(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x / x.norm(dim=-1, keepdim=True)


model = nn.Sequential(nn.Linear(16, 32, bias=False), UnitLength(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(50):
    batch = torch.randn(8, 16)
    if step == 40:
        batch[3] = 0  # An empty sample.
    (model(batch) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
