"""Watch a model while it trains, and find where a NaN began."""

import os

import torch
from torch import nn

import easy_debug as ed

os.environ.update(ENABLE_EASY_DUMP="1", EASY_DUMP_ROOT="logs", EASY_DUMP_PATH="training_loop")


class LogScale(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.log(x + 8)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), LogScale(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

with ed.watch(model, optimizer, level="stats"):
    for step in range(6):
        batch = torch.randn(8, 16) * (100 if step == 4 else 1)  # One batch was never normalised.
        loss = model(batch).square().mean()
        ed.easy_dump(loss, "loss")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

ed.reset_run_id()  # Ends the run, as the end of the process would.
print(ed.check("logs/training_loop"))
