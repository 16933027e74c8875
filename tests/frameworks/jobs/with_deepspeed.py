"""STAGE...: each of ZeRO's stages in turn, or `torch` for none. It has two groups, a tied weight, and clipping."""

import argparse

import torch
import torch.distributed as dist
from telling import RANK, WORLD, tell
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("stages", nargs="+")
parser.add_argument(
    "--half", action="store_true", help="float16 that overflows at first, and an offloaded optimizer"
)
parser.add_argument("--local_rank", type=int)
arguments = parser.parse_args()


class WithLoss(nn.Sequential):
    """It uses one of its outputs itself, as the models of transformers do."""

    def forward(self, tokens, labels):
        logits = super().forward(tokens)
        return {"loss": nn.functional.cross_entropy(logits.float(), labels), "logits": logits}


def build():
    torch.manual_seed(0)
    model = WithLoss(nn.Embedding(11, 7), nn.Linear(7, 7), nn.Tanh(), nn.LayerNorm(7), nn.Linear(7, 11))
    model[4].weight = model[0].weight
    matrices, vectors = ([each for each in model.parameters() if each.dim() == dims] for dims in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], 1e-2)
    return model, optimizer, torch.randint(11, (6, 2, 8))


def with_torch():
    model, optimizer, batches = build()
    for number, (tokens, labels) in enumerate(batches):
        loss = model(tokens, labels)["loss"]
        (loss / 2).backward()
        tell(number, loss.item())
        if number % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()


def with_zero(stage):
    import deepspeed

    assert arguments.local_rank == RANK
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    deepspeed.init_distributed("gloo")
    model, optimizer, batches = build()
    zero = {
        "stage": stage,
        "reduce_bucket_size": 500,
        "allgather_bucket_size": 500,
        "stage3_param_persistence_threshold": 10,
    }
    config = {"train_batch_size": 16, "gradient_accumulation_steps": 2, "gradient_clipping": 0.3}
    if arguments.half:
        type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
        type(deepspeed.get_accelerator()).supported_dtypes = lambda self: [torch.float32, torch.float16]
        config["fp16"] = {"enabled": True, "initial_scale_power": 17, "hysteresis": 1}
        config["zero_force_ds_cpu_optimizer"], zero["offload_optimizer"] = False, {"device": "cpu"}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"zero_optimization": zero})[0]
    groups = list(dist.distributed_c10d._world.pg_map)
    before = sum(group._get_sequence_number_for_group() for group in groups)
    for number, batch in enumerate(batches):
        tokens, labels = batch.chunk(WORLD, 1)[RANK]
        loss = engine(tokens, labels)["loss"]
        engine.backward(loss)
        engine.step()
        tell(stage, RANK, number, loss.item())
    calls = sum(group._get_sequence_number_for_group() for group in groups) - before
    assert calls > 0
    tell(stage, RANK, "collectives", calls)


for stage in arguments.stages:
    with_torch() if stage == "torch" else with_zero(int(stage))
if dist.is_initialized():
    dist.destroy_process_group()
