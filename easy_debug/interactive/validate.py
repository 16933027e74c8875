"""`validate_correctness`: each call of a function, checked against a reference."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from easy_debug.adapters.registry import gathered, local_part
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import number_pair
from easy_debug.device import accelerator
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.torch_tensors import from_torch
from easy_debug.tensors.trees import flatten, normalise, numbers_as_array


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return local_part(gathered(tensor.detach()))[0].detach().clone()


def _precise(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.cpu().to(torch.complex128)
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


class _InFloat64(TorchFunctionMode):
    """Widens the tensors that a function holds itself, such as a module's weights, and leaves the originals alone."""

    def __init__(self) -> None:
        super().__init__()
        self._own: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._own:
            self._own[id(tensor)] = (tensor, _precise(_whole(tensor)))
        return self._own[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._copy, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._own[id(tensor)] = (tensor, _precise(tensor))
        return result


def _check(name: str, got: Any, expected: Any, tolerance: float) -> None:
    found, wanted = (
        flatten(normalise(value, lambda tensor: from_torch(_whole(tensor)))) for value in (got, expected)
    )
    if found.keys() != wanted.keys():
        raise ValueError(f"{name} returned the parts {list(found)}, and the reference {list(wanted)}")
    for path in found:
        where = f"{name}{f' > {path}' if path else ''}"
        x, y = (
            leaf if isinstance(leaf, Dense) else numbers_as_array(leaf) for leaf in (found[path], wanted[path])
        )
        if x is None or y is None:
            if found[path] != wanted[path]:
                raise ValueError(f"{where} returned {found[path]!r}, and the reference {wanted[path]!r}")
            continue
        if x.shape != y.shape:
            raise ValueError(f"{where} returned the shape {list(x.shape)}, and the reference {list(y.shape)}")
        a, b = (side.values().astype(np.result_type(side.values(), np.float64)) for side in (x, y))
        with np.errstate(all="ignore"):
            gap = np.abs(a - b)
            wrong = (gap > tolerance * (np.abs(a) + np.abs(b))) & (gap > tolerance / 10)
            wrong |= ~np.isfinite(gap) & (a != b) & ((a == a) | (b == b))
        if wrong.any():
            at = np.unravel_index(np.where(wrong, np.nan_to_num(gap, nan=np.inf), -1).argmax(), a.shape)
            raise ValueError(
                f"{where} differs from the reference in {int(wrong.sum()):,} of {a.size:,} elements, beyond the tolerance "
                f"{tolerance:g}; the worst is at {list(map(int, at))}: {number_pair(a[at].item(), b[at].item())}"
            )


def validate_correctness(
    func: Callable[..., Any], reference: Callable[..., Any] | None = None, tolerance: float = 0.05
) -> Callable[..., Any]:
    """Return `func` wrapped, so that a call whose result differs from the reference's raises ValueError.

    The reference gets plain, whole tensors. By default it is `func` itself, in float64 on the CPU.
    """
    if not tolerance >= 0:
        raise EasyDebugError(f"the tolerance {tolerance!r} is below 0; give one such as 0.05")
    name = getattr(func, "__name__", type(func).__name__)

    @functools.wraps(func, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        # The reference goes first and on copies: `func` may change its arguments, and draw random numbers.
        with torch.no_grad(), torch.random.fork_rng(accelerator.devices_in_use()):
            copy = _whole if reference else lambda tensor: _precise(_whole(tensor))
            copied_args, copied_kwargs = tree_map_only(torch.Tensor, copy, (args, kwargs))
            if reference:
                expected = reference(*copied_args, **copied_kwargs)
            else:
                with _InFloat64():
                    expected = func(*copied_args, **copied_kwargs)
        result = func(*args, **kwargs)
        _check(name, result, expected, tolerance)
        return result

    return checked
