"""Trains for five steps and saves a checkpoint before the fourth, or resumes from that checkpoint."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--forget-moments", action="store_true", help="resume without the optimizer's state")
arguments = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
batches, first = torch.randn(5, 12, 8), 0
if arguments.resume:
    first, weights, moments = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    if not arguments.forget_moments:
        optimizer.load_state_dict(moments)

for step in range(first, len(batches)):
    if step == 3 and not arguments.resume:
        torch.save((step, model.state_dict(), optimizer.state_dict()), "checkpoint.pt")
    model(batches[step]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
