"""Catches the gradient of a module's output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from easy_debug.capture.runtime import hooks


def hook_gradient(tensor: torch.Tensor, what: str, take: Callable[[torch.Tensor], None]) -> list[hooks.Hook]:
    """Give `take` the tensor's gradient once in each backward pass. The hooks do not keep the tensor alive."""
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
