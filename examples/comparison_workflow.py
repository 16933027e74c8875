"""Record a baseline, then tell a change of precision from a change of meaning."""

import os

import torch
from torch import nn

import easy_debug as ed

os.environ.update(ENABLE_EASY_DUMP="1", EASY_DUMP_ROOT="logs")


def record(experiment: str, activation: nn.Module, dtype: torch.dtype) -> str:
    os.environ["EASY_DUMP_PATH"] = experiment
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), activation, nn.Linear(256, 64), nn.LayerNorm(64)).to(dtype)
    with ed.watch(model):
        model(torch.randn(32, 64).to(dtype))
    ed.reset_run_id()
    return f"logs/{experiment}"


baseline = record("baseline", nn.GELU(), torch.float32)
print(ed.compare_runs(record("bfloat16", nn.GELU(), torch.bfloat16), baseline), end="\n\n")
print(ed.compare_runs(record("silu", nn.SiLU(), torch.bfloat16), baseline))
