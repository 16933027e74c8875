"""What autograd's graph says of the ops behind a tensor."""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Hashable
from typing import Any, NamedTuple

import torch

from easy_debug.device import accelerator
from easy_debug.tensors import dtypes

# An output of a node of the graph, or the id of a weight's leaf.
Point = Hashable
# Torch's ops whose gradient jumps where an input crosses a threshold or another input.
_KINKED = re.compile(
    r"(Relu|Threshold|LeakyRelu|PreluKernel|Rrelu|Hard(tanh|sigmoid|swish|shrink)|Softshrink|Abs|Clamp"
    r"|(Adaptive|Fractional)?MaxPool|Max(imum)?Back|Min(imum)?Back|Am(ax|in)|Topk|Sort|Median|Where)"
)
_CUDNN = ("Convolution", "Cudnn")


class Behind(NamedTuple):
    """The part of a graph between a tensor and the nearest known points."""

    points: list[Point]
    nodes: list[Any]
    is_whole: bool
    is_on_device: bool = False

    @property
    def uses_cudnn(self) -> bool:
        return self.is_on_device and any(type(node).__name__.startswith(_CUDNN) for node in self.nodes)

    @property
    def has_kink(self) -> bool:
        return any(map(_is_kinked, map(type, self.nodes)))

    @property
    def coarsest_dtype(self) -> str | None:
        """None where the nodes do not tell, as in torch 2.4."""
        used = {output.dtype for node in self.nodes for output in getattr(node, "_input_metadata", ())}
        names = [str(dtype).removeprefix("torch.") for dtype in used]
        if "float32" in names and self.uses_cudnn and accelerator.float32_precisions()[1]:
            names.append("tf32")
        return max(names, key=dtypes.noise, default=None)


@functools.cache
def _is_kinked(kind: type) -> bool:
    # The class of a user's own function says nothing of what it computes.
    return not issubclass(kind, torch.autograd.function.BackwardCFunction) and bool(_KINKED.match(kind.__name__))


def point_of(tensor: torch.Tensor) -> Point | None:
    node = tensor.grad_fn
    if node is None:
        return -id(tensor) if tensor.requires_grad else None
    return node._sequence_nr(), tensor.output_nr


def walk(tensor: torch.Tensor, known: Container[Point], most: int) -> Behind:
    """Go back from a tensor, the nearest nodes first, and look at no more than `most` of them."""
    found: list[Point] = []
    seen: set[Point] = set()
    nodes = [] if tensor.grad_fn is None else [tensor.grad_fn]
    for later in nodes:
        if len(seen) >= most:
            return Behind(found, nodes, False, accelerator.has_streams(tensor))
        for node, output in later.next_functions:
            if node is None:
                continue
            is_leaf = hasattr(type(node), "variable")
            here = -id(node.variable) if is_leaf else (node._sequence_nr(), output)
            if here in seen:
                continue
            seen.add(here)
            if here in known:
                found.append(here)
            elif not is_leaf:
                nodes.append(node)
    return Behind(found, nodes, True, accelerator.has_streams(tensor))
