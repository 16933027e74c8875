"""Records each parameter's gradient as a backward pass makes it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from msgspec import structs

from easy_debug.adapters import registry
from easy_debug.adapters.interface import Held, Sink
from easy_debug.adapters.model import ModelTree
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.producers import producers
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.runtime import hooks
from easy_debug.capture.runtime.updates import updates
from easy_debug.schema.layouts import Layout, MeshShard, Placement
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place


class _Part(NamedTuple):
    """A sink without its tensor, which its own hook must not keep alive."""

    name: str
    cut: slice | None
    shape: tuple[int, ...]
    layout: Layout | None


def _as_terms(layout: Layout | None) -> Layout | None:
    """The ranks that hold copies of a shard each make a term of its gradient."""
    if not isinstance(layout, MeshShard):
        return None
    placements = (cut if cut.dim is not None else Placement(op="sum") for cut in layout.parsed_placements())
    return structs.replace(layout, placements=tuple(placement.text() for placement in placements))


class LocalGradients:
    def __init__(self, records: StepRecords, state: ModelState, is_on: Callable[[], bool]):
        self._records, self._state, self._is_on = records, state, is_on
        # Only its tensor owns a hook, which holds that tensor's attributes.
        self._hooks: weakref.WeakValueDictionary[str, hooks.Hook] = weakref.WeakValueDictionary()
        self._template: Record | None = None
        # Without an optimizer these are the only gradients, and so need a digest.
        self._exact = False
        self._is_fake = registry.Question("fakes_gradient")
        self._backward_passes = self._updates_before = 0
        # The leaves of this step, by the parameter's name.
        self.leaves: dict[str, list[int]] = {}

    def begin_step(self) -> None:
        if self._records.session is None:
            self.close()
        self._template, self._backward_passes, self.leaves = None, 0, {}

    def close(self) -> None:
        for hook in list(self._hooks.values()):
            hook.remove()
        self._hooks.clear()

    def begin_backward(self) -> None:
        if not self._backward_passes:
            self._updates_before = updates.seen
        self._template = structs.replace(
            self._records.new(Role.LOCAL_GRAD),
            micro=self._backward_passes,
            interruptions=updates.seen - self._updates_before,
        )
        self._backward_passes += 1

    def hook(self, tree: ModelTree, exact: bool) -> None:
        """Call this after each forward pass, which may have made the tensors that get the gradients."""
        self._exact, self._is_fake = exact, registry.Question("fakes_gradient")
        for name, sink in tree.sinks():
            hook = self._hooks.get(name)
            if not self._state.visits(name):
                if hook:
                    self._hooks.pop(name).remove()
            elif sink.tensor.requires_grad and not (hook and hook.is_on(sink.tensor)):
                if hook:
                    hook.remove()
                self._hook(name, sink)

    def _hook(self, name: str, sink: Sink) -> None:
        state, tensor = self._state, sink.tensor
        part = _Part(name, sink.cut, sink.shape, _as_terms(state.layout_of(Held(name, tensor))))
        take = functools.partial(self._take, part, vars(tensor))
        self._hooks[name] = hooks.on_gradient(tensor, place(Role.LOCAL_GRAD, state.full_name(name)), take)

    def _take(self, part: _Part, attributes: dict[str, object], gradient: torch.Tensor | None) -> None:
        if (
            gradient is None
            or updates.only_returns_gradients
            or not (self._is_on() and self._state.visits(part.name))
            or self._is_fake.first(attributes)
        ):
            return
        if part.cut is not None:
            gradient = gradient.detach()[part.cut].view(part.shape)
        weight = self._state.leaves.by_name.get(self._state.full_name(part.name))
        descent = None if self._records.is_light else producers.gradient(weight)
        named = self._state.named(part.name, [Value("", gradient, None, descent)], part.layout)
        if self._records.put(self._template or self._records.new(Role.LOCAL_GRAD), named, self._exact) and descent:
            self.leaves.setdefault(part.name, []).append(descent.id)
