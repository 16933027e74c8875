"""A regression test for numerics, against a small run of fingerprints that is kept with the code.

pytest -n 2 examples/test_numerics.py      check
python examples/test_numerics.py           record the baseline anew, after a change that is meant
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import easy_debug as ed

BASELINE = Path(__file__).parent / "numerics_baseline"


def numbers(seed: int, shape: torch.Size | tuple[int, ...]) -> torch.Tensor:
    """NumPy's old generator gives the same numbers in every version, and torch's need not."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(tuple(shape))).float()


def record(folder: Path, dtype: torch.dtype) -> Path:
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = (0.2 * numbers(seed, parameter.shape)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.MonkeyPatch.context() as patch:
        # Each test has a folder of its own, so that workers do not meet.
        for name, value in {"ROOT": folder.parent, "PATH": ".", "RUN_ID": folder.name}.items():
            patch.setenv(f"EASY_DUMP_{name}", str(value))
        patch.setenv("ENABLE_EASY_DUMP", "1")
        ed.set_step(0)
        with ed.watch(model, optimizer, level="fingerprint", phases=["output", "grad"]):
            model(numbers(99, (16, 32)).to(dtype)).square().mean().backward()
            optimizer.step()
        ed.reset_run_id()
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_model_computes_what_it_did(tmp_path: Path, dtype: torch.dtype) -> None:
    ed.compare_runs(record(tmp_path / "now", dtype), BASELINE).assert_ok()


if __name__ == "__main__":
    shutil.rmtree(BASELINE, ignore_errors=True)
    record(BASELINE, torch.float32)
