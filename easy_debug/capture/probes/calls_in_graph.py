"""Sees the calls of modules inside torch.compile: their hooks put an op with an ordered effect into the graph."""

import itertools
import typing
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from easy_debug.adapters.frameworks.compile import (
    custom_op,
    is_in_subgraph,
    keep_in_order,
    run_while_tracing,
    traced_line,
)
from easy_debug.adapters.frameworks.dtensor import dtensor_classes
from easy_debug.capture.recording import environment
from easy_debug.capture.runtime.guard import guarded
from easy_debug.device.isolation import unobserved

_DTENSOR = dtensor_classes()
_DEEPEST, _MOST_TICKETS = 16, 100_000


class Traced(NamedTuple):
    """What was known when a hook was traced, and is no longer when its op runs."""

    paths: tuple[str, ...]
    line: tuple[str, int]
    has_gradients: bool
    autocast: str | None


# It gets the tensors by their paths. For outputs it may return what takes a path and that output's gradient.
Handler = Callable[[Traced, dict[str, torch.Tensor]], Callable[[str, torch.Tensor], None] | None]
_traced: list[Traced] = []
_taps: "weakref.WeakValueDictionary[int, Tap]" = weakref.WeakValueDictionary()
_tickets: dict[int, tuple[Traced, Callable[[str, torch.Tensor], None]]] = {}
_numbers = itertools.count(1)
# The classes of modules that ran where no op with an effect may stand, such as in a checkpointed region.
out_of_reach: set[str] = set()


def _number(value: int) -> torch.Tensor:
    return torch.tensor(value, device="cpu")


@unobserved
def _copies(tensors: typing.Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A compiler uses a buffer for one value after another, and tells nobody."""
    return [tensor.clone() for tensor in tensors]


@custom_op("easy_debug::module_call")
def _call(tap: torch.Tensor, tensors: typing.Sequence[torch.Tensor], place: int) -> torch.Tensor:
    found, traced, ticket = _taps.get(int(tap)), _traced[place], next(_numbers)
    if found is not None:
        take = guarded(found.what, found.handler, traced, dict(zip(traced.paths, _copies(tensors))))
        if take is not None:
            _tickets[ticket] = traced, take
        if len(_tickets) > _MOST_TICKETS:
            del _tickets[next(iter(_tickets))]
    return _number(ticket)


@custom_op("easy_debug::module_gradient")
def _gradient(ticket: torch.Tensor, gradient: torch.Tensor, output: int) -> None:
    if found := _tickets.get(int(ticket)):
        traced, take = found
        guarded("a gradient inside torch.compile", take, traced.paths[output], *_copies([gradient]))


_call.register_fake(lambda tap, tensors, place: torch.empty((), dtype=torch.int64, device="cpu"))
_gradient.register_fake(lambda ticket, gradient, output: None)
keep_in_order(_call)
keep_in_order(_gradient)


@run_while_tracing
def _register(paths: Any, class_name: str) -> int:
    if is_in_subgraph():
        out_of_reach.add(class_name)
        return -1
    _, file, line = traced_line(skip_torch=True)
    _traced.append(Traced(tuple(paths), (file, line), torch.is_grad_enabled(), environment.coarse_arithmetic()))
    return len(_traced) - 1


def _collect(value: Any, path: str, found: dict[str, Any], depth: int = 0) -> None:
    """`tensors_in`, as far as Dynamo can follow it. The op takes no other subclass of tensors."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) or isinstance(value, _DTENSOR):
        found[path] = value
    elif depth < _DEEPEST and isinstance(value, (dict, tuple, list)):
        if isinstance(value, dict):
            keys, children = list(value.keys()), list(value.values())
        else:
            keys, children = list(getattr(value, "_fields", range(len(value)))), list(value)
        for key, child in zip(keys, children):
            _collect(child, f"{path}.{key}" if path else str(key), found, depth + 1)


def _hook_gradient(tensor: torch.Tensor, ticket: torch.Tensor, output: int) -> None:
    def hook(gradient: torch.Tensor) -> torch.Tensor:
        torch.ops.easy_debug.module_gradient(ticket, gradient, output)
        return gradient

    tensor.register_hook(hook)


class Tap:
    """What a hook does while Dynamo traces it."""

    def __init__(self, what: str, handler: Handler, is_output: bool):
        self.what, self.handler, self._is_output = what, handler, is_output
        number = next(_numbers)
        # As a tensor it is an input of the graph, so blocks of one class still share theirs.
        self._number = _number(number)
        _taps[number] = self

    def __call__(self, module: Any, args: Any, last: Any) -> None:
        """`last` is the output, or the keyword arguments."""
        found: dict[str, Any] = {}
        if not self._is_output:
            _collect(args, "", found)
        _collect(last, "", found)
        place = _register(tuple(found.keys()), type(module).__name__)
        if place < 0:
            return
        plain = [(each.to_local() if isinstance(each, _DTENSOR) else each).detach() for each in found.values()]
        ticket = torch.ops.easy_debug.module_call(self._number, plain, place)
        for number, tensor in enumerate(found.values()):
            if (
                self._is_output
                and type(tensor) is torch.Tensor
                and tensor.requires_grad
                and not any(tensor is each for each in args)
            ):
                _hook_gradient(tensor, ticket, number)
