"""What the job's own models say of a dumped tensor: that it holds a parameter's values, or its gradient's."""

from __future__ import annotations

import gc
import itertools
import sys
import time
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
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
# Searches may take so many seconds of a run, and this share of its time after that.
_FREE_SECONDS, _SHARE_OF_TIME = 2.0, 0.01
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


def _modules_and_tensors() -> list[Any]:
    """This goes through all of Python's objects, which takes tens of milliseconds."""
    # All within one call of C. While a list of every object exists, another thread could not finish a tuple.
    objects, again = itertools.tee(itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()])))
    kinds = set(map(id, (torch.Tensor, *_subclasses(torch.nn.Module))))
    return list(itertools.compress(objects, map(kinds.__contains__, map(id, map(type, again)))))


def _is_loss(found: Any) -> bool:
    # Asking a view for its node raises if its base has been changed since.
    is_scalar = type(found) is torch.Tensor and not found.dim()
    return is_scalar and not found._is_view() and found.grad_fn is not None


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
    low, high = torch.stack(torch.aminmax(tensor.detach())).tolist()
    return low, high


class LiveModels:
    """One for the process. It holds modules weakly, and tensors not at all: torch cannot swap one that has a weakref."""

    def __init__(self) -> None:
        self._modules: list[weakref.ref[torch.nn.Module]] = []
        self._instances: int | None = None
        self._ranges: dict[Hashable, tuple[weakref.ref[Any], Range]] = {}
        self.training = Training()
        self.begin_run()

    def begin_run(self) -> None:
        self._started, self._spent, self.training = time.monotonic(), 0.0, Training()

    def begin_step(self) -> None:
        self._ranges.clear()

    @property
    def is_stale(self) -> bool:
        """Each instance holds a reference to its class, so their count changes when a model is made."""
        has_lost = any(module() is None for module in self._modules)
        return has_lost or sys.getrefcount(torch.nn.Parameter) != self._instances

    @unobserved
    def search(self) -> None:
        began = time.monotonic()
        if self._spent > _FREE_SECONDS + _SHARE_OF_TIME * (began - self._started):
            return
        found = _modules_and_tensors()
        modules = (each for each in found if type(each) is not torch.Tensor)
        self._modules = [weakref.ref(module) for module in modules if vars(module).get("_parameters")]
        self._instances = sys.getrefcount(torch.nn.Parameter)
        losses = sorted(filter(_is_loss, found), key=lambda loss: loss.grad_fn._sequence_nr())[-_MOST_LOSSES:]
        if graphs := [graph.walk(loss, (), _MOST_NODES) for loss in losses]:
            arithmetic = max((behind.coarsest_dtype for behind in graphs), key=dtypes.noise)
            self.training = Training(arithmetic, any(behind.has_kink for behind in graphs))
        self._spent += time.monotonic() - began

    def _held(self) -> Iterator[tuple[Use, torch.Tensor]]:
        tables = (vars(module)["_parameters"] for ref in self._modules if (module := ref()) is not None)
        for parameter in (each for table in tables for each in list(table.values())):
            if isinstance(parameter, torch.Tensor) and parameter.is_leaf:
                for use, tensor in ((Use.WEIGHT, parameter), (Use.GRADIENT, parameter.grad)):
                    if tensor is not None and (plain := readable(tensor)) is not None:
                        yield use, plain

    @unobserved
    def computes_in(self, dtype: str) -> bool:
        """Whether the ops behind the job's loss have this dtype, or most of its weights."""
        sizes: Counter[str] = Counter()
        for _, tensor in self._held():
            sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.numel()
        return self.training.arithmetic == dtype or 2 * sizes[dtype] > sizes.total()

    @unobserved
    def by_shape(self) -> dict[tuple[int, ...], list[tuple[Use, torch.Tensor]]]:
        """Return all weights and gradients. Drop them before the job goes on."""
        held: dict[tuple[int, ...], list[tuple[Use, torch.Tensor]]] = {}
        for use, tensor in self._held():
            held.setdefault(tuple(tensor.shape), []).append((use, tensor))
        return held

    @unobserved
    def range_of(self, tensor: torch.Tensor) -> Range:
        storage = tensor.untyped_storage()
        key = tensor.data_ptr(), tensor.shape, 0 if tensor.is_inference() else tensor._version
        if key not in self._ranges or self._ranges[key][0]() is not storage:
            self._ranges[key] = weakref.ref(storage), range_of(tensor)
        return self._ranges[key][1]


live = LiveModels()
