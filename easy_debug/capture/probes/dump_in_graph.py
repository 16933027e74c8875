"""`easy_dump` inside torch.compile: an op with an ordered effect, which no backend drops or moves."""

import typing
from typing import Any

import torch
from torch.utils import _pytree

from easy_debug.adapters.frameworks.compile import custom_op, keep_in_order, run_while_tracing, traced_line
from easy_debug.adapters.frameworks.dtensor import dtensor_classes
from easy_debug.capture.probes import dump

# Of each call in a graph: the value with gaps for its tensors and numbers, and the other arguments.
_sites: list[tuple[Any, ...]] = []
_TENSOR, _NUMBER = "<easy_debug tensor>", "<easy_debug number>"
_DTENSOR = dtensor_classes()


@custom_op("easy_debug::dump")
def _dump(tensors: typing.Sequence[torch.Tensor], numbers: typing.Sequence[int], site: int) -> None:
    arguments, caller = _sites[site]
    fill = {_TENSOR: iter(tensors), _NUMBER: iter(numbers)}
    filled = _pytree.tree_map(
        lambda leaf: next(fill[leaf]) if type(leaf) is str and leaf in fill else leaf, arguments
    )
    dump.dump(*[*filled, caller])


_dump.register_fake(lambda tensors, numbers, site: None)
keep_in_order(_dump)


@run_while_tracing
def _register(*arguments: Any) -> int:
    _sites.append((arguments, dump.Caller(*traced_line())))
    return len(_sites) - 1


def _with_gaps(value: Any, tensors: list[Any], numbers: list[Any]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _TENSOR
    # As arguments of the op, numbers that change from step to step do not compile the graph again.
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        numbers.append(value)
        return _NUMBER
    if isinstance(value, dict):
        return {key: _with_gaps(child, tensors, numbers) for key, child in value.items()}
    if isinstance(value, (list, tuple)):
        children = [_with_gaps(child, tensors, numbers) for child in value]
        return children if isinstance(value, list) else tuple(children)
    return value


def dump_in_graph(
    value: Any, keys: Any, step: Any, formatter: Any, ranks: Any, layout: Any, group: Any, level: Any, role: Any
) -> None:
    tensors: list[Any] = []
    numbers: list[Any] = []
    value, keys, step = _with_gaps((value, keys, step), tensors, numbers)
    plain = []
    for tensor in tensors:
        if isinstance(tensor, _DTENSOR):  # The op cannot take one, nor carry its placements.
            tensor, layout = tensor.to_local(), layout or "local"
        plain.append(tensor.detach())
    torch.ops.easy_debug.dump(
        plain, numbers, _register(value, keys, step, formatter, ranks, layout, group, level, role)
    )
