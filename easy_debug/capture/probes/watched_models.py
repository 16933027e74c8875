"""Which models are watched now, and the prefix that keeps a second one's names apart."""

from __future__ import annotations

import weakref
from typing import Protocol

from torch.nn import Module

from easy_debug.adapters.model import ModelTree
from easy_debug.capture.runtime.clock import Clock


class WatchedModel(Protocol):
    model: weakref.ref[Module]
    prefix: str
    clock: Clock


# In the order in which they were made.
_open: dict[WatchedModel, None] = {}


def add(watcher: WatchedModel) -> None:
    _open[watcher] = None


def discard(watcher: WatchedModel) -> None:
    _open.pop(watcher, None)


def open_watchers() -> list[tuple[WatchedModel, Module]]:
    return [(watcher, model) for watcher in list(_open) if (model := watcher.model()) is not None]


def free_prefix(tree: ModelTree) -> str:
    """Return "", unless another watched model has parameters of the same names."""
    names, watched = tree.parameter_names(), open_watchers()
    unprefixed = [model for watcher, model in watched if not watcher.prefix and model is not tree.model]
    if not any(names & ModelTree(model).parameter_names() for model in unprefixed):
        return ""
    taken = {watcher.prefix for watcher, _ in watched}
    return next(prefix for number in range(2, len(taken) + 3) if (prefix := f"model{number}") not in taken)
