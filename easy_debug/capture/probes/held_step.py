"""Level auto: holds what it takes to make the present step again."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec import structs

from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree
from easy_debug.adapters.registry import local_part
from easy_debug.capture.probes import model_state
from easy_debug.capture.probes.module_sites import ModuleSite, ModuleSites
from easy_debug.capture.probes.output_gradients import hook_gradient
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.capture.recording import environment
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.recording.recorder import stored_bytes
from easy_debug.capture.runtime.hooks import Hook
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place
from easy_debug.tensors.torch_tensors import is_ordinary, is_readable, refuse_unless_readable, type_leaf

# In bytes: the copies of a step's inputs, the gradients of its outputs, its buffers, and the inputs of earlier calls.
_MOST_INPUTS, _MOST_GRADIENTS, _MOST_BUFFERS, _MOST_EARLIER = 48 << 20, 32 << 20, 16 << 20, 1 << 30
_MOST_PASSES = 256


class HeldTensor(NamedTuple):
    value: Value
    # If it is the job's own tensor and no copy: what shows that it is still as it was.
    version: int | None = None

    @property
    def is_intact(self) -> bool:
        tensor = self.value.content
        return self.version is None or (self.version == _version(tensor) and is_readable(tensor))


@dataclass
class HeldPass:
    template: Record
    inputs: list[HeldTensor]
    generators: dict[str, torch.Tensor]
    eval_modules: tuple[str, ...]
    size: int
    outputs: Record | None = None
    gradients: list[Value] = field(default_factory=list)
    # The types of the gradients that were too large to hold.
    lost_gradients: list[Leaf] = field(default_factory=list)
    has_looked_inside: bool = False


@unobserved
def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """An op on a subclass that is hidden from its own dispatch ends the process."""
    return unobserved(torch.Tensor.detach)(tensor) if is_ordinary(tensor) else tensor


@unobserved
def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


@unobserved
def _parted(joined: torch.Tensor, shapes: list[torch.Size]) -> list[torch.Tensor]:
    return [part.view(shape) for part, shape in zip(joined.split([shape.numel() for shape in shapes]), shapes)]


def _on_host(held: HeldTensor) -> HeldTensor:
    """The copy has arrived by the time that the gradients are known."""
    tensor = held.value.content
    if held.version is None or not (held.is_intact and accelerator.holds(tensor)):
        return held
    return HeldTensor(held.value._replace(content=unobserved(accelerator.start_copy_to_host)(tensor)))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class HeldStep:
    def __init__(self, records: StepRecords, sites: ModuleSites):
        self._records, self._sites = records, sites
        self.forget()

    def forget(self) -> None:
        self.passes: list[HeldPass] = []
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

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return those that are held, as the step began with them."""
        return {
            name: part
            for names, shapes, joined in self._buffers
            for name, part in zip(names, _parted(joined, shapes))
        }

    def _hold(self, value: Value) -> HeldTensor:
        tensor, layout = local_part(value.content)
        value, size = Value(value.path, _detached(tensor), layout), stored_bytes([value])
        if not is_ordinary(tensor):
            return HeldTensor(value)
        if self._input_bytes + size > _MOST_INPUTS:
            return HeldTensor(value, _version(tensor))
        self._input_bytes += size
        refuse_unless_readable(tensor)
        return HeldTensor(value._replace(content=_copied(tensor)))

    def hold_input(self, template: Record, values: list[Value]) -> None:
        if not self._is_wanted:
            return
        while len(self.passes) >= _MOST_PASSES or sum([each.size for each in self.passes]) > _MOST_EARLIER:
            # The hooks on its outputs may outlive it.
            self.passes.pop(0).inputs = []
        # The job is done with the last pass's large inputs, and they would stay on its device for our sake alone.
        for last in self.passes[-1:]:
            last.inputs = list(map(_on_host, last.inputs))
        in_eval_mode = tuple([site.name for site in self._sites if not getattr(site.module(), "training", True)])
        inputs = list(map(self._hold, values))
        self.passes.append(
            HeldPass(template, inputs, model_state.generators(), in_eval_mode, stored_bytes(values))
        )

    def note_autocast(self) -> None:
        """A framework may enter autocast between the call that it tells of and the model's first module."""
        for each in self.passes[-1:]:
            if not (each.has_looked_inside or each.outputs):
                each.has_looked_inside = True
                each.template.arithmetic = each.template.arithmetic or environment.numeric_settings().autocast

    def hold_output(self, site: ModuleSite, values: list[Value]) -> list[Hook]:
        """The loss may be made outside the model, so only the gradients of its outputs can start a backward pass."""
        if not self.passes or not self._is_wanted:
            return []
        current, hooks = self.passes[-1], []
        leaves = [type_leaf(value.path, value.content, None) for value in values if not value.content.is_nested]
        current.outputs = structs.replace(
            current.template, role=Role.OUTPUT, root=None, arguments=None, leaves=leaves
        )
        for path, tensor, *_ in values:
            if tensor.grad_fn is not None:
                take = functools.partial(self._hold_gradient, site, current, path)
                hooks += hook_gradient(tensor, place(Role.GRAD_OUTPUT, site.name), take)
        return hooks

    def _hold_gradient(self, site: ModuleSite, held: HeldPass, path: str, gradient: torch.Tensor) -> None:
        size = stored_bytes([Value(path, gradient)])
        if self._gradient_bytes + size <= _MOST_GRADIENTS:
            self._gradient_bytes += size
            held.gradients.append(Value(path, _detached(gradient)))
        else:
            held.lost_gradients.append(type_leaf(path, gradient, None))
        self._records.measure(Role.GRAD_OUTPUT, [((site.name, path, False, None), gradient, site.kind)])
