"""The smallest fault that a comparison still locates."""

from __future__ import annotations

import itertools
import shutil

import torch
from gpt import SMALL, gpt
from timing import recording, show

import easy_debug as ed

PLACE = "3.down"


def _run(name: str, dtype: torch.dtype, level: str, error: float = 0.0) -> str:
    def disturb(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(output.shape)
        return (output + error * output.float().norm() / noise.norm() * noise).to(dtype)

    shutil.rmtree(name, ignore_errors=True)
    torch.manual_seed(0)
    model, tokens = gpt(SMALL).to(dtype), torch.randint(SMALL[2], (2, 32))
    model.get_submodule(PLACE).register_forward_hook(disturb)
    with recording(name), ed.watch(model, level=level, phases=["input", "output"]):
        model(tokens)
    return name


def smallest_fault() -> None:
    for dtype, level in itertools.product(
        (torch.float32, torch.float16, torch.bfloat16), ("tensor", "fingerprint")
    ):
        baseline, missed, found = _run("baseline", torch.float32, level), 1e-7, 1.0
        for _ in range(10):
            middle = (missed * found) ** 0.5
            first = ed.compare_runs(_run("source", dtype, level, middle), baseline).first
            missed, found = (missed, middle) if first and first.name == PLACE else (middle, found)
        show(f"Smallest relative error located in {str(dtype)[6:]}, at `{level}`", f"{found:.1e}")
