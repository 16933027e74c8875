"""Tensor parallelism by hand, in bfloat16 and with dropout. Each start draws other weights and batches.

torchrun --nproc-per-node 2 -m easy_debug run distributed/sharded_job.py --faults
easy-debug verify logs/default distributed/sharded_job.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from tiny_gpt import LENGTH, VOCABULARY, TinyGpt, split_by_hand

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--faults", action="store_true", help="scale one MLP by 1%%, and add a bias on every rank")
parser.add_argument("--seed", type=int, help="draw the same weights and batches at each start")
arguments = parser.parse_args()

seed = [torch.seed() if arguments.seed is None else arguments.seed]
if is_parallel := int(os.environ.get("WORLD_SIZE", 1)) > 1:
    dist.init_process_group("gloo")
    dist.broadcast_object_list(seed)
torch.manual_seed(seed[0])
model = TinyGpt().bfloat16()
model.norm = torch.nn.Sequential(model.norm, torch.nn.Dropout(0.1))
if is_parallel:
    split_by_hand(model)
if arguments.faults:
    model.blocks["0"].mlp.register_forward_hook(lambda module, args, output: output * 1.01)
    model.blocks["1"].attention.out.bias_first = True
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(2):
    tokens = torch.randint(VOCABULARY, (8, LENGTH + 1))
    logits = model(tokens[:, :-1])
    torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()

if is_parallel:
    dist.destroy_process_group()
