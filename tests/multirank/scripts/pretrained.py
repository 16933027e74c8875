"""Trains real models under DDP with and without a watcher, and saves one as a distributed checkpoint."""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

import easy_debug as ed

dist.init_process_group("gloo")
gpt, resnet = sys.argv[1:]


def losses(kind, folder, batch, watched):
    model = kind.from_pretrained(folder).train()
    ddp, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 1e-3)
    torch.manual_seed(dist.get_rank())
    with ed.watch(ddp, optimizer, level="stats") if watched else contextlib.nullcontext():
        for _ in range(2):
            loss = ddp(**batch()).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()


for name, *job in (
    (
        "gpt",
        AutoModelForCausalLM,
        gpt,
        lambda: dict.fromkeys(("input_ids", "labels"), torch.randint(5000, (1, 16))),
    ),
    (
        "resnet",
        AutoModelForImageClassification,
        resnet,
        lambda: {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.tensor([1, 2])},
    ),
):
    os.environ["EASY_DUMP_PATH"] = name
    assert list(losses(*job, True)) == list(losses(*job, False))
    ed.reset_run_id()
    ed.set_step(0)

mesh = init_device_mesh("cpu", (2,))
state = {
    key: distribute_tensor(value, mesh, [Shard(0)]) for key, value in load_file(f"{gpt}/model.safetensors").items()
}
dcp.save(state, checkpoint_id="checkpoint")
dist.destroy_process_group()
