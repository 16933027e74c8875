"""A correct and unchanged job: fine-tunes all of distilgpt2 on Python's reference manual. Needs the `examples` extra.

torchrun --nproc-per-node 2 -m easy_debug run --level fingerprint distributed/long_finetune.py
easy-debug check logs/default --strict
"""

import argparse
import contextlib
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

NAME, LENGTH, MICRO_BATCHES = "distilbert/distilgpt2", 32, 2


class WideProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices in float32 and rounds the result, which is what their own kernels compute."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[0].dtype == torch.bfloat16:
            return op(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--wide-products", action="store_true", help="for a CPU without bfloat16 instructions")
options = parser.parse_args()
steps, products = options.steps, WideProducts if options.wide_products else contextlib.nullcontext

dist.init_process_group("gloo")
text = " ".join(" ".join(topics.values()).split())
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
samples = tokens.split(LENGTH)[:-1]
batches = iter(DataLoader(samples, 2, sampler=DistributedSampler(samples)))

model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(NAME).train())
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
schedule = get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
torch.manual_seed(dist.get_rank())

for step in range(steps):
    for micro in range(MICRO_BATCHES):
        batch = next(batches)
        with model.no_sync() if micro < MICRO_BATCHES - 1 else contextlib.nullcontext(), products():
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch, labels=batch).loss
            (loss / MICRO_BATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

dist.destroy_process_group()
