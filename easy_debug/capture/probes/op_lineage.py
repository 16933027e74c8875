"""Which op wrote the memory that another reads."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from easy_debug.device.isolation import unobserved
from easy_debug.schema.record import OpInput
from easy_debug.tensors.torch_tensors import dtype_name, is_ordinary

# In the place of an op's number: memory that nothing has written, or that a collective has.
_UNWRITTEN, _RECEIVED = -1, -2
_FIRST_PRUNING = 1000


class Operator(NamedTuple):
    name: str
    is_view: bool
    # Whether its output is memory that nothing has written yet, or that a collective is still writing.
    is_empty: bool
    is_collective: bool
    is_foreach: bool
    # Whether it uses only the shape of its inputs, and whether it writes a part of its first.
    by_shape: bool
    scatters: bool


@functools.cache
def about(op: Any) -> Operator:
    name, short = str(op), op.__name__.partition(".")[0]
    return Operator(
        name,
        is_view=op.is_view or short == "_unsafe_view",
        is_empty="empty" in short or short.startswith("resize"),
        is_collective=name.startswith(("c10d.", "_c10d_functional")),
        is_foreach="_foreach" in short,
        by_shape=short.endswith("_like") or short.startswith("new_"),
        scatters=short.endswith("_") and any(word in short for word in ("index", "scatter", "masked", "put")),
    )


def _storage(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided and not tensor.is_nested else None


class Lineage:
    def __init__(self) -> None:
        # By storage: a reference that keeps its address from being used again, and the op that last wrote it.
        self._writers: dict[int | None, tuple[StorageWeakRef, int]] = {}
        self._prune_at = _FIRST_PRUNING

    def _writer(self, tensor: torch.Tensor) -> int | None:
        known = self._writers.get(_storage(tensor))
        return None if known is None else known[1]

    def describe(self, op: Operator, inputs: list[torch.Tensor]) -> list[OpInput]:
        described = []
        for tensor in inputs:
            writer = None if op.by_shape else self._writer(tensor)
            number = writer if writer is not None and writer >= 0 else None
            shape = () if tensor.is_nested else tuple(tensor.shape)
            described.append(OpInput(dtype_name(tensor.dtype), shape, number, writer == _RECEIVED))
        return described

    def note(self, op: Operator, number: int, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
        """Take in what an op wrote. Return whether its outputs hold values of its own making."""
        if op.is_collective:
            self._wrote([*inputs[:1], *outputs], _RECEIVED)
            return False
        if op.is_view:  # Its values are those of the op that made its base.
            return False
        is_unwritten = op.is_empty or (op.scatters and bool(inputs) and self._writer(inputs[0]) == _UNWRITTEN)
        self._wrote(outputs, _UNWRITTEN if is_unwritten else number)
        return not is_unwritten

    def _wrote(self, tensors: list[torch.Tensor], writer: int) -> None:
        for tensor in tensors:
            if (address := _storage(tensor)) is not None:
                known = self._writers.get(address)
                self._writers[address] = (known[0] if known else StorageWeakRef(tensor.untyped_storage()), writer)
        if len(self._writers) > self._prune_at:
            self._writers = {address: known for address, known in self._writers.items() if not known[0].expired()}
            self._prune_at = 2 * len(self._writers) + _FIRST_PRUNING


@unobserved
def mark_nonfinite(described: list[OpInput], inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    """Say of each input whether it brought a NaN or an infinity in."""
    for entry, tensor in zip(described, inputs):
        # What an in-place op was given is gone.
        is_intact = not any(tensor is output for output in outputs)
        if is_intact and tensor.is_floating_point() and is_ordinary(tensor):
            wide = tensor if tensor.element_size() > 1 else tensor.float()
            # Minus infinity that no recorded op made is a mask.
            suspect = wide.isposinf() if entry.op is None else wide.isinf()
            entry.nonfinite = bool((wide.isnan() | suspect).any())
        elif entry.received:
            entry.nonfinite = True
