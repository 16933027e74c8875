"""Which models are watched now, and the prefix that keeps a second one's names apart."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch.nn import Module

from easy_debug.adapters.model import ModelTree
from easy_debug.base.selection import unpack_numbers
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.module_sites import ModuleSites
from easy_debug.capture.runtime.clock import Clock
from easy_debug.ranks.job import job
from easy_debug.schema.layouts import Axis


class WatchedModel(Protocol):
    model: weakref.ref[Module]
    prefix: str
    clock: Clock
    state: ModelState
    sites: ModuleSites

    @property
    def is_running(self) -> bool: ...


# In the order in which they were made.
_open: dict[WatchedModel, None] = {}


def add(watcher: WatchedModel) -> None:
    _open[watcher] = None


def discard(watcher: WatchedModel) -> None:
    _open.pop(watcher, None)


def open_watchers() -> list[tuple[WatchedModel, Module]]:
    return [(watcher, model) for watcher in list(_open) if (model := watcher.model()) is not None]


def first_watcher(optimizer: Any) -> WatchedModel:
    return next(watcher for watcher, _ in open_watchers() if optimizer in watcher.clock.optimizers)


def name_of(module: Module) -> str | None:
    return next(
        (watcher.sites.names[id(module)] for watcher in list(_open) if id(module) in watcher.sites.names), None
    )


def are_data_parallel() -> bool | None:
    """Whether wrappers spread every model that trains over all ranks, and by its data alone. None if not yet known."""
    states = [watcher.state for watcher in list(_open) if watcher.clock.optimizers]
    known = [state for state in states if state.is_data_parallel is not None]
    if not known:
        return None
    everyone = job.who().world_size
    return all(
        state.is_data_parallel and len(unpack_numbers(state.facts.groups[Axis.DATA])) == everyone
        for state in known
    )


def free_prefix(tree: ModelTree) -> str:
    """Return "", unless another watched model has parameters of the same names."""
    names, watched = tree.parameter_names(), open_watchers()
    unprefixed = [model for watcher, model in watched if not watcher.prefix and model is not tree.model]
    if not any(names & ModelTree(model).parameter_names() for model in unprefixed):
        return ""
    taken = {watcher.prefix for watcher, _ in watched}
    return next(prefix for number in range(2, len(taken) + 3) if (prefix := f"model{number}") not in taken)
