"""Records the weights of models that the script has made and never called, such as an average of another."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from torch.nn import Module

from easy_debug.adapters import registry
from easy_debug.adapters.model import ModelTree, outermost
from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.capture.probes.watched_models import open_watchers
from easy_debug.capture.runtime import hooks
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.clock import before_any_update
from easy_debug.ranks.job import job
from easy_debug.schema.roles import Phases, Role


class IdleModels:
    def __init__(self, phases: Phases, attachments: Attachments):
        # All modules with a parameter or a child, in the order in which they were made.
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._has_new = self._has_collected = False
        self._states: list[tuple[weakref.ref[Module], ModelState]] = []
        self._records = StepRecords(Filters(), Phases(phases.roles & {Role.PARAM}, phases.are_named))
        for hook in hooks.on_any_registration("a model", self._note):
            attachments.keep(hook)
        # A copy, or a model from a pickle, registers nothing.
        attachments.observe(Module, "__setstate__", after=lambda result, module, state: self._note(module))
        if self._records.roles:
            attachments.listen(before_any_update, "the weights of a model that is not called", self._record)

    def _note(self, module: Module, *_: Any) -> None:
        self._has_new |= id(module) not in self._modules
        self._modules[id(module)] = module

    def unwatched(self) -> list[Module]:
        """Return the outermost modules that have weights of their own, and no part in a watched model."""
        watched = [part for _, model in open_watchers() for part in model.modules()]
        taken = set(map(id, watched)) | {id(each) for part in watched for _, each in part._parameters.items()}
        candidates = [module for module in list(self._modules.values()) if id(module) not in taken]
        whole = [
            module
            for module in candidates
            if "_modules" in vars(module)
            and (parameters := list(module.parameters()))
            and not any(id(each) in taken or each.is_meta for each in parameters)
        ]
        return outermost(whole)

    def _look_again(self) -> None:
        known = {id(model()): state for model, state in self._states}
        if not self._has_collected and gc.isenabled() and self.unwatched():
            # A model that the start-up dropped may live on in a cycle, for longer on one rank than on another.
            self._has_collected = True
            gc.collect()
        models = self.unwatched()
        self._states = [(weakref.ref(model), known[id(model)]) for model in models if id(model) in known]
        for model in models:
            if id(model) not in known:
                self._states.append((weakref.ref(model), ModelState(self._free_prefix(model), self._records)))

    def _free_prefix(self, model: Module) -> str:
        name = f"idle.{registry.class_name(type(ModelTree(model).nodes[0].core))}"
        taken = {state.prefix for _, state in self._states}
        prefixes = (name, *(f"{name}{number}" for number in range(2, len(taken) + 2)))
        return next(prefix for prefix in prefixes if prefix not in taken)

    def _record(self) -> None:
        if self._records.is_at(job.step):
            return
        self._records.begin(job.step)
        if self._records.session is None:
            return
        if self._has_new or self._states:
            self._has_new = False
            self._look_again()
        for reference, state in self._states:
            if (model := reference()) is not None:
                tree, template = ModelTree(model), self._records.new(Role.PARAM)
                template.is_eval = template.incidental = True
                template.module = state.prefix
                state.look(tree)
                state.record(tree, template)
