"""Fine-tunes pretrained distilgpt2 with DDP on the text of this project's licence. Needs the `examples` extra.

export ENABLE_EASY_DUMP=1
EASY_DUMP_PATH=good torchrun --nproc-per-node 3 distributed/finetune_distilgpt2.py
EASY_DUMP_PATH=bad torchrun --nproc-per-node 3 distributed/finetune_distilgpt2.py --fault
easy-debug compare --across-ranks logs/bad
easy-debug compare logs/bad logs/good
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import easy_debug as ed

NAME, LENGTH, STEPS = "distilbert/distilgpt2", 32, 4

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--fault", action="store_true", help="the last rank skips the update of step 2")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split()[:600])
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0]

model = AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False).train()
model.transformer.h[-1].requires_grad_(True)
trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
ddp = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(trained.values(), lr=1e-4)
torch.manual_seed(rank)

for step in range(STEPS):
    ed.set_step(step)
    ed.easy_dump(trained, "weights")
    batch = tokens.split(LENGTH)[step * world + rank][None]
    loss = ddp(batch, labels=batch).loss
    ed.easy_dump(loss, "loss", layout="local")
    optimizer.zero_grad()
    loss.backward()
    if not (arguments.fault and (step, rank) == (2, world - 1)):
        optimizer.step()
    ed.rank_print(f"step {step}: loss {loss.item():.3f}")

dist.barrier()
dist.destroy_process_group()
