"""The root mean squares of many tensors, at the least cost that notices any NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from easy_debug.adapters.registry import local_part
from easy_debug.capture.summaries import kernels
from easy_debug.capture.summaries.common import elements
from easy_debug.capture.summaries.device import norm_of
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.device.transfer import Pending
from easy_debug.tensors import torch_tensors
from easy_debug.tensors.norms import ABSENT

# NumPy is quicker on smaller tensors, and torch's threads on larger.
_FOR_NUMPY = 1 << 17
_MEASURED = (torch.float32, torch.float64, *kernels.HALF)


def _plain(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return this rank's numbers, if they are of a kind that has a norm."""
    plain = local_part(tensor)[0]
    if plain.is_sparse:
        plain = plain._values()
    if plain.dtype not in _MEASURED or not torch_tensors.is_ordinary(plain) or not plain.numel():
        return None
    torch_tensors.refuse_unless_readable(plain)
    return plain


@unobserved
def _squares(tensor: torch.Tensor) -> float:
    line = tensor.view(-1)
    return line.dot(line).item()


def _common_size(tensor: torch.Tensor) -> float | None:
    found = elements(local_part(tensor)[0])
    if found is None:
        return None
    wide, flat = found.in_float32()
    squares = float(np.vdot(flat, flat)) if flat.size <= _FOR_NUMPY else _squares(wide)
    return None if squares == math.inf else math.sqrt(squares / flat.size)


@unobserved
def _norm_on_host(tensor: torch.Tensor) -> float:
    norm = norm_of(tensor).item()
    # The squares of large float32 numbers overflow.
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item() if norm == math.inf else norm


def _unless_masked(norm: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return norm.masked_fill(norm.isinf() & tensor.amax().isfinite(), ABSENT)


@unobserved
def _largest(tensor: torch.Tensor) -> float:
    return tensor.amax().item()


def _size_on_host(tensor: torch.Tensor, is_result: bool) -> float:
    norm = _norm_on_host(tensor)
    if is_result and norm == math.inf:
        return ABSENT if math.isfinite(_largest(tensor)) else norm
    return norm / math.sqrt(tensor.numel())


class _OnDevice(Pending):
    def __init__(self, like: torch.Tensor, sizes: dict[int, float]):
        super().__init__(like)
        self._sizes = sizes
        self.columns: list[tuple[int, float]] = []

    def finish(self, arrays: list[np.ndarray]) -> None:
        for (column, divisor), norm in zip(self.columns, np.concatenate(arrays).tolist() if arrays else ()):
            _keep_largest(self._sizes, column, norm / divisor)


def _keep_largest(sizes: dict[int, float], column: int, size: float) -> None:
    """A NaN counts as the largest."""
    if size >= sizes.get(column, 0.0) or size != size:
        sizes[column] = size


class Norms:
    """`sizes` has the largest for each column, once what `take_pending` returns has finished."""

    def __init__(self) -> None:
        self.sizes: dict[int, float] = {}
        self._by_stream: dict[Any, _OnDevice] = {}
        self.waiting = 0

    def add(self, tensors: Sequence[tuple[int, torch.Tensor]], scale: float, are_results: bool = False) -> None:
        """Take tensors with their columns. Those on an accelerator are measured by one kernel for each dtype.

        A model's result with minus infinity among finite scores gets no size, so an infinite one is an overflow.
        """
        batches: dict[Any, list[tuple[int, torch.Tensor]]] = {}
        for column, tensor in tensors:
            if (size := None if accelerator.holds(tensor) else _common_size(tensor)) is not None:
                _keep_largest(self.sizes, column, size / scale)
            elif (plain := _plain(tensor)) is None:
                continue
            elif accelerator.holds(plain):
                batches.setdefault((plain.device, plain.dtype), []).append((column, plain))
            else:
                _keep_largest(self.sizes, column, _size_on_host(plain, are_results) / scale)
        for batch in batches.values():
            self._launch(batch, scale, are_results)

    @unobserved
    def _launch(self, batch: list[tuple[int, torch.Tensor]], scale: float, are_results: bool) -> None:
        tensors = [tensor for _, tensor in batch]
        key = tensors[0].device, accelerator.stream_of(tensors[0])
        pending = self._by_stream.get(key) or self._by_stream.setdefault(key, _OnDevice(tensors[0], self.sizes))
        wide = torch.float32 if tensors[0].dtype in kernels.HALF else None
        norms = [norm_of(tensors[0])] if len(tensors) == 1 else torch._foreach_norm(tensors, 2, dtype=wide)
        pending.results += map(_unless_masked, norms, tensors) if are_results else norms
        pending.columns += [(column, scale * math.sqrt(tensor.numel())) for column, tensor in batch]
        self.waiting += len(batch)

    def take_pending(self) -> list[Pending]:
        pending: list[Pending] = list(self._by_stream.values())
        self._by_stream, self.waiting = {}, 0
        return pending
