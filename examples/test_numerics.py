"""A regression test for numerics, against small runs of fingerprints that are kept with the code.

pytest examples/test_numerics.py                       check
pytest examples/test_numerics.py --easy-debug-renew    record the baselines anew, after a change that is meant
"""

import numpy as np
import pytest
import torch
from torch import nn


def numbers(seed, shape):
    """NumPy's old generator gives the same numbers in every version, and torch's need not."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(tuple(shape))).float()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step(easy_debug_baseline, dtype):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = (0.2 * numbers(seed, parameter.shape)).to(getattr(torch, dtype))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = numbers(99, (16, 32)).to(getattr(torch, dtype))

    with easy_debug_baseline(model, optimizer):
        model(batch).square().mean().backward()
        optimizer.step()
