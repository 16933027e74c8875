"""Watches one model: counts its steps and passes, and has each part of them recorded."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from re import Pattern
from typing import TYPE_CHECKING, Any

import torch
from msgspec import structs

from easy_debug.adapters import holdings, registry
from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree
from easy_debug.base.errors import warn
from easy_debug.capture.probes import final_weights, hidden_by_compile, watched_models
from easy_debug.capture.probes.calls import Calls
from easy_debug.capture.probes.claims import claims_on
from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.local_gradients import LocalGradients
from easy_debug.capture.probes.loss import record_loss
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.module_sites import ModuleSite, ModuleSites
from easy_debug.capture.probes.optimizer import UpdateRecords
from easy_debug.capture.probes.producers import producers
from easy_debug.capture.probes.step_records import Named, StepRecords
from easy_debug.capture.probes.watcher import Watcher
from easy_debug.capture.recording import lifetime
from easy_debug.capture.recording.recorder import Value
from easy_debug.capture.runtime import autograd, shared_patches
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.clock import Clock, Update, before_any_update
from easy_debug.capture.runtime.guard import guarded
from easy_debug.capture.runtime.updates import callers
from easy_debug.ranks.job import job
from easy_debug.schema.layouts import Layout
from easy_debug.schema.record import Record
from easy_debug.schema.roles import PASS_ROLES, Phases, Role, place

if TYPE_CHECKING:
    from easy_debug.capture.probes.calls_in_graph import Traced

_CALL_CODE = torch.nn.Module._call_impl.__code__


class ModelWatcher(Watcher):
    """It holds the model weakly, and ends when the model does."""

    def __init__(
        self,
        model: torch.nn.Module,
        filters: Filters,
        phases: Phases,
        layouts: Sequence[tuple[Pattern[str], Layout]] = (),
        prefix: str | None = None,
        inside_compiled: bool = False,
    ):
        super().__init__()
        tree = ModelTree(model)
        self.model = weakref.ref(model)
        self.prefix = watched_models.free_prefix(tree) if prefix is None else prefix
        self._class_name = registry.class_name(type(tree.nodes[0].core))
        self._records = records = StepRecords(filters, phases, layouts)
        self.state = state = ModelState(self.prefix, records)
        self._calls = Calls(records, state, lambda: self._paused)
        self._local_gradients = LocalGradients(records, state, self._is_still_on)
        self._updates, self._final = (
            UpdateRecords(records, state),
            final_weights.FinalWeights(records, state, self.model),
        )
        self._is_closed = self._is_rehearsing = self._has_run = self._has_trained = self._has_masters = False

        # Of the step: its passes that train and that evaluate, and for which of the two the state is recorded.
        self._passes, self._backward_passes = {False: 0, True: 0}, 0
        self._state_recorded: set[bool] = set()
        self._being_updated: list[Held] | None = None
        # How many calls of the model are under way: all, those that an adapter told of, and those of `generate`.
        self._depth = self._told = self._generating = 0

        self.sites = ModuleSites(
            self.prefix, self._on_model, self._on_input, self._on_output, self._tap if inside_compiled else None
        )
        self.sites.update(tree)
        self.clock = Clock(self._on_gradients, self._on_updated)
        self._find_optimizers(tree)
        self._attachments = Attachments()
        for listeners, what, action in (
            (shared_patches.model_called, "the model's input", self.on_model_called),
            (shared_patches.model_returned, "the model's output", self._on_model_returned),
            (shared_patches.generation_begins, "the model's state", self.on_generation),
            (shared_patches.generation_ends, "the generated tokens", self._on_generated),
            (shared_patches.backward_begins, "the loss", self._on_backward),
            (before_any_update, "the model's state", self._on_others_update),
            (lifetime.ending, "the end of the run", self._on_end),
        ):
            self._attachments.listen(listeners, what, action)
        self._finalizer = weakref.finalize(model, self._leave_process)
        self._finalizer.atexit = False
        watched_models.add(self)

    def _find_optimizers(self, tree: ModelTree) -> None:
        self.clock.optimizers.update(member for found in tree.optimizers() for member in holdings.members(found))

    def _leave_process(self) -> None:
        """The garbage collector may call this at any point."""
        self._final.model_ended()
        watched_models.discard(self)
        self.clock.close()
        self._attachments.close()

    def close(self) -> None:
        if not self._is_closed:
            guarded("the end of the run", self._on_end, None)
        self._is_closed, self._records.session = True, None
        self._finalizer()
        self.sites.remove()
        self._calls.close()
        self._local_gradients.close()
        super().close()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            self._final.forget()
        self.close()

    def outlived(self) -> None:
        """A part of the model is called, and the model itself is gone."""
        what, cause = (
            f"the parts of a {self._class_name}",
            "the job dropped the watched model, and goes on calling them",
        )
        warn(f"cannot record {what}: {cause}. Keep the model, or watch the parts.")
        lifetime.mark_unrecorded(what, cause)

    def _tree(self) -> ModelTree:
        model = self.model()
        assert model is not None
        return ModelTree(model)

    # Steps

    def _begin_step(self, step: int) -> ModelTree | None:
        self._passes, self._backward_passes, self._state_recorded = {False: 0, True: 0}, 0, set()
        self._has_run = True
        self._calls.begin_step()
        self._records.begin(step)
        self._local_gradients.begin_step()
        if self._records.session is None:
            return None
        producers.begin_step(self, self._records.session.writer.id)
        self.sites.update(tree := self._tree())
        return tree

    def _is_on(self, step: int, is_eval: bool | None = None, is_called: bool = True) -> bool:
        """Whether to record now. The first call in a step begins it."""
        if not self._finalizer.alive and not self._is_closed:
            self.close()
            self.outlived()
        if self._is_closed:
            return False
        tree = None if self._records.is_at(step) else self._begin_step(step)
        if not self._is_still_on():
            return False
        is_eval = self._calls.is_eval if is_eval is None else is_eval
        # The job may still change its weights between a validation and the training that follows.
        if is_eval not in self._state_recorded:
            self._state_recorded.add(is_eval)
            is_incidental = not is_called or (is_eval and self._has_trained)
            self._has_trained |= not is_eval
            guarded("the model's state", self._record_state, tree, is_eval, is_incidental)
        return True

    def _is_still_on(self) -> bool:
        session = self._records.session
        return session is not None and session is lifetime.existing() and not (self._paused or self._is_rehearsing)

    def _record_state(self, tree: ModelTree | None, is_eval: bool, is_incidental: bool) -> None:
        tree, template = tree or self._tree(), self._records.new(Role.PARAM)
        template.is_eval, template.incidental = is_eval, is_incidental
        template.extra = is_incidental and self._has_trained
        self.state.look(tree)
        self._tell_facts()
        self.state.record(tree, template)

    def _tell_facts(self) -> None:
        session = self._records.session
        if session is None:
            return
        facts = structs.replace(
            self.state.facts, data_only=watched_models.are_data_parallel(), step_offset=job.step_offset
        )
        if self._records.roles & PASS_ROLES:
            facts.hidden, facts.unseen = hidden_by_compile.note_hidden_modules(session, self.sites)
        session.say_once(facts)

    def _on_others_update(self) -> None:
        """A model that this step has not called, such as an average of another, has weights all the same."""
        step = self.clock.now()
        if self.clock.follows and not (self._records.is_at(step) and self._state_recorded):
            self._is_on(step, is_eval=True, is_called=False)

    def _on_end(self, error: BaseException | None) -> None:
        # After a failure the device may never answer.
        if error is None and self._final.is_due and self.model() is not None:
            guarded(final_weights.WHAT, self._final.record, self.model())
        self._final.forget()
        if not self._has_run and hidden_by_compile.was_traced(self.sites):
            hidden_by_compile.mark_model(self._class_name)
        elif self._records.session is lifetime.existing():
            self._tell_facts()
        hidden_by_compile.mark_compiled_optimizers(self._class_name, self.clock.optimizers)

    # Forward passes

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

    def _on_model_returned(self, module: torch.nn.Module, output: Any) -> None:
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

    def _begin_pass(self, can_train: bool) -> None:
        begun = registry.current_pass()
        self._is_rehearsing = begun.is_rehearsal
        if begun.is_rehearsal or self.model() is None:
            return
        self.state.note_pass(begun)
        if not self._has_run:  # An engine may have been put around the model since it was watched.
            self._find_optimizers(self._tree())
        is_eval = not can_train and bool(self.clock.optimizers or self.clock.follows)
        step = self.clock.forward(continues=begun.micro_batch > 0)
        self.clock.note_pass(trains=not is_eval)
        has_state = self._records.is_at(step) and is_eval in self._state_recorded
        if not self._is_on(step, is_eval):
            return
        self._calls.begin_pass(self._passes[is_eval], is_eval)
        if has_state:
            template = self._records.new(Role.RNG)
            template.micro, template.is_eval = self._passes[is_eval], is_eval
            template.extra = template.incidental = True
            self.state.record_generators(template)
        self._passes[is_eval] += 1
        for site in self.sites:
            site.calls = {}
        self.state.before_forward()

    def _on_input(self, site: ModuleSite, args: Any, kwargs: Any) -> None:
        if self._is_on(self.clock.now()) and not autograd.is_recomputing():
            self._calls.record_input(site, args, kwargs, is_batch=site.is_root and self._depth == 1)

    def _on_output(self, site: ModuleSite, args: Any, output: Any) -> Record | None:
        ends_pass = False
        if site.is_root and not autograd.is_recomputing():
            self._depth = max(self._depth - 1, 0)
            ends_pass = not self._depth
        if not self._is_on(self.clock.now()):
            return None
        of_gradients = self._calls.record_output(site, output)
        if ends_pass and self.state.after_forward():
            self._tell_facts()
        if ends_pass and torch.is_grad_enabled():
            self._hook_parameters()
        return of_gradients

    def _tap(self, site: ModuleSite, role: Role) -> Callable[..., None]:
        from easy_debug.capture.probes.calls_in_graph import Tap

        return Tap(place(role, site.name), functools.partial(self._on_traced, site, role), role is Role.OUTPUT)

    def _on_traced(self, site: ModuleSite, role: Role, traced: Traced, tensors: dict[str, torch.Tensor]) -> Any:
        """Do what the hooks would have done. The tensors' paths are their keys."""
        self._records.traced = traced.line, traced.autocast
        try:
            with torch.set_grad_enabled(traced.has_gradients):
                if role is Role.INPUT:
                    return self._take_call(site, (), tensors)
                template = self._on_output(site, (), tensors)
        finally:
            self._records.traced = None
        if template is None or not traced.has_gradients:
            return None
        return lambda path, gradient: self._calls.record_gradient(site, template, path, None, gradient)

    def on_generation(self, module: torch.nn.Module) -> None:
        if id(module) in self.sites.names:
            if not (self._generating or self._told or (self._depth and self._calls_under_way())):
                self._begin_pass(can_train=False)
            self._generating += 1

    def _on_generated(self, module: torch.nn.Module, tokens: Any) -> None:
        if id(module) not in self.sites.names or not self._generating:
            return
        self._generating -= 1
        is_wanted = isinstance(tokens, torch.Tensor) and Role.TOKENS in self._records.roles
        if is_wanted and not self._generating and self._is_on(self.clock.now()):
            template = self._records.new(Role.TOKENS)
            template.micro, template.is_eval = self._calls.micro_batch, self._calls.is_eval
            self._records.put(template, Named(self.state.full_name("generate"), [Value("", tokens)]))

    # Backward passes and updates

    def _hook_parameters(self) -> None:
        if Role.LOCAL_GRAD in self._records.roles:
            self._local_gradients.hook(self._tree(), exact=not (self.clock.optimizers or self.clock.follows))

    def _on_backward(self, backward: shared_patches.Backward) -> None:
        step = self.clock.now()
        is_in_step = self._records.is_at(step) and bool(self._state_recorded)
        # No hook has told of a pass that ran inside a compiled function.
        is_unseen = bool(self.clock.optimizers) and hidden_by_compile.was_traced(self.sites)
        if not (self._is_on(step, is_eval=False) if is_unseen else is_in_step and self._is_still_on()):
            return
        if not self._passes[False]:
            self._hook_parameters()
        self._local_gradients.begin_backward()
        if Role.LOSS in self._records.roles and not (backward.is_taken or self.clock.follows):
            backward.is_taken = True
            record_loss(self._records, backward.roots, self._backward_passes)
        self._backward_passes += 1

    def _on_gradients(self, update: Update) -> None:
        self._final.forget()
        if not self._is_on(self.clock.now(), is_eval=False):
            return
        self._tell_facts()
        tree, roles = self._tree(), self._records.roles
        claims = claims_on(update.stepping, {self: tree})
        stretches = claims.stretches[self]
        self._has_masters |= any(stretch.is_master for stretch in stretches.values())
        if Role.GRAD in roles:
            only_held = len(self.clock.optimizers) > 1 or update.part is not None and self._has_masters
            self._updates.gradients(tree, update, stretches, only_held, self._local_gradients.leaves)
        if claims.unclaimed and self is watched_models.first_watcher(update.optimizer):
            self._updates.strays(update, claims.unclaimed)
        if Role.OPTIMIZER in roles and update.is_first:
            self._updates.settings(update)
        if Role.OPTIMIZER_STATE in roles:
            self._updates.moments(update, stretches)
        self._updates.tell_holdings(update, stretches)
        self._being_updated = final_weights.trainable(tree) if Role.RESULT in roles else None

    def _on_updated(self) -> None:
        weights, self._being_updated = self._being_updated, None
        if weights is not None and self._is_still_on():
            self._final.note_update(weights, self._has_masters, self.sites)
