"""A watched model's forward passes: where each begins and ends, however the job calls the model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from easy_debug.adapters import registry
from easy_debug.capture.probes import model_state
from easy_debug.capture.probes.module_sites import ModuleSite, ModuleSites
from easy_debug.capture.probes.step_records import Named
from easy_debug.capture.probes.watched_step import WatchedStep
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.runtime import autograd
from easy_debug.capture.runtime.updates import callers
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place

if TYPE_CHECKING:
    from easy_debug.capture.probes.calls_in_graph import Traced

_CALL_CODE = torch.nn.Module._call_impl.__code__


class Passes:
    """`make_step` gets the sites, whose hooks lead here."""

    def __init__(self, prefix: str, inside_compiled: bool, make_step: Callable[[ModuleSites], WatchedStep]):
        self.sites = ModuleSites(
            prefix, self._on_model, self._on_input, self._on_output, self._tap if inside_compiled else None
        )
        self.step = make_step(self.sites)
        # How many calls of the model are under way: all, those that an adapter told of, and those of `generate`.
        self._depth = self._told = self._generating = 0
        # Their states when `generate` was called.
        self._generators: dict[str, torch.Tensor] = {}

    def catch_up(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Take a call that began before our hooks were there. Those of a module that it wraps will still run."""
        self._take_call(self.sites.of(module), args, kwargs)

    def on_model_called(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Take a call that an adapter tells of. No hook runs for it."""
        if site := self.sites.wrapped_by(module):
            self._take_call(site, args, kwargs)
            self._told += site.is_root

    def _take_call(self, site: ModuleSite | None, args: Any, kwargs: Any) -> None:
        if site is None:
            return
        if site.is_root:
            self._on_model(site, args, kwargs)
        self._on_input(site, args, kwargs)

    def on_model_returned(self, module: torch.nn.Module, output: Any) -> None:
        if site := self.sites.wrapped_by(module):
            self._told = max(self._told - site.is_root, 0)
            self._on_output(site, (), output)

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    def _calls_under_way(self) -> int:
        """Count the model's calls on the stack."""
        modules = (frame.f_locals["self"] for frame in callers() if frame.f_code is _CALL_CODE)
        return sum(site.is_root for site in map(self.sites.of, modules) if site)

    def _on_model(self, site: ModuleSite, args: Any, kwargs: Any) -> None:
        if autograd.is_recomputing():
            return
        module: Any = site.module()
        # A call that raised is still counted, so the stack has the last word.
        if self._depth and (self._told or self._calls_under_way() > 1):
            self._depth += 1
            return
        self._depth = 1
        if not self._generating:
            self._begin_pass(can_train=torch.is_grad_enabled() or module.training)

    def _begin_pass(self, can_train: bool, generates: bool = False) -> None:
        begun = registry.current_pass()
        self.step.is_rehearsing = begun.is_rehearsal
        if begun.is_rehearsal or self.step.model() is None:
            return
        self.step.state.note_pass(begun)
        if not self.step.has_run:  # An engine may have been put around the model since it was watched.
            self.step.find_optimizers(self.step.tree())
        is_eval = not can_train and bool(self.step.clock.optimizers or self.step.clock.follows)
        step = self.step.clock.forward(continues=begun.micro_batch > 0)
        self.step.clock.note_pass(trains=not is_eval)
        has_state = self.step.records.is_at(step) and is_eval in self.step.state_recorded
        if not self.step.is_on(step, is_eval):
            return
        kind = is_eval, is_eval and generates
        self.step.calls.begin_pass(self.step.passes[kind], *kind)
        self.step.passes[kind] += 1
        # A light step has them only for what `generate` draws.
        if generates if self.step.records.is_light else has_state:
            template = self.step.calls.record_of_pass(Role.RNG)
            template.extra = template.incidental = True
            self.step.state.record_generators(template)
        for site in self.sites:
            site.calls = {}
        self.step.state.before_forward()

    def _on_input(self, site: ModuleSite, args: Any, kwargs: Any) -> None:
        if self._depth and self.step.records.is_light and not site.is_root:
            return
        if self.step.is_on(self.step.clock.now()) and not autograd.is_recomputing():
            self.step.calls.record_input(site, args, kwargs, self._depth)

    def _on_output(self, site: ModuleSite, args: Any, output: Any) -> Record | None:
        ends_pass = False
        if site.is_root and not autograd.is_recomputing():
            self._depth = max(self._depth - 1, 0)
            ends_pass = not self._depth
        if not self.step.is_on(self.step.clock.now()):
            return None
        if self._told and not site.is_root:
            self.step.held.note_autocast()
        of_gradients = self.step.calls.record_output(site, output, ends_pass)
        if ends_pass and self.step.state.after_forward():
            self.step.tell_facts()
        if ends_pass and torch.is_grad_enabled():
            self.step.hook_parameters()
        if ends_pass:
            self.step.after_pass()
        return of_gradients

    def _tap(self, site: ModuleSite, role: Role) -> Callable[..., None]:
        from easy_debug.capture.probes.calls_in_graph import Tap

        return Tap(place(role, site.name), functools.partial(self._on_traced, site, role), role is Role.OUTPUT)

    def _on_traced(self, site: ModuleSite, role: Role, traced: Traced, tensors: dict[str, torch.Tensor]) -> Any:
        """Do what the hooks would have done. The tensors' paths are their keys."""
        self.step.records.traced = traced.line, traced.autocast
        try:
            with torch.set_grad_enabled(traced.has_gradients):
                if role is Role.INPUT:
                    return self._take_call(site, (), tensors)
                template = self._on_output(site, (), tensors)
        finally:
            self.step.records.traced = None
        if template is None or not traced.has_gradients:
            return None
        return lambda path, gradient: self.step.calls.record_gradient(site, template, path, None, gradient)

    def on_generation(self, module: torch.nn.Module) -> None:
        if id(module) in self.sites.names:
            if not (self._generating or self._told or (self._depth and self._calls_under_way())):
                self._begin_pass(can_train=False, generates=True)
                self._generators = model_state.generators() if self.step.is_still_on() else {}
            self._generating += 1

    def on_generated(self, module: torch.nn.Module, tokens: Any) -> None:
        if id(module) not in self.sites.names or not self._generating:
            return
        self._generating -= 1
        is_wanted = isinstance(tokens, torch.Tensor) and Role.TOKENS in self.step.records.roles
        if is_wanted and not self._generating and self.step.is_on(self.step.clock.now()):
            template = self.step.calls.record_of_pass(Role.TOKENS)
            template.sampled = bool(model_state.changed(self._generators))
            self.step.records.put(template, Named(self.step.state.full_name("generate"), [Value("", tokens)]))
