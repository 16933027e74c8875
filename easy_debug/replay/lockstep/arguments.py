"""A recorded call's arguments, made again."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch

from easy_debug.schema.record import Record


class Unrecorded(Exception):
    """The run does not have an argument. The text names it."""


def _imported_class(name: str) -> type | None:
    """A run names classes. Nothing is imported for it, and no constructor is called."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        if (module := sys.modules.get(".".join(parts[:cut]))) is not None:
            found = functools.reduce(lambda owner, key: vars(owner).get(key, object), parts[cut:], module)
            return found if isinstance(found, type) and found is not object else None
    return None


def _container(kind: Any, items: dict[Any, Any]) -> Any:
    """The job's class may be one that the reference does not have. A dict then stands for it."""
    if kind is None:
        return items
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, items.values())
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        made = base.__new__(kind)
        for key, value in items.items():
            base.__setitem__(made, key, value)
    elif issubclass(kind, collections.UserDict):
        made = object.__new__(kind)
        vars(made)["data"] = items
    elif hasattr(kind, "__dataclass_fields__"):
        made = object.__new__(kind)
    else:
        return items
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        object.__setattr__(made, field.name, items.get(field.name))
    return made


def _plain(value: dict[str, Any], device: torch.device) -> Any:
    if "float" in value:
        return float(value["float"])
    if "device" in value:
        return device
    if isinstance(dtype := getattr(torch, value.get("dtype", ""), None), torch.dtype):
        return dtype
    kind = _imported_class(value.get("type", ""))
    if kind is not None and issubclass(kind, enum.Enum) and value["member"] in kind.__members__:
        return kind[value["member"]]
    raise Unrecorded(f"an instance of {(value.get('object') or value.get('type', '')).rpartition('.')[2]}")


def _decoded(value: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    decode = functools.partial(_decoded, tensors=tensors, device=device)
    if isinstance(value, list):
        return list(map(decode, value))
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        if value["tensor"] not in tensors:
            raise Unrecorded(f"the tensor {value['tensor']}")
        return tensors[value["tensor"]]
    if "tuple" in value:
        return tuple(map(decode, value["tuple"]))
    if "items" in value:
        return _container(
            _imported_class(value["type"]), {decode(key): decode(item) for key, item in value["items"]}
        )
    return _plain(value, device)


def rebuilt(
    record: Record, tensors: Mapping[str, torch.Tensor], device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`tensors` are by the paths of the record's leaves."""
    if record.arguments is None:
        if list(tensors) != list(map(str, range(len(tensors)))):
            raise Unrecorded("the structure of the arguments")
        return tuple(tensors.values()), {}
    args, kwargs = record.arguments["args"], record.arguments["kwargs"]
    return tuple(_decoded(args, tensors, device)), {key: _decoded(kwargs[key], tensors, device) for key in kwargs}
