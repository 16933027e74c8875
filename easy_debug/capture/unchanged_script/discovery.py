"""Finds the models and optimizers of a script that knows nothing of us."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from easy_debug.adapters import registry
from easy_debug.adapters.frameworks.compile import traced_classes
from easy_debug.adapters.model import ModelTree
from easy_debug.capture.probes import hidden_by_compile
from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.modules import ModelWatcher
from easy_debug.capture.probes.watched_models import open_watchers
from easy_debug.capture.recording import lifetime
from easy_debug.capture.runtime import hooks, shared_patches
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.guard import absorb
from easy_debug.capture.runtime.updates import callers, held_parameters, updates
from easy_debug.schema.roles import Role


def _instances(kind: type) -> list[Any]:
    # Not `isinstance`, which would ask proxies and lazy modules for their class.
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


def _has_parameters(module: Module) -> bool:
    return "_parameters" in vars(module) and next(module.parameters(), None) is not None


def _keyword_arguments() -> dict[str, Any]:
    """A global hook is not handed them, so they are read from the frame of torch's that calls it."""
    frame = next(frame for frame in callers() if frame.f_code.co_filename == torch.nn.modules.module.__file__)
    return frame.f_locals.get("kwargs", {})


def _owner(module: Module) -> Module:
    """Return the model whose method calls this module, as when a script calls `model.forward` itself."""
    for frame in callers():
        code = frame.f_code
        caller = (
            frame.f_locals.get("self")
            if code.co_varnames[:1] == ("self",) and code.co_name != "__init__"
            else None
        )
        if isinstance(caller, Module) and any(part is module for part in caller.modules()):
            module = caller
    return module


def _outermost(modules: list[Module]) -> Iterator[Module]:
    inner = {id(child) for module in modules for child in module.children()}
    return (module for module in modules if id(module) not in inner)


def _class_names(model: Module) -> set[str]:
    return {type(part).__name__ for part in model.modules()}


class _FoundWatcher(ModelWatcher):
    def outlived(self) -> None:
        """Parts that outlive their model are found again, as models of their own."""


class Discovery:
    def __init__(self, roles: frozenset[Role], on_nonfinite: str):
        self._roles, self._on_nonfinite = roles, on_nonfinite
        self._seen: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_found_model = False
        # Of the watched modules that Dynamo may have traced.
        self._compiled_classes: set[str] = set()
        self.attachments = Attachments()
        self.attachments.keep(hooks.before_any_module("a model", self._on_call))
        self.attachments.listen(shared_patches.model_called, "a model", self._on_model_called)
        self.attachments.listen(updates.stepping, "an optimizer", self._on_step)
        self.attachments.listen(lifetime.ending, "the end of the run", self._mark_compiled_models)

    def _on_call(self, module: Module, args: Any) -> None:
        if watcher := self._watch_if_new(module):
            watcher.catch_up(module, args, _keyword_arguments())

    def _on_model_called(self, module: Module, args: Any, kwargs: Any) -> None:
        if watcher := self._watch_if_new(module):
            watcher.on_model_called(module, args, kwargs)

    def _watch_if_new(self, module: Module) -> ModelWatcher | None:
        if id(module) in self._seen or registry.current_pass().is_rehearsal:
            return None
        self._seen[id(module)] = module
        return self._watch(_owner(module)) if _has_parameters(module) else None

    def _watch(self, model: Module) -> ModelWatcher | None:
        try:
            return self._watch_unless_watched(model)
        except Exception as error:
            absorb(f"the model {type(model).__name__}", error, whole_run=True)
            return None

    def _watch_unless_watched(self, model: Module) -> ModelWatcher | None:
        parts = {id(part): part for part in model.modules()}
        self._seen.update(parts)
        self.has_found_model = True
        self._note_compiled_parts(model)
        core = ModelTree(model).nodes[0].core
        if any(part is core for _, other in open_watchers() for part in other.modules()):
            return None
        watcher = _FoundWatcher(model, Filters(on_nonfinite=self._on_nonfinite), self._roles)
        weakref.finalize(model, self._forget, list(parts)).atexit = False
        # The optimizer must be known before its first step, or micro-batches would count as steps.
        for optimizer in _instances(torch.optim.Optimizer):
            self._bind(optimizer)
        return watcher

    def _note_compiled_parts(self, model: Module) -> None:
        for part in filter(registry.hides_inside, model.modules()):
            self._compiled_classes.update(_class_names(part))

    def _forget(self, parts: list[int]) -> None:
        for part in parts:
            self._seen.pop(part, None)

    def _bind(self, optimizer: Any) -> set[int]:
        """Give an optimizer to the models that it trains. Return the ids of its parameters that none of them has."""
        held = set(map(id, held_parameters(optimizer)))
        unclaimed = set(held)
        for watcher, model in open_watchers():
            own = held & ModelTree(model).parameter_ids()
            unclaimed -= own
            if own and isinstance(watcher, _FoundWatcher):
                watcher.clock.optimizers.add(optimizer)
        return unclaimed

    def _on_step(self, optimizer: Any) -> None:
        if optimizer in self._optimizers:
            return
        self._optimizers.add(optimizer)
        unclaimed = self._bind(optimizer)
        matrices = [held for held in held_parameters(optimizer) if id(held) in unclaimed and held.dim() > 1]
        if matrices or (unclaimed and traced_classes):
            # A model that is only used through its own methods or compiled functions runs no hook,
            # but its optimizer leads to it.
            holders = [
                m
                for m in _instances(Module)
                if _has_parameters(m) and not unclaimed.isdisjoint(map(id, m.parameters()))
            ]
            for model in _outermost(holders):
                self._watch(model)
                self._compiled_classes.update(_class_names(model))
            self._bind(optimizer)
        found = [watcher for watcher, _ in open_watchers() if isinstance(watcher, _FoundWatcher)]
        # One that steps copies of the weights, as mixed-precision wrappers do, still counts the steps.
        if found and not any(watcher.clock.optimizers for watcher in found):
            found[0].clock.optimizers.add(optimizer)

    def _mark_compiled_models(self) -> None:
        """Say which models ran only inside compiled functions, with no optimizer to lead to them."""
        for _, model in open_watchers():
            self._note_compiled_parts(model)
        unwatched = traced_classes - self._compiled_classes
        if not unwatched:
            return
        watched = {id(part) for _, model in open_watchers() for part in model.modules()}
        alive = [module for module in _instances(Module) if type(module).__name__ in unwatched]
        models = [module for module in alive if id(module) not in watched and _has_parameters(module)]
        names = {type(model).__name__ for model in _outermost(models)}
        if not names and not watched and not self.has_found_model:
            # They may be gone by now. With nothing else watched, there is no doubt that they were the model.
            names = unwatched - {type(module).__name__ for module in alive}
        for name in sorted(names):
            hidden_by_compile.mark_model(name)
