"""A call's arguments without their tensors, so that the call can be made again."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any

import torch

from easy_debug.tensors.torch_tensors import dtype_name

# The items are counted over the whole call, since containers may be shared or hold themselves.
_DEEPEST, _MOST_ITEMS, _LONGEST_TEXT = 16, 1024, 1024


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {item.name: getattr(value, item.name, None) for item in dataclasses.fields(value)}
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, enum.Enum):
        return {"type": _type_name(value), "member": value.name}
    if isinstance(value, (torch.dtype, torch.device)):
        return {type(value).__name__: dtype_name(value)}
    fits = (type(value) is int and value.bit_length() < 64) or (type(value) is str and len(value) <= _LONGEST_TEXT)
    return value if fits else {"object": _type_name(value)}


def _encode(value: Any, path: str, depth: int, budget: list[int]) -> Any:
    """Paths are those of `tensors_in`, and so of the record's leaves."""
    if value is None or value is True or value is False:
        return value
    if isinstance(value, torch.Tensor):
        return {"tensor": path}
    fields = _fields(value)
    if fields is None and not isinstance(value, (tuple, list)):
        return _plain(value)
    size = len(value if fields is None else fields)
    if depth >= _DEEPEST or size > budget[0]:
        return {"object": _type_name(value)}
    budget[0] -= size
    items = enumerate(value) if fields is None else fields.items()
    children = [_encode(child, f"{path}.{key}" if path else str(key), depth + 1, budget) for key, child in items]
    if fields is None:
        return children if isinstance(value, list) else {"tuple": children}
    return {"type": _type_name(value), "items": [[_plain(key), child] for key, child in zip(fields, children)]}


def describe_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return None if the leaves say it all, since there are only positional tensors."""
    if not kwargs and all(isinstance(value, torch.Tensor) for value in args):
        return None
    budget = [_MOST_ITEMS]
    return {
        "args": [_encode(value, str(number), 1, budget) for number, value in enumerate(args)],
        "kwargs": {key: _encode(value, key, 1, budget) for key, value in kwargs.items()},
    }
