"""Between the reference's tensors and the run's values."""

from __future__ import annotations

import numpy as np
import torch

from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.schema.leaf import Leaf
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense, blocks
from easy_debug.tensors.torch_tensors import from_torch, type_leaf

# Elements that are handed over at once.
_BLOCK = 1 << 20


def as_whole(tensor: torch.Tensor) -> Assembly:
    """On a CPU it shares the tensor's memory."""
    return assembly.single(StoredLeaf(type_leaf("", tensor, None), None, value=from_torch(tensor.detach())), 0)


def samples_as_whole(values: np.ndarray, dtype: str, ranks: list[int]) -> Assembly:
    """`dtype` is that of the tensor from which they were taken."""
    whole = assembly.single(StoredLeaf(Leaf("", dtype, values.shape), None, value=Dense(values)), 0)
    whole.tiles[0].copies[0].ranks = ranks
    return whole


def fill(tensor: torch.Tensor, whole: Assembly, variant: int = 0) -> torch.Tensor:
    """Give a tensor the job's values. Autograd does not see it, so its graph and its aliases stay."""
    values, target = Whole(whole, variant), tensor.data
    for box in blocks(whole.shape, _BLOCK):
        target[box].copy_(torch.from_numpy(np.require(values.read(box), requirements="W")))
    return tensor


def dtype_of(whole: Assembly) -> torch.dtype:
    return getattr(torch, whole.leaf.dtype)


def loaded(whole: Assembly, dtype: torch.dtype, device: torch.device | str, variant: int = 0) -> torch.Tensor:
    return fill(torch.empty(whole.shape, dtype=dtype, device=device), whole, variant)


def elements(tensor: torch.Tensor, positions: np.ndarray) -> np.ndarray:
    """Take positions in the flattened tensor."""
    return tensor.detach().take(torch.from_numpy(positions).to(tensor.device)).double().cpu().numpy()


def set_elements(tensor: torch.Tensor, positions: np.ndarray, values: np.ndarray) -> None:
    tensor.data.put_(torch.from_numpy(positions).to(tensor.device), torch.from_numpy(values).to(tensor))
