"""What the job's other tensors say of a dumped one: that it is a parameter's values, or its gradient."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from easy_debug.adapters.registry import local_part
from easy_debug.capture.probes import graph
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Use
from easy_debug.tensors import dtypes
from easy_debug.tensors.torch_tensors import is_ordinary

# A search goes through all of Python's objects, which takes tens of milliseconds.
_MOST_SEARCHES = 16
_MOST_LOSSES, _MOST_NODES = 4, 500


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _subclasses(subclass)


def _all_tensors() -> list[Any]:
    # All within one call of C. While a list of every object exists, another thread could not finish a tuple.
    objects, again = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    kinds = set(map(id, _subclasses(torch.Tensor)))
    return list(itertools.compress(objects, map(kinds.__contains__, map(id, map(type, again)))))


def _memory(tensor: Any) -> int | None:
    plain = local_part(tensor)[0]
    return plain.untyped_storage()._cdata if is_ordinary(plain) and plain.layout is torch.strided else None


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether anything but Python holds the tensor or its memory, as a parameter does."""
    memory = _memory(tensor)
    # The tensor and the storage's Python object are two users.
    return memory is not None and (tensor._use_count() > 1 or torch._C._storage_Use_Count(memory) > 2)


class LiveTensors:
    """It keeps none of them alive."""

    def __init__(self) -> None:
        self._searches = 0
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        # The coarsest dtypes of the losses that the job held, and of the ops behind them.
        self.scalar_dtype: str | None = None
        self.arithmetic: str | None = None

    @unobserved
    def search(self) -> None:
        if self._searches >= _MOST_SEARCHES:
            return
        self._searches += 1
        tensors = _all_tensors()
        self._parameters = [weakref.ref(each) for each in tensors if isinstance(each, torch.nn.Parameter)]
        losses = [each for each in tensors if type(each) is torch.Tensor and each.grad_fn and not each.dim()]
        losses = sorted(losses, key=lambda loss: loss.grad_fn._sequence_nr())[-_MOST_LOSSES:]
        if losses:
            self.scalar_dtype = max((str(loss.dtype).removeprefix("torch.") for loss in losses), key=dtypes.noise)
            behind = (graph.walk(loss, (), _MOST_NODES).coarsest_dtype for loss in losses)
            self.arithmetic = max(behind, key=dtypes.noise)

    @unobserved
    def uses(self) -> dict[int | None, Use]:
        """Return what each piece of memory holds. See `use_of`."""
        parameters = [each for ref in self._parameters if (each := ref()) is not None and each.is_leaf]
        uses = {_memory(each.grad): Use.GRADIENT for each in parameters if each.grad is not None}
        return uses | {_memory(each): Use.WEIGHT for each in parameters}


def use_of(tensor: torch.Tensor, uses: dict[int | None, Use]) -> Use | None:
    memory = _memory(tensor)
    return None if memory is None else uses.get(memory)
