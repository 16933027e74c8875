"""Level auto: holds what it takes to make a step again, and writes that whole if the step goes wrong."""

from __future__ import annotations

import functools
import shlex
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec import structs

from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree
from easy_debug.adapters.registry import local_part
from easy_debug.base.listeners import Listeners
from easy_debug.base.selection import unpack_numbers
from easy_debug.capture.probes import model_state
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.module_sites import ModuleSite, ModuleSites
from easy_debug.capture.probes.output_gradients import hook_gradient
from easy_debug.capture.probes.step_records import Named, StepRecords, is_large
from easy_debug.capture.recording.drafts import Draft, Value
from easy_debug.capture.recording.failures import warn_once
from easy_debug.capture.recording.recorder import stored_bytes
from easy_debug.capture.runtime.hooks import Hook
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.events import StepKept
from easy_debug.schema.layouts import Layout, Replicated
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place
from easy_debug.tensors.torch_tensors import is_ordinary, refuse_unless_readable, type_leaf

# In bytes: the copies of a step's inputs, the gradients of its outputs, and its buffers.
_MOST_INPUTS, _MOST_GRADIENTS, _MOST_BUFFERS = 48 << 20, 32 << 20, 16 << 20
_MOST_PASSES = 256
_OVERWRITTEN = "the job changed it in place, and it was too large to copy"

# Called with a step that has gone wrong, and a list to which each model adds whether it has written its part.
keeping = Listeners()


class _Tensor(NamedTuple):
    value: Value
    # If it is the job's own tensor and no copy: what shows that it is still as it was.
    version: int | None = None


@dataclass
class _Pass:
    template: Record
    inputs: list[_Tensor]
    generators: dict[str, torch.Tensor]
    eval_modules: tuple[str, ...]
    outputs: Record | None = None
    gradients: list[Value] = field(default_factory=list)


@unobserved
def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


@unobserved
def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


@unobserved
def _parted(joined: torch.Tensor, shapes: list[torch.Size]) -> list[torch.Tensor]:
    return [part.view(shape) for part, shape in zip(joined.split([shape.numel() for shape in shapes]), shapes)]


def _on_host(held: _Tensor) -> _Tensor:
    """The copy has arrived by the time that the gradients are known."""
    tensor = held.value.content
    if held.version != _version(tensor) or not accelerator.holds(tensor):
        return held
    return _Tensor(held.value._replace(content=unobserved(accelerator.start_copy_to_host)(tensor)))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class HeldStep:
    def __init__(self, records: StepRecords, state: ModelState, sites: ModuleSites):
        self._records, self._state, self._sites = records, state, sites
        self.forget()

    def forget(self) -> None:
        self._passes: list[_Pass] = []
        # A forward pass may change buffers. For each device and dtype: their names, shapes, and one copy of all.
        self._buffers: list[tuple[list[str], list[torch.Size], torch.Tensor]] = []
        self._input_bytes = self._gradient_bytes = 0

    @property
    def _is_wanted(self) -> bool:
        session = self._records.session
        return self._records.is_auto and session is not None and not session.has_kept_step

    def hold_buffers(self, tree: ModelTree) -> None:
        kinds: dict[Any, list[Held]] = {}
        room = _MOST_BUFFERS
        for held in sorted(tree.buffers(), key=lambda held: held.tensor.numel()) if self._is_wanted else ():
            tensor = held.tensor
            room -= tensor.numel() * tensor.element_size()
            if room >= 0 and type(tensor) is torch.Tensor and is_ordinary(tensor):
                refuse_unless_readable(tensor)
                kinds.setdefault((tensor.device, tensor.dtype), []).append(held)
        self._buffers = [
            (
                [held.name for held in alike],
                [held.tensor.shape for held in alike],
                _joined([held.tensor for held in alike]),
            )
            for alike in kinds.values()
        ]

    def _hold(self, value: Value) -> _Tensor:
        tensor, layout = local_part(value.content)
        value, size = Value(value.path, tensor.detach(), layout), stored_bytes([value])
        if not is_ordinary(tensor):
            return _Tensor(value)
        if self._input_bytes + size > _MOST_INPUTS:
            return _Tensor(value, _version(tensor))
        self._input_bytes += size
        refuse_unless_readable(tensor)
        return _Tensor(value._replace(content=_copied(tensor)))

    def hold_input(self, template: Record, values: list[Value]) -> None:
        if not self._is_wanted:
            return
        # The job is done with the last pass's large inputs, and they would stay on its device for our sake alone.
        for last in self._passes[-1:]:
            last.inputs = list(map(_on_host, last.inputs))
        self._passes = self._passes[1 - _MOST_PASSES :]
        in_eval_mode = tuple([site.name for site in self._sites if not getattr(site.module(), "training", True)])
        inputs = unobserved(self._hold_all)(values)
        self._passes.append(_Pass(template, inputs, model_state.generators(), in_eval_mode))

    def _hold_all(self, values: list[Value]) -> list[_Tensor]:
        return list(map(self._hold, values))

    def hold_output(self, site: ModuleSite, values: list[Value]) -> list[Hook]:
        """The loss may be made outside the model, so only the gradients of its outputs can start a backward pass."""
        if not self._passes or not self._is_wanted:
            return []
        current, hooks = self._passes[-1], []
        leaves = [type_leaf(value.path, value.content, None) for value in values if not value.content.is_nested]
        current.outputs = structs.replace(
            current.template, role=Role.OUTPUT, root=None, arguments=None, leaves=leaves
        )
        for path, tensor, *_ in values:
            if tensor.grad_fn is not None:
                take = functools.partial(self._hold_gradient, site, current.gradients, path)
                hooks += hook_gradient(tensor, place(Role.GRAD_OUTPUT, site.name), take)
        return hooks

    def _hold_gradient(self, site: ModuleSite, gradients: list[Value], path: str, gradient: torch.Tensor) -> None:
        size = stored_bytes([Value(path, gradient)])
        if self._gradient_bytes + size <= _MOST_GRADIENTS:
            self._gradient_bytes += size
            gradients.append(Value(path, unobserved(torch.Tensor.detach)(gradient)))
        self._records.measure(Role.GRAD_OUTPUT, [((site.name, path, False, None), gradient, site.kind)])

    def _write(self, template: Record, named: Named, level: Level = Level.TENSOR, gap: str | None = None) -> None:
        """No filter applies, since a replay needs all of it."""
        assert self._records.session is not None
        record = structs.replace(template, name=named.name, layout=named.layout, level=level, gap=gap, leaves=[])
        record.kept = record.extra = True
        recorder = self._records.session.recorder
        recorder.put(recorder.capture(record, named.values))

    def _is_left_to_replica(self, layout: Layout | None) -> bool:
        session = self._records.session
        if not isinstance(layout, Replicated) or layout.group is None or session is None:
            return False
        return session.me.rank != min(unpack_numbers(layout.group))

    def _write_state(self, tree: ModelTree) -> None:
        state, template, weights = self._state, self._records.new(Role.PARAM), tree.parameters()
        is_shared_out = is_large(weights)
        for held in weights:
            named = state.named(held.name, [Value("", held.tensor)], state.layout_of(held))
            level = Level.FINGERPRINT if is_shared_out and self._is_left_to_replica(named.layout) else Level.TENSOR
            self._write(structs.replace(template, frozen=model_state.is_frozen(held)), named, level)
        earlier = {
            name: part
            for names, shapes, joined in self._buffers
            for name, part in zip(names, _parted(joined, shapes))
        }
        for held in tree.buffers():
            named = state.named(held.name, [Value("", earlier.get(held.name, held.tensor))], state.layout_of(held))
            self._write(structs.replace(template, role=Role.BUFFER), named)

    def _write_pass(self, each: _Pass) -> None:
        template, name = each.template, each.template.name
        generators = [Value(device, state) for device, state in each.generators.items()]
        of_generators = structs.replace(template, role=Role.RNG, root=None, arguments=None)
        self._write(of_generators, Named(self._state.full_name("rng"), generators))
        is_changed = any(held.version not in (None, _version(held.value.content)) for held in each.inputs)
        template = structs.replace(template, eval_modules=each.eval_modules)
        self._write(
            template, Named(name, [held.value for held in each.inputs]), gap=_OVERWRITTEN if is_changed else None
        )
        if each.outputs is not None and self._records.session is not None:
            self._records.session.recorder.put(
                Draft(structs.replace(each.outputs, kept=True, extra=True, level=Level.STATS))
            )
            for gradient in each.gradients:
                self._write(structs.replace(each.outputs, role=Role.GRAD_OUTPUT), Named(name, [gradient]))

    def write(self, tree: ModelTree) -> bool:
        """Call it before an optimizer has changed the weights. Return False if no call of the model was seen."""
        passes = self._passes
        if passes:
            self._write_state(tree)
        for each in passes:
            self._write_pass(each)
        self.forget()
        return bool(passes)


def keep_if_wrong(records: StepRecords, roles: set[Role]) -> None:
    """Write the step of all models, once in a run, if a tensor of these roles is not finite. This waits for a device."""
    session, step = records.session, records.step
    if session is None or step is None or session.has_kept_step:
        return
    if roles.isdisjoint(wrong := session.norms.not_finite()):
        return
    session.has_kept_step, written = True, list[bool]()
    session.writer.spare(step)
    keeping.call(step, written)
    session.recorder.flush()
    if any(written):
        session.recorder.event(StepKept(step, sorted(wrong)))
    kept = ", and was kept for a replay" if any(written) else ""
    warn_once(
        ("kept", session.writer.id),
        f"step {step} is not finite{kept}. Next: easy-debug check {shlex.quote(session.run_folder)}",
    )
