"""A DDP job that dumps its weights and its loss, and can flip one bit of one weight.

ENABLE_EASY_DUMP=1 torchrun --nproc-per-node 3 distributed/ddp_job.py --fault-rank 0
easy-debug compare --across-ranks logs/default
"""

import argparse

import torch
import torch.distributed as dist
from tiny_gpt import LENGTH, VOCABULARY, TinyGpt
from torch.nn.parallel import DistributedDataParallel

import easy_debug as ed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--fault-rank", type=int, help="the rank whose memory fails at step 10")
parser.add_argument("--bit", type=int, default=20, help="which bit of the float32 flips; 0 is the lowest")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = TinyGpt()
ddp = DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
weight = model.blocks["1"].mlp.up.weight
torch.manual_seed(1 + rank)

for step in range(12):
    ed.set_step(step)
    if (step, rank) == (10, arguments.fault_rank):
        weight.data.view(torch.int32)[5, 7] ^= 1 << arguments.bit
    ed.easy_dump(dict(model.named_parameters()), "weights")
    tokens = torch.randint(VOCABULARY, (4, LENGTH + 1))
    loss = torch.nn.functional.cross_entropy(ddp(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    ed.easy_dump(loss, "loss", layout="local")
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

ed.print_summary(weight, "blocks.1.mlp.up.weight after the last step")
dist.barrier()
dist.destroy_process_group()
