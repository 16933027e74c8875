"""Watches one model: its state at each step, each call of its modules, and its gradients."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable, Sequence
from re import Pattern
from typing import Any

import torch
from msgspec import structs

from easy_debug.adapters import registry
from easy_debug.adapters.model import ModelTree
from easy_debug.base.errors import warn
from easy_debug.capture.probes import hidden_by_compile, watched_models
from easy_debug.capture.probes import optimizer as optimizers
from easy_debug.capture.probes.filters import Filters, tensors_in
from easy_debug.capture.probes.model_state import ModelState, Named
from easy_debug.capture.probes.module_sites import ModuleSite, ModuleSites
from easy_debug.capture.probes.output_gradients import hook_gradient
from easy_debug.capture.probes.watcher import Watcher, raise_if_harmful
from easy_debug.capture.recording import environment, lifetime
from easy_debug.capture.recording.recorder import Value
from easy_debug.capture.recording.session import Session
from easy_debug.capture.runtime import autograd, shared_patches
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.clock import Clock
from easy_debug.capture.runtime.guard import guarded
from easy_debug.capture.runtime.hooks import Hook
from easy_debug.capture.runtime.updates import plain_optimizer, updates
from easy_debug.schema.layouts import Axis, Layout, Replicated
from easy_debug.schema.levels import Level
from easy_debug.schema.record import WITH_GRADIENTS, WITHOUT_GRADIENTS, Record
from easy_debug.schema.roles import PASS_ROLES, Role, place

_MOST_WITHOUT_GRAPH = 4096


class ModelWatcher(Watcher):
    """It holds the model weakly, and ends when the model does."""

    def __init__(
        self,
        model: torch.nn.Module,
        filters: Filters,
        roles: frozenset[Role],
        layouts: Sequence[tuple[Pattern[str], Layout]] = (),
        prefix: str | None = None,
    ):
        super().__init__()
        tree = ModelTree(model)
        self.model = weakref.ref(model)
        self.prefix = watched_models.free_prefix(tree) if prefix is None else prefix
        self._class_name = registry.class_name(type(tree.nodes[0].core))
        self._filters, self._roles, self._layouts = filters, roles, layouts
        self._state = ModelState(self.prefix, filters.ranks.text if filters.ranks else None)
        self._is_closed = self._is_rehearsing = self._has_run = self._has_trained = False

        # Of the step: where its records go, if it is wanted, and how many passes it has had.
        self._step: int | None = None
        self._session: Session | None = None
        self._level = Level.TENSOR
        self._passes = {False: 0, True: 0}
        # For which of training and evaluation the state has been recorded.
        self._state_recorded: set[bool] = set()
        self._gradient_hooks: list[Hook] = []
        # Of the pass.
        self._micro_batch, self._is_eval = 0, False

        self._sites = ModuleSites(self.prefix, self._on_model, self._on_input, self._on_output)
        self._sites.update(tree)
        self.clock = Clock(self._on_gradients)
        self.clock.optimizers.update(map(plain_optimizer, tree.optimizers()))
        self._attachments = Attachments()
        self._attachments.listen(shared_patches.model_called, "the model's input", self.on_model_called)
        self._attachments.listen(shared_patches.model_returned, "the model's output", self._on_model_returned)
        self._attachments.listen(lifetime.ending, "the end of the run", self._mark_what_compiling_hid)
        self._finalizer = weakref.finalize(model, self._leave_process)
        self._finalizer.atexit = False
        watched_models.add(self)

    def _leave_process(self) -> None:
        """The garbage collector may call this at any point, so it writes nothing."""
        watched_models.discard(self)
        self.clock.close()
        self._attachments.close()

    def close(self) -> None:
        if not self._is_closed:
            guarded("the end of the run", self._mark_what_compiling_hid)
        self._is_closed, self._session = True, None
        self._finalizer()
        self._sites.remove()
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()
        super().close()

    def outlived(self) -> None:
        """A part of the model is called, and the model itself is gone."""
        what, cause = (
            f"the parts of a {self._class_name}",
            "the job dropped the watched model, and goes on calling them",
        )
        warn(f"cannot record {what}: {cause}. Keep the model, or watch the parts.")
        lifetime.mark_unrecorded(what, cause)

    # Steps

    def _begin_step(self, step: int) -> None:
        self._step, self._session = step, None
        self._micro_batch, self._is_eval = 0, False
        self._passes, self._state_recorded, self._gradient_hooks = {False: 0, True: 0}, set(), []
        self._has_run = True
        session = None if self._is_closed else self._filters.open(step)
        model = self.model()
        if session is not None and model is not None:
            self._level = self._filters.level or session.settings.level
            self._sites.update(ModelTree(model))
            self._session = session

    def _is_on(self, step: int, is_eval: bool | None = None) -> bool:
        """Whether to record now. The first call in a step begins it."""
        if not self._finalizer.alive and not self._is_closed:
            self.close()
            self.outlived()
        if step != self._step or (self._session is not None and self._session is not lifetime.existing()):
            self._begin_step(step)
        if self._session is None or self._paused or self._is_rehearsing:
            return False
        is_eval = self._is_eval if is_eval is None else is_eval
        # The job may still change its weights between a validation and the training that follows.
        if is_eval not in self._state_recorded and not (is_eval and self._has_trained):
            self._state_recorded.add(is_eval)
            self._has_trained |= not is_eval
            guarded("the model's state", self._record_state, is_eval)
        return True

    # Records

    def _new_record(self, role: Role) -> Record:
        """Return a record of this step and the user's present line, with no name yet."""
        assert self._session is not None and self._step is not None
        label, variant = self._session.source(environment.user_frame(sys._getframe(1)))
        return Record(
            step=self._step, role=role, name="", source=label, source_variant=variant, level=self._level, leaves=[]
        )

    def _put(self, template: Record, named: Named) -> None:
        session, wants, role = self._session, self._filters.wants, template.role
        names, kind = (named.name,), named.kind
        values = [
            value
            for value in named.values
            if wants(names, value.path, kind, getattr(value.content, "dtype", None))
        ]
        if not values or session is None:
            return
        layout = next((layout for pattern, layout in self._layouts if pattern.search(named.name)), named.layout)
        record = structs.replace(template, name=named.name, layout=layout, leaves=[])
        # Activations are compared across ranks, and so need a digest, only if they are the batch or were declared.
        exact = role not in PASS_ROLES or record.is_model_input or layout is not None
        draft = session.recorder.capture(record, values, exact)
        raises = self._filters.raises and _stops_job(role)
        session.recorder.put(draft, now=raises)
        if raises:
            raise_if_harmful(record, session.me.rank)

    def _put_all(self, template: Record, all_named: Iterable[Named]) -> None:
        for named in all_named:
            self._put(template, named)

    def _tree(self) -> ModelTree:
        model = self.model()
        assert model is not None
        return ModelTree(model)

    def _record_state(self, is_eval: bool) -> None:
        tree, state = self._tree(), self._state
        state.look(tree)
        self._tell_facts()
        template = structs.replace(self._new_record(Role.PARAM), is_eval=is_eval)
        if Role.PARAM in self._roles:
            self._put_all(template, state.named(tree, tree.parameters()))
        if Role.BUFFER in self._roles:
            self._put_all(structs.replace(template, role=Role.BUFFER), state.named(tree, tree.buffers()))
        if Role.RNG in self._roles:
            self._put(structs.replace(template, role=Role.RNG), state.generators())

    def _tell_facts(self) -> None:
        if self._session is None:
            return
        # The writer numbers the event that it is given, so it gets a copy.
        self._session.say_once(structs.replace(self._state.facts))
        if self._roles & PASS_ROLES:
            hidden_by_compile.note_hidden_modules(self._session, self._sites)

    def _mark_what_compiling_hid(self) -> None:
        if not self._has_run and hidden_by_compile.was_traced(self._sites):
            hidden_by_compile.mark_model(self._class_name)
        elif self._session is lifetime.existing():
            self._tell_facts()
        hidden_by_compile.mark_compiled_optimizers(self._class_name, self.clock.optimizers)

    # Forward passes

    def catch_up(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Take a call that began before our hooks were there. Those of a module that it wraps will still run."""
        self._take_call(self._sites.of(module), args, kwargs)

    def on_model_called(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """Take a call that an adapter tells of. No hook runs for it."""
        self._take_call(self._sites.wrapped_by(module), args, kwargs)

    def _take_call(self, site: ModuleSite | None, args: Any, kwargs: Any) -> None:
        if site is None:
            return
        if site.is_root:
            self._on_model(site, args, kwargs)
        self._on_input(site, args, kwargs)

    def _on_model_returned(self, module: torch.nn.Module, output: Any) -> None:
        if site := self._sites.wrapped_by(module):
            self._on_output(site, (), output)

    def _on_model(self, site: ModuleSite, args: Any, kwargs: Any) -> None:
        if autograd.is_recomputing():
            return
        begun = registry.current_pass()
        self._is_rehearsing = begun.is_rehearsal
        if begun.is_rehearsal:
            return
        self._state.note_pass(begun)
        module: Any = site.module()
        trains_elsewhere = bool(self.clock.optimizers or self.clock.follows)
        is_eval = trains_elsewhere and not (torch.is_grad_enabled() or module.training)
        if self._is_on(self.clock.forward(continues=begun.micro_batch > 0), is_eval):
            self._micro_batch, self._is_eval = self._passes[is_eval], is_eval
            self._passes[is_eval] += 1
            for other in self._sites:
                other.calls = {}
            self._state.before_forward()

    def _call_record(self, site: ModuleSite, role: Role) -> Record:
        record = self._new_record(role)
        record.call = site.calls[role] = site.calls.get(role, -1) + 1
        record.micro, record.is_eval, record.owner_type = self._micro_batch, self._is_eval, site.type_name
        record.arithmetic = environment.coarse_arithmetic()
        return record

    def _on_input(self, site: ModuleSite, args: Any, kwargs: Any) -> None:
        if not self._is_on(self.clock.now()) or Role.INPUT not in self._roles or autograd.is_recomputing():
            return
        record = self._call_record(site, Role.INPUT)
        if site.is_root:
            record.root = WITH_GRADIENTS if torch.is_grad_enabled() else WITHOUT_GRADIENTS
        self._put(record, Named(site.name, [*tensors_in(args), *tensors_in(kwargs)], site.kind))

    def _on_output(self, site: ModuleSite, args: Any, output: Any) -> None:
        if not self._is_on(self.clock.now()):
            return
        role = Role.RECOMPUTE if autograd.is_recomputing() else Role.OUTPUT
        record, tensors = self._call_record(site, role), list(tensors_in(output))
        if role in self._roles:
            self._put(record, Named(site.name, tensors, site.kind))
        if site.is_root and role is Role.OUTPUT and self._state.after_forward():
            self._tell_facts()
        differentiated = _differentiated_call(site, record) if Role.GRAD_OUTPUT in self._roles else None
        if differentiated is not None:
            self._hook_gradients(site, structs.replace(differentiated, role=Role.GRAD_OUTPUT), tensors)

    # Backward passes and updates

    def _hook_gradients(self, site: ModuleSite, template: Record, outputs: list[Value]) -> None:
        for path, tensor, _ in outputs:
            if tensor.grad_fn is not None and self._filters.wants((site.name,), path, site.kind, tensor.dtype):
                take = functools.partial(self._on_output_gradient, site, template, path)
                self._gradient_hooks += hook_gradient(tensor, place(Role.GRAD_OUTPUT, site.name), take)

    def _on_output_gradient(self, site: ModuleSite, template: Record, path: str, gradient: torch.Tensor) -> None:
        if not self._paused:
            self._put(template, Named(site.name, [Value(path, gradient)], site.kind))

    def _on_gradients(self, optimizer: Any, skipped: bool) -> None:
        if not self._is_on(self.clock.now()):
            return
        self._tell_facts()
        template = structs.replace(self._new_record(Role.GRAD), skipped=skipped)
        if Role.GRAD in self._roles:
            tree = self._tree()
            gradients = optimizers.gradients(tree, optimizer, one_of_several=len(self.clock.optimizers) > 1)
            self._put_all(template, self._state.named(tree, gradients))
        self._record_strays(template, optimizer)
        if Role.OPTIMIZER in self._roles:
            group = self._state.facts.groups.get(Axis.DATA)
            layout = None if group is None else Replicated(group=group)
            template = structs.replace(
                template, role=Role.OPTIMIZER, skipped=False, owner_type=type(optimizer).__name__
            )
            self._put(
                template,
                Named(self._state.full_name("optimizer"), list(optimizers.settings(optimizer)), None, layout),
            )

    def _record_strays(self, template: Record, optimizer: Any) -> None:
        if self._session is None or self is not optimizers.first_watcher(optimizer):
            return
        for role, named in optimizers.outside_models(optimizer, self._session):
            if role in self._roles:
                self._put(structs.replace(template, role=role), named)


def _stops_job(role: Role) -> bool:
    """Whether `on_nonfinite="raise"` applies. Under a loss scaler, gradients overflow by design."""
    return role.traits.must_be_finite and not (role.traits.gradient and updates.loss_is_scaled)


def _differentiated_call(site: ModuleSite, record: Record) -> Record | None:
    """Return the record of the call that this output's gradient belongs to, if it will get one."""
    if record.role is Role.RECOMPUTE:
        # Only a reentrant checkpoint differentiates the second pass. Its node was made just before the first.
        node = autograd.node_number(autograd.current_node())
        first = next((at for at, (number, _) in enumerate(site.without_graph) if number > node), None)
        return None if first is None else site.without_graph.pop(first)[1]
    if not torch.is_grad_enabled() and not record.is_eval and len(site.without_graph) < _MOST_WITHOUT_GRAPH:
        site.without_graph.append((autograd.next_node_number(), record))
    return record
