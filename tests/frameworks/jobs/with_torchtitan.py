"""`dense` or `experts`, and then torchtitan's own flags."""

import dataclasses
import sys
import types
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from telling import RANK, tell
from torch.distributed.tensor import DTensor, distribute_tensor


def rows_by_expert(counts, experts, ranks, length, alignment):
    """In the place of a Triton kernel. Rows come rank by rank, and leave expert by expert, each padded with -1."""
    rows = torch.arange(int(counts.sum())).split(counts.tolist())
    groups = [torch.cat(rows[expert::experts]) for expert in range(experts)]
    sizes = torch.tensor([max(-(-len(group) // alignment), 1) * alignment for group in groups], dtype=torch.int32)
    padded = torch.cat(
        [
            torch.nn.functional.pad(group, (0, size - len(group)), value=-1)
            for group, size in zip(groups, sizes.tolist())
        ]
    )
    return torch.nn.functional.pad(padded, (0, length - len(padded)), value=-1), sizes, sizes.cumsum(0).int()


sys.modules["torchtitan.models.moe.kernels"] = types.SimpleNamespace(generate_permute_indices=rows_by_expert)
torch.histc = lambda values, bins, **limits: values.bincount(minlength=bins)
# Without an accelerator it would settle on CUDA.
with (
    mock.patch("torch._utils._get_available_device_type", lambda: "cpu"),
    mock.patch("torch._utils._get_device_module"),
):
    from torchtitan.tools import utils
from torchtitan import config, distributed, train  # noqa: E402
from torchtitan.protocols import train_spec  # noqa: E402

utils.get_peak_flops = lambda device: 1.0
distributed.utils.set_pg_timeouts = mock.Mock()
distributed.utils.init_distributed = lambda *args, **kwargs: dist.get_world_size()
dist.init_process_group("gloo")


def batches(dp_world_size, dp_rank, **others):
    for tokens in torch.randint(64, (3, 4, 8), generator=torch.Generator().manual_seed(0)):
        own = tokens.chunk(dp_world_size)[dp_rank]
        yield {"input": own}, own.roll(1, 1)


def metrics(*args):
    processor = mock.MagicMock(
        ntokens_since_last_log=0, log=lambda step, loss, *args, **kwargs: tell(RANK, step, float(loss))
    )
    processor.device_memory_monitor.get_peak_stats().configure_mock(max_reserved_gib=0, max_reserved_pct=0)
    return processor


has_experts = sys.argv[1] == "experts"
spec = train_spec.get_train_spec("qwen3" if has_experts else "llama3")
sizes = {"dim": 16, "n_heads": 2, "vocab_size": 64, "n_layers": 1 if has_experts else 4}
shape = dataclasses.replace(spec.model_args["debugmodel_moe" if has_experts else "debugmodel"], **sizes)
if has_experts:
    experts = dataclasses.replace(shape.moe_args, num_experts=4, top_k=2, use_grouped_mm=False)
    shape = dataclasses.replace(shape, n_kv_heads=2, head_dim=8, moe_inter_dim=16, moe_args=experts)
parts = {"build_dataloader_fn": batches, "build_metrics_processor_fn": metrics, "build_tokenizer_fn": None}
train_spec.register_train_spec(
    "small", dataclasses.replace(spec, model_args={"small": shape}, state_dict_adapter=None, **parts)
)
flags = """--model.name small --model.flavor small --model.hf_assets_path . --debug.seed 0 --training.steps 2
    --training.seq_len 8 --training.mixed_precision_param float32 --lr_scheduler.warmup_steps 2
    --optimizer.implementation foreach --activation_checkpoint.mode none"""
trainer = train.Trainer(config.ConfigManager().parse_args([*flags.split(), *sys.argv[2:]]))

for part in trainer.model_parts:
    for module in part.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale while it sums.
    for name, weight in part.named_parameters():  # All layouts get the same model.
        whole = torch.randn(weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) / 5
        if isinstance(weight, DTensor):
            whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
        weight.detach().copy_(whole + (weight.dim() == 1))
if trainer.parallel_dims.pp_enabled:  # This version divides by the number of tokens only without a pipeline.
    summed = trainer.pp_schedule._loss_fn
    trainer.pp_schedule._loss_fn = lambda *args: summed(*args) / 32
trainer.train()
dist.destroy_process_group()
