import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import easy_debug as ed

PLAN = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
PLAN |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}


def train(name, mesh=None, dtype=torch.float32):
    os.environ["EASY_DUMP_PATH"] = name
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=101, num_hidden_layers=2, use_cache=False, **sizes))
    for part in (*model.model.layers, model) if mesh else ():
        if part is not model:
            parallelize_module(part, mesh["tensor"], PLAN)
        fully_shard(part, mesh=mesh["data"], mp_policy=MixedPrecisionPolicy(dtype))
    if name == "faulty" and dist.get_rank() == 2:
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *seen: seen[2] * (1.05 if step == 3 else 1))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    with ed.watch(model, optimizer):
        for step in range(5):  # noqa: B007
            tokens = torch.randint(101, (4, 16))
            tokens = tokens.chunk(2)[dist.get_rank() // 2] if mesh else tokens
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    ed.reset_run_id()
    ed.set_step(0)


if "RANK" in os.environ:
    dist.init_process_group("gloo")
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    train("mesh-float32", grid)
    train("mesh-bfloat16", grid, torch.bfloat16)
    train("faulty", grid)
    dist.destroy_process_group()
else:
    train("single")
