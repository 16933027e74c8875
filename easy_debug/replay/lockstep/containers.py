"""Puts other tensors into a call's arguments or its output."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch


def replaced(value: Any, new: Mapping[int, torch.Tensor]) -> Any:
    """Return a value with other tensors in the places of those with these ids. What has none stays the same object."""
    if isinstance(value, torch.Tensor):
        return new.get(id(value), value)
    is_mapping = isinstance(value, (dict, collections.UserDict))
    is_dataclass = dataclasses.is_dataclass(value) and not (is_mapping or isinstance(value, type))
    if not (is_mapping or is_dataclass or isinstance(value, (tuple, list))):
        return value
    old = vars(value) if is_dataclass else value if is_mapping else dict(enumerate(value))
    changed = {key: own for key, item in old.items() if (own := replaced(item, new)) is not item}
    if not changed:
        return value
    if isinstance(value, tuple):
        items = [changed.get(number, item) for number, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    made = copy.copy(value)
    for key, item in changed.items():
        (vars(made) if is_dataclass else made)[key] = item
    return made
