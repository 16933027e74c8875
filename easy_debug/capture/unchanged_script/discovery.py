"""Finds the models and optimizers of a script that knows nothing of us."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import ParametrizationList

from easy_debug.adapters import holdings, registry
from easy_debug.adapters.frameworks.compile import traced_classes
from easy_debug.adapters.model import ModelTree, outermost
from easy_debug.capture.probes import hidden_by_compile
from easy_debug.capture.probes.claims import claims_on
from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.modules import ModelWatcher
from easy_debug.capture.probes.watched_models import open_watchers
from easy_debug.capture.recording import lifetime
from easy_debug.capture.runtime import hooks, shared_patches
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.clock import awaited_optimizers
from easy_debug.capture.runtime.guard import absorb
from easy_debug.capture.runtime.updates import callers, updates
from easy_debug.capture.unchanged_script.forecast import forecast
from easy_debug.capture.unchanged_script.idle_models import IdleModels
from easy_debug.schema.roles import Phases


def instances(kind: type) -> list[Any]:
    # Not `isinstance`, which would ask proxies and lazy modules for their class.
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


def has_parameters(module: Module) -> bool:
    """A parametrization is called while its layer is being built, and is no model."""
    if isinstance(module, ParametrizationList) or "_parameters" not in vars(module):
        return False
    return next(module.parameters(), None) is not None


def _keyword_arguments() -> dict[str, Any]:
    """A global hook is not handed them, so they are read from the frame of torch's that calls it."""
    frame = next(frame for frame in callers() if frame.f_code.co_filename == torch.nn.modules.module.__file__)
    return frame.f_locals.get("kwargs", {})


def owner_of(module: Module) -> Module:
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


def _class_names(model: Module) -> set[str]:
    return {type(part).__name__ for part in model.modules()}


class _FoundWatcher(ModelWatcher):
    def outlived(self) -> None:
        """Parts that outlive their model are found again, as models of their own."""


class Discovery:
    def __init__(self, phases: Phases, on_nonfinite: str, inside_compiled: bool, is_wanted: Callable[[], bool]):
        """`is_wanted` says whether this process is to be recorded, which a child learns late."""
        self._phases, self._on_nonfinite, self._is_wanted = phases, on_nonfinite, is_wanted
        self._inside_compiled = inside_compiled
        self._seen: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_found_model = False
        # Of the watched modules that Dynamo may have traced.
        self._compiled_classes: set[str] = set()
        self.attachments = Attachments()
        self.attachments.keep(hooks.before_any_module("a model", self._on_call))
        self.attachments.listen(shared_patches.model_called, "a model", self._on_model_called)
        self.attachments.listen(shared_patches.generation_begins, "a model", self._on_generation)
        self.idle_models = IdleModels(phases, self.attachments)
        if inside_compiled:
            self.attachments.listen(shared_patches.compiling_begins, "a model", self._on_compiling)
        self.attachments.listen(updates.stepping, "an optimizer", self._on_step)
        self.attachments.listen(lifetime.ending, "the end of the run", self._mark_compiled_models)

    def _on_call(self, module: Module, args: Any) -> None:
        if watcher := self._watch_if_new(module):
            watcher.passes.catch_up(module, args, _keyword_arguments())

    def _on_model_called(self, module: Module, args: Any, kwargs: Any) -> None:
        if watcher := self._watch_if_new(module):
            watcher.passes.on_model_called(module, args, kwargs)

    def _on_generation(self, module: Module) -> None:
        if watcher := self._watch_if_new(module):
            watcher.passes.on_generation(module)

    def _on_compiling(self) -> None:
        """A function that is compiled may call any model, and no hook would tell us first."""
        if self._is_wanted() and not any(watcher.is_running for watcher, _ in open_watchers()):
            for model in self.idle_models.unwatched():
                self._watch(model)

    def _watch_if_new(self, module: Module) -> ModelWatcher | None:
        if id(module) in self._seen or not self._is_wanted() or registry.current_pass().is_rehearsal:
            return None
        self._seen[id(module)] = module
        return self._watch(owner_of(module)) if has_parameters(module) else None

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
        watcher = _FoundWatcher(
            model, Filters(on_nonfinite=self._on_nonfinite), self._phases, inside_compiled=self._inside_compiled
        )
        watcher.passes.step.after_first_pass = forecast
        weakref.finalize(model, self._forget, list(parts)).atexit = False
        # The optimizer must be known before its first step, or micro-batches would count as steps.
        found = (member for each in instances(torch.optim.Optimizer) for member in holdings.members(each))
        for optimizer in dict.fromkeys(found):
            is_awaited = self._bind(optimizer) and optimizer not in self._optimizers
            if is_awaited and not any(optimizer in other.clock.optimizers for other, _ in open_watchers()):
                awaited_optimizers.add(optimizer)
        return watcher

    def _note_compiled_parts(self, model: Module) -> None:
        for part in filter(registry.hides_inside, model.modules()):
            self._compiled_classes.update(_class_names(part))

    def _forget(self, parts: list[int]) -> None:
        for part in parts:
            self._seen.pop(part, None)

    def _bind(self, optimizer: Any) -> list[torch.Tensor]:
        """Give an optimizer to the models that it trains. Return its tensors that none of them has."""
        awaited_optimizers.discard(optimizer)
        stretches, unclaimed = claims_on(optimizer)
        for watcher, own in stretches.items():
            if isinstance(watcher, _FoundWatcher) and own:
                watcher.clock.optimizers.add(optimizer)
            # What were taken for its masters have turned out to be the weights of a model like it.
            elif isinstance(watcher, _FoundWatcher) and not unclaimed and any(stretches.values()):
                watcher.clock.optimizers.discard(optimizer)
        return unclaimed

    def _on_step(self, stepping: Any) -> None:
        for optimizer in holdings.members(stepping) if self._is_wanted() else ():
            if optimizer not in self._optimizers:
                self._optimizers.add(optimizer)
                self._on_first_step(optimizer)

    def _on_first_step(self, optimizer: Any) -> None:
        strays = self._bind(optimizer)
        unclaimed, matrices = set(map(id, strays)), any(stray.dim() > 1 for stray in strays)
        if matrices or (unclaimed and traced_classes):
            # A model that is only used through its own methods or compiled functions runs no hook,
            # but its optimizer leads to it.
            holders = [
                m
                for m in instances(Module)
                if has_parameters(m) and not unclaimed.isdisjoint(map(id, m.parameters()))
            ]
            for model in outermost(holders):
                self._watch(model)
                self._compiled_classes.update(_class_names(model))
            self._bind(optimizer)
        found = [watcher for watcher, _ in open_watchers() if isinstance(watcher, _FoundWatcher)]
        # One that trains something else, such as the input, still counts the steps.
        if found and not any(watcher.clock.optimizers for watcher in found):
            found[0].clock.optimizers.add(optimizer)

    def _mark_compiled_models(self, error: BaseException | None) -> None:
        """Say which models ran only inside compiled functions, with no optimizer to lead to them."""
        for _, model in open_watchers():
            self._note_compiled_parts(model)
        unwatched = traced_classes - self._compiled_classes
        if not unwatched:
            return
        watched = {id(part) for _, model in open_watchers() for part in model.modules()}
        alive = [module for module in instances(Module) if type(module).__name__ in unwatched]
        models = [module for module in alive if id(module) not in watched and has_parameters(module)]
        names = {type(model).__name__ for model in outermost(models)}
        if not names and not watched and not self.has_found_model:
            # They may be gone by now. With nothing else watched, there is no doubt that they were the model.
            names = unwatched - {type(module).__name__ for module in alive}
        for name in sorted(names):
            hidden_by_compile.mark_model(name)
