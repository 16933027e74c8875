"""What the job's own tensors say of a dumped one: that it holds a parameter's values or its gradient's."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from easy_debug.adapters.registry import local_part
from easy_debug.capture.probes import graph
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Use
from easy_debug.tensors import dtypes
from easy_debug.tensors.torch_tensors import has_arithmetic, is_ordinary

_MOST_LOSSES, _MOST_NODES = 4, 500
Range = tuple[float, float]


class Training(NamedTuple):
    """What the graphs of the job's latest losses show."""

    arithmetic: str | None = None
    has_kink: bool = False


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _subclasses(subclass)


def _all_tensors() -> list[Any]:
    """This goes through all of Python's objects, which takes tens of milliseconds."""
    # All within one call of C. While a list of every object exists, another thread could not finish a tuple.
    objects, again = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    kinds = set(map(id, _subclasses(torch.Tensor)))
    return list(itertools.compress(objects, map(kinds.__contains__, map(id, map(type, again)))))


def readable(tensor: Any) -> torch.Tensor | None:
    """Return this rank's part of a tensor, if it has real numbers in memory. FSDP frees that under a parameter."""
    plain = local_part(tensor)[0]
    if type(plain) not in (torch.Tensor, torch.nn.Parameter) or not (is_ordinary(plain) and plain.numel()):
        return None
    has_numbers = plain.is_floating_point() and plain.element_size() > 1 and has_arithmetic(plain)
    return plain if has_numbers and plain.untyped_storage().nbytes() else None


@unobserved
def range_of(tensor: torch.Tensor) -> Range:
    """Copies of a tensor share it, on any device and in any wider dtype."""
    accelerator.refuse_during_capture(tensor)
    low, high = torch.aminmax(tensor.detach())
    return low.item(), high.item()


class LiveTensors:
    """One for the process. It keeps none of them alive."""

    def __init__(self) -> None:
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._instances: int | None = None
        self._ranges: dict[tuple[int, int], tuple[weakref.ref[torch.Tensor], Range]] = {}

    @property
    def is_stale(self) -> bool:
        """Each instance holds a reference to its class, so their count changes when a model is made."""
        has_lost = any(parameter() is None for parameter in self._parameters)
        return has_lost or sys.getrefcount(torch.nn.Parameter) != self._instances

    @unobserved
    def search(self) -> Training:
        tensors = _all_tensors()
        self._parameters = [weakref.ref(each) for each in tensors if isinstance(each, torch.nn.Parameter)]
        self._instances = sys.getrefcount(torch.nn.Parameter)
        losses = [each for each in tensors if type(each) is torch.Tensor and each.grad_fn and not each.dim()]
        losses = sorted(losses, key=lambda loss: loss.grad_fn._sequence_nr())[-_MOST_LOSSES:]
        graphs = [graph.walk(loss, (), _MOST_NODES) for loss in losses]
        arithmetic = max((behind.coarsest_dtype for behind in graphs), key=dtypes.noise, default=None)
        return Training(arithmetic, any(behind.has_kink for behind in graphs))

    def begin_step(self) -> None:
        self._ranges.clear()

    def _alive(self) -> Iterator[torch.Tensor]:
        return (each for ref in self._parameters if (each := ref()) is not None and each.is_leaf)

    @unobserved
    def dtypes(self) -> set[str]:
        return {str(parameter.dtype).removeprefix("torch.") for parameter in self._alive()}

    @unobserved
    def use_of(self, shape: tuple[int, ...], values: Range) -> Use | None:
        """Return what holds the same range of values in the same shape."""
        for parameter in self._alive():
            if local_part(parameter)[0].shape != shape:
                continue
            for use, held in ((Use.WEIGHT, parameter), (Use.GRADIENT, parameter.grad)):
                if held is not None and (plain := readable(held)) is not None and self._range(plain) == values:
                    return use
        return None

    def _range(self, tensor: torch.Tensor) -> Range:
        key = id(tensor), 0 if tensor.is_inference() else tensor._version
        if key not in self._ranges or self._ranges[key][0]() is not tensor:
            self._ranges[key] = weakref.ref(tensor), range_of(tensor)
        return self._ranges[key][1]


live = LiveTensors()
