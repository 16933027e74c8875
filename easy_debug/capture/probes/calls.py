"""Records the inputs and outputs of a model's modules, and the gradients of those outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from msgspec import structs

from easy_debug.capture.probes.arguments import describe_arguments
from easy_debug.capture.probes.filters import tensors_in
from easy_debug.capture.probes.graph import Point, point_of
from easy_debug.capture.probes.held_step import HeldStep
from easy_debug.capture.probes.keeping import raise_if_asked
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.module_sites import ModuleSite
from easy_debug.capture.probes.output_gradients import hook_gradient
from easy_debug.capture.probes.producers import producers
from easy_debug.capture.probes.step_records import Measured, Named, StepRecords
from easy_debug.capture.recording.drafts import Descent, Value
from easy_debug.capture.runtime import autograd
from easy_debug.capture.runtime.hooks import Hook
from easy_debug.schema.record import WITH_GRADIENTS, WITHOUT_GRADIENTS, Record
from easy_debug.schema.roles import Role, place

_MOST_WITHOUT_GRAPH, _MOST_ELEMENTS_IN_EACH_STEP = 4096, 1 << 23


def _with_descents(values: list[Value], descents: list[Descent]) -> list[Value]:
    return [Value(value.path, value.content, None, descent) for value, descent in zip(values, descents)]


class Calls:
    def __init__(self, records: StepRecords, state: ModelState, held: HeldStep, is_paused: Callable[[], bool]):
        self._records, self._state, self._held, self._is_paused = records, state, held, is_paused
        self._micro_batch, self.is_eval, self._is_generating = 0, False, False
        # The modules that this pass has called.
        self._called: set[str] = set()
        self._outermost: ModuleSite | None = None
        self._gradient_hooks: list[Hook] = []

    def begin_step(self) -> None:
        self._gradient_hooks = []
        self.begin_pass(0, False)

    def begin_pass(self, micro_batch: int, is_eval: bool, is_generating: bool = False) -> None:
        self._micro_batch, self.is_eval, self._is_generating = micro_batch, is_eval, is_generating
        self._called, self._outermost = set(), None

    def record_of_pass(self, role: Role) -> Record:
        record = self._records.new(role)
        record.micro, record.is_eval, record.generating = self._micro_batch, self.is_eval, self._is_generating
        return record

    def close(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def new_record(self, site: ModuleSite, role: Role) -> Record:
        record, module = self.record_of_pass(role), site.module()
        record.call = site.calls[role] = site.calls.get(role, -1) + 1
        record.owner_type = site.type_name
        record.eval_mode = module is not None and not module.training
        record.modal = site.is_modal and role is Role.OUTPUT
        return record

    def _values(self, site: ModuleSite, role: Role, values: list[Value]) -> list[Value]:
        return self._records.admitted(site.name, values, site.kind) if role in self._records.roles else []

    def record_input(self, site: ModuleSite, args: Any, kwargs: Any, depth: int) -> None:
        """`depth` counts the model's calls under way. A job may call its parts, and never the model itself."""
        is_batch = site.is_root and depth == 1
        if self._records.is_auto and not self.is_eval and (is_batch or not (depth or self._outermost)):
            self._outermost = site
            self._hold_input(site, args, kwargs, is_batch)
        if not self._records.is_light:
            self._record_traced_input(site, args, kwargs, is_batch)

    def _input_record(self, site: ModuleSite, args: Any, kwargs: Any, is_batch: bool) -> Record:
        record = self.new_record(site, Role.INPUT)
        record.arguments = None if self._records.traced else describe_arguments(args, kwargs)
        if is_batch:
            record.root = WITH_GRADIENTS if torch.is_grad_enabled() else WITHOUT_GRADIENTS
        return record

    def _hold_input(self, site: ModuleSite, args: Any, kwargs: Any, is_batch: bool) -> None:
        calls, values = dict(site.calls), [*tensors_in(args), *tensors_in(kwargs)]
        record, site.calls = self._input_record(site, args, kwargs, is_batch), calls
        self._held.hold_input(structs.replace(record, name=site.name), values)
        if is_batch and self._records.is_light and Role.INPUT in self._records.roles:
            self._records.put(structs.replace(record, arguments=None), Named(site.name, values, site.kind))

    def _record_traced_input(self, site: ModuleSite, args: Any, kwargs: Any, is_batch: bool) -> None:
        values, leaves = (
            self._values(site, Role.INPUT, [*tensors_in(args), *tensors_in(kwargs)]),
            self._state.leaves,
        )
        self._called.add(site.name)
        own, fixed = leaves.own.get(site.name, []), leaves.fixed.get(site.name, [])
        descents = producers.inputs(site, (value.content for value in values), own, fixed)
        if Role.INPUT in self._records.roles:
            record = self._input_record(site, args, kwargs, is_batch)
            self._records.put(record, Named(site.name, _with_descents(values, descents), site.kind))

    def _measure_output(self, site: ModuleSite, tensors: list[Value], ends_pass: bool) -> None:
        """A large output inside a block waits for its turn. The block's own shows in each step what it passes on."""
        module, records = site.module(), self._records
        eval_mode = not module.training if site.is_modal and module is not None else None
        takes_turns = records.is_light and not (site.has_children or site.is_root or records.visits(site.name))
        measured: list[Measured] = [
            ((site.name, value.path, self.is_eval, eval_mode), value.content, site.kind)
            for value in tensors
            if not (takes_turns and value.content.numel() > _MOST_ELEMENTS_IN_EACH_STEP)
        ]
        if site.is_root or site is self._outermost:
            # What needs no gradient may be a mask or a metric.
            records.measure(Role.OUTPUT, [each for each in measured if each[1].requires_grad], are_results=True)
            measured = [each for each in measured if not each[1].requires_grad]
        records.measure(Role.OUTPUT, measured)
        if site is self._outermost and (ends_pass or not site.is_root):
            self._outermost = None
            self._gradient_hooks += self._held.hold_output(site, tensors)
        raise_if_asked(records)

    def record_output(self, site: ModuleSite, output: Any, ends_pass: bool) -> Record | None:
        """Return the template of the outputs' gradients, if they are wanted."""
        role, tensors = Role.RECOMPUTE if autograd.is_recomputing() else Role.OUTPUT, list(tensors_in(output))
        if self._records.is_auto and role is Role.OUTPUT:
            self._measure_output(site, tensors, ends_pass)
        if self._records.is_light:
            return None
        record = self.new_record(site, role)
        values = self._values(site, role, tensors)
        if role is Role.OUTPUT:
            weights = self._state.leaves.under(site.name, self._called)
            values = _with_descents(values, producers.outputs(site, (value.content for value in values), weights))
        self._records.put(record, Named(site.name, values, site.kind))
        differentiated = _differentiated_call(site, record) if Role.GRAD_OUTPUT in self._records.roles else None
        if differentiated is None:
            return None
        template = structs.replace(differentiated, role=Role.GRAD_OUTPUT)
        self._hook_gradients(site, template, tensors)
        return template

    def _hook_gradients(self, site: ModuleSite, template: Record, outputs: list[Value]) -> None:
        for path, tensor, *_ in self._records.admitted(site.name, outputs, site.kind):
            if tensor.grad_fn is not None:
                take = functools.partial(self.record_gradient, site, template, path, point_of(tensor))
                self._gradient_hooks += hook_gradient(tensor, place(Role.GRAD_OUTPUT, site.name), take)

    def record_gradient(
        self, site: ModuleSite, template: Record, path: str, point: Point | None, gradient: torch.Tensor
    ) -> None:
        if not self._is_paused():
            value = Value(path, gradient, None, producers.gradient(point))
            self._records.put(template, Named(site.name, [value], site.kind))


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
