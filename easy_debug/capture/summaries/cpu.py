"""Short cuts for CPU tensors. Between a model's kernels the caches are cold, so each Python call counts."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

import numpy as np
import torch

from easy_debug.capture.summaries import device
from easy_debug.tensors import fingerprint
from easy_debug.tensors import statistics as stats
from easy_debug.tensors import torch_tensors as bridge
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest_bytes
from easy_debug.tensors.leaves import Entry, tensor_entry

# Smaller tensors get a digest with their fingerprint. Larger ones would lose precision in one float32 sum.
_SMALL, _LARGE = 4096, 1 << 22
# Squares that neither overflowed nor vanished.
_USABLE = (1e-25, math.inf)
_Bytes = ctypes.c_char * (4 * _LARGE)


def applies(tensor: torch.Tensor) -> bool:
    """Whether this is the common case: plain float32 that lies in order in memory."""
    return (
        tensor.dtype is torch.float32
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and _SMALL < tensor.numel() <= _LARGE
        and tensor.is_contiguous()
        and tensor.untyped_storage().nbytes() >= 4 * tensor.storage_offset() + tensor.nbytes
        and tensor.data_ptr() != 0
    )


def digest(tensor: torch.Tensor) -> str:
    return digest_bytes([memoryview(_Bytes.from_address(tensor.data_ptr()))[: tensor.nbytes]])


def statistics(tensor: torch.Tensor) -> dict[str, Any]:
    with bridge.unobserved():
        flat = tensor.view(-1)
        squares = flat.dot(flat).item()
        if _USABLE[0] < squares < _USABLE[1]:
            low, high = flat.amin().item(), flat.amax().item()
            return {"min": low, "max": high, "mean": flat.sum().item() / len(flat), "norm": math.sqrt(squares)}
    return stats.statistics(bridge.from_torch(tensor))


def add_fingerprint(entry: Entry, tensor: torch.Tensor) -> bool:
    """Return whether the tensor was finite, and so has its fingerprint."""
    columns = entry["shape"][-1]
    with bridge.unobserved():
        signs = _signs(tensor.numel() // columns, columns)
        flat = tensor.view(-1)
        squares = flat.dot(flat).item()
        if signs is None or not _USABLE[0] < squares < _USABLE[1]:
            return False
        length = math.sqrt(squares)
        drawn = signs[0].mm(flat.view(-1, columns).mm(signs[1])).numpy()
    entry["stats"], entry["sketch"] = {"norm": length}, fingerprint.encode_scaled(drawn / length)
    return True


_signs = functools.lru_cache(maxsize=32)(device.sign_matrices)


def any_fingerprint(path: str, tensor: torch.Tensor, dense: Dense, exact: bool) -> Entry | None:
    """Use torch's threads for a finite tensor of any dtype and layout. Others are left to the reference."""
    if not (tensor.is_cpu and tensor.layout is torch.strided and device.can_measure(tensor)) or tensor.is_neg():
        return None
    entry = tensor_entry(path, dense) | {"stats": stats.statistics(dense)}
    with bridge.unobserved():
        drawn = device.sketch(tensor, dense.layout).numpy()
    if entry["stats"].get("norm") is None or "nan" in entry["stats"] or not np.isfinite(drawn).all():
        return None
    if exact or dense.size <= _SMALL:
        entry["digest"] = fingerprint.exact_digest(dense)
    entry["sketch"] = fingerprint.encode_sketch(drawn, entry["stats"]["norm"])
    return entry
