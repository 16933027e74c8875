"""Fine-tunes a pretrained GPT-2 under DDP and Inductor. It knows nothing of being recorded."""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
rank = dist.get_rank()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
compiled = torch.nn.parallel.DistributedDataParallel(torch.compile(model))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
torch.manual_seed(rank)

for step in range(3):
    tokens = torch.randint(5000, (1, 16))
    compiled(tokens, labels=tokens, use_cache=False).loss.backward()
    if "fault" in sys.argv and (step, rank) == (1, 1):
        torch.nn.utils.clip_grad_norm_(model.transformer.h[3].mlp.c_fc.weight, 1e-3)
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
