"""Finds the models and optimizers of a script that knows nothing of us."""

from __future__ import annotations

import gc
import multiprocessing
import sys
import weakref
from typing import Any

import torch

from easy_debug.adapters import model as parallel
from easy_debug.base.errors import describe
from easy_debug.capture.probes.collectives import start_watching, watch_collectives
from easy_debug.capture.probes.filters import Filters, parse_phases
from easy_debug.capture.probes.modules import PHASES, ModelWatcher, watched_models
from easy_debug.capture.probes.ops import watch_ops
from easy_debug.capture.probes.watcher import NonfiniteError
from easy_debug.capture.recording.session import warn_once
from easy_debug.capture.runtime import clock as steps


def _parameter_ids(optimizer: Any) -> set[int]:
    return {id(parameter) for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]}


def _owner(module: torch.nn.Module) -> torch.nn.Module:
    """Return the model whose method calls this module, as when a script calls `model.forward` itself."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if (
            isinstance(caller, torch.nn.Module)
            and frame.f_code.co_name != "__init__"
            and any(part is module for part in caller.modules())
        ):
            module = caller
    return module


class _Discovery:
    def __init__(self, phases: frozenset[str], on_nonfinite: str):
        self._phases, self._on_nonfinite = phases, on_nonfinite
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.watchers: list[Any] = []

    def on_call(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or id(module) in self._known:
            return
        try:
            # A global hook is not handed the keyword arguments.
            self._adopt(module, args, sys._getframe(1).f_locals.get("kwargs", {}))
        except NonfiniteError:
            raise
        except Exception as error:
            warn_once(
                "discovery",
                f"cannot watch a {type(module).__name__}: {describe(error)}. Call watch() in the script.",
            )

    def _adopt(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        self._known[id(module)] = module
        if next(module.parameters(), None) is None:
            return
        model = _owner(module)
        parts = list(model.modules())
        self._known.update({id(part): part for part in parts})
        core = parallel.wrappers_and_core(model)[-1]
        if any(part is core for other in watched_models() for part in other.modules()):
            return
        watcher = ModelWatcher(model, [], Filters(on_nonfinite=self._on_nonfinite), self._phases, [], None)
        self.watchers.append((weakref.ref(model), watcher))
        # The optimizer must be known before its first step, or micro-batches would count as steps.
        for found in gc.get_objects():
            if issubclass(type(found), torch.optim.Optimizer):
                self._bind(found)
        watcher.catch_up(module, args, kwargs)

    def _bind(self, optimizer: Any) -> None:
        own = _parameter_ids(optimizer)
        for reference, watcher in self.watchers:
            model = reference()
            if model is not None and own.intersection(parallel.parameter_ids(model)):
                watcher.clock.optimizers.add(optimizer)

    def on_step(self, optimizer: Any) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._bind(optimizer)
            # One that steps copies of the weights, as mixed-precision wrappers do, still counts the steps.
            if not any(watcher.clock.optimizers for _, watcher in self.watchers):
                for _, watcher in self.watchers[:1]:
                    watcher.clock.optimizers.add(optimizer)


class _InChildren:
    """Multiprocessing pickles its config for each child that it spawns, and unpickling this starts us there."""

    def __init__(self, *arguments: Any):
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return start, (*self._arguments, True)


def start(phases: Any, on_nonfinite: str, ops: bool, collectives: bool, in_child: bool = False) -> list[Any]:
    """Return the list that the watched models are added to."""
    process: Any = multiprocessing.current_process()
    process._config["easy_debug_run"] = _InChildren(
        phases, on_nonfinite, False, collectives
    )  # Ops: too many in a loader.
    discovery = _Discovery(parse_phases(phases, PHASES), on_nonfinite)
    torch.nn.modules.module.register_module_forward_pre_hook(discovery.on_call)
    steps.lookouts.append(discovery.on_step)
    if collectives and torch.distributed.is_available():
        # A child does not yet know whether it is a rank or a DataLoader's worker.
        start_watching() if in_child else watch_collectives()
    if ops:
        watch_ops(on_nonfinite=on_nonfinite)
    return [] if in_child else discovery.watchers
