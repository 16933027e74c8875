"""Decides when a script has come far enough: its model is called, and its optimizer is made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.nn import Module

from easy_debug.adapters import holdings
from easy_debug.adapters.model import ModelTree, outermost
from easy_debug.capture.runtime import hooks, shared_patches
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.updates import updates
from easy_debug.capture.unchanged_script.discovery import has_parameters, instances, owner_of
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.reference import matching
from easy_debug.schema.roles import Role


def _is_lazy(model: Module) -> bool:
    return any(map(torch.nn.parameter.is_lazy, model.parameters()))


def _has_optimizer(model: Module) -> bool:
    tree = ModelTree(model)
    held = tree.parameter_ids()
    others = (
        each for optimizer in instances(torch.optim.Optimizer) for each in holdings.held_parameters(optimizer)
    )
    return bool(tree.optimizers()) or any(id(each) in held for each in others)


class Interception:
    def __init__(self, wanted: Sequence[ModelStep], stop: Callable[[list[Module], list[Any]], NoReturn]):
        self._stop = stop
        self._trained = [step for step in wanted if step.has_gradients]
        self._wanted = self._trained or wanted
        self._needs_optimizer = any(step.held[Role.GRAD] for step in wanted)
        self._needs_others = len(wanted) > 1
        self._called: dict[int, Module] = {}
        self._parts: set[int] = set()
        self._attachments = attachments = Attachments()
        attachments.keep(hooks.before_any_module("a model", self._on_call))
        attachments.listen(shared_patches.model_called, "a model", self._on_call)
        attachments.listen(shared_patches.generation_begins, "a model", self._on_call)
        # The last moments at which nothing has been updated.
        attachments.listen(shared_patches.backward_begins, "a model", self.stop_if_called)
        attachments.listen(updates.stepping, "a model", self.stop_if_called)

    def _on_call(self, module: Module, *arguments: Any) -> None:
        if id(module) not in self._parts and has_parameters(module):
            model = owner_of(module)
            self._called[id(model)] = model
            self._parts.update(map(id, model.modules()))
        if id(module) in self._called and self._is_enough(module):
            self.stop_if_called()

    def _is_enough(self, model: Module) -> bool:
        """A model that shares no name with the run's may only prepare the data. One that does, is meant."""
        if (self._trained and not torch.is_grad_enabled()) or _is_lazy(model):
            return False
        is_meant = any(step.model.options.by_value or matching.overlap(step, model) for step in self._wanted)
        return is_meant and (not self._needs_optimizer or _has_optimizer(model))

    def stop_if_called(self, *arguments: Any) -> None:
        if not self._called:
            return
        self._attachments.close()
        models = list(self._called.values())
        if self._needs_others:
            with contextlib.suppress(ReferenceError):
                alive = list(filter(has_parameters, instances(Module)))
                models += [*outermost(alive), *alive]
        self._stop(models, instances(torch.optim.Optimizer))
