"""DEVICES: Fabric starts the other ranks itself."""

import sys

import lightning
import torch
from telling import tell
from torch import nn

fabric = lightning.Fabric(accelerator="cpu", devices=int(sys.argv[1]))
fabric.launch()
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 11))
batches = torch.randint(11, (3, 2, 8))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 1e-2))
for step, batch in enumerate(batches):
    tokens, labels = batch.chunk(fabric.world_size, 1)[fabric.global_rank]
    loss = nn.functional.cross_entropy(model(tokens), labels)
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    tell(fabric.global_rank, step, loss.item())
