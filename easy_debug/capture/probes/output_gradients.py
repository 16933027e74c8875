"""Catches the gradient of a module's output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from easy_debug.adapters import registry
from easy_debug.capture.runtime import hooks


def _is_alias(node: Any) -> bool:
    is_pythons = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_pythons and any(registry.Question("made_alias").all(node))


def _hook_original(alias: Any, what: str, take: Callable[[torch.Tensor], None]) -> list[hooks.Hook]:
    """An alias lacks the gradient from the module's own use of its output, as of logits for its loss."""
    node, number = alias.next_functions[0]
    if _is_alias(node):
        return _hook_original(node, what, take)

    def on_node(gradients: Any) -> None:
        if gradients[number] is not None:
            take(gradients[number])

    # The original may be a leaf of the graph, and those are not recorded.
    return [] if node is None or not node.next_functions else [hooks.before_node(node, what, on_node)]


def hook_gradient(tensor: torch.Tensor, what: str, take: Callable[[torch.Tensor], None]) -> list[hooks.Hook]:
    """Give `take` the tensor's gradient once in each backward pass. The hooks do not keep the tensor alive."""
    if _is_alias(tensor.grad_fn):
        return _hook_original(tensor.grad_fn, what, take)
    shape, is_taken = tensor.shape, False

    def on_view(gradient: Any) -> None:
        nonlocal is_taken
        is_taken = True
        if gradient is not None:
            take(gradient)

    def on_base(gradient: Any) -> None:
        nonlocal is_taken
        if not is_taken and gradient is not None:
            take(gradient.reshape(shape))
        is_taken = False

    made = [hooks.on_gradient(tensor, what, on_view)]
    # A view that is later changed in place loses its hook, and its base then gets the same gradient.
    base: Any = tensor._base if type(tensor) is torch.Tensor else None
    covers_base = base is not None and base.grad_fn is not None and base.numel() == tensor.numel()
    if covers_base and base.is_contiguous() and tensor.is_contiguous():
        made.append(hooks.on_gradient(base, what, on_base))
    return made
