"""What an optimizer is given, holds and is set to when it steps."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from msgspec import structs

from easy_debug.adapters import holdings
from easy_debug.adapters.interface import Held, Stretch
from easy_debug.adapters.model import ModelTree
from easy_debug.base.text import count
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.producers import new_descent
from easy_debug.capture.probes.step_records import Named, StepRecords
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.runtime.clock import Update
from easy_debug.schema.events import Note, OptimizerFacts
from easy_debug.schema.layouts import Axis, FlatShard, MeshShard, Replicated
from easy_debug.schema.record import MASTER, STEP_COUNTER, Record
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import is_ordinary
from easy_debug.tensors.trees import walk


def _unscaled(gradient: torch.Tensor, optimizer: Any) -> torch.Tensor:
    """A fused optimizer is handed gradients that still carry the loss scale."""
    scale = getattr(optimizer, "grad_scale", None)
    if scale is None:
        return gradient
    return gradient.detach() / (scale if is_ordinary(gradient) else float(scale))


def cut(stretch: Stretch, tensor: torch.Tensor) -> torch.Tensor:
    """Return the parameter's part of a tensor that is laid out as the holder is."""
    if stretch.cut is None:
        return tensor
    part = tensor.detach().view(-1)[stretch.cut]
    # Without a layout, all of the parameter is here.
    return part if stretch.layout else part.view(stretch.parameter.shape)  # type: ignore[union-attr]


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _numeric_settings(groups: list[dict[str, Any]]) -> Iterator[Value]:
    for path, value in walk(list(map(_options, groups))):
        name = ".".join(map(str, path))
        if isinstance(value, torch.Tensor):
            yield Value(name, value)
        # Flags such as `fused` choose a kernel, and may differ between correct runs.
        elif isinstance(value, numbers.Real) and not isinstance(value, bool):
            yield Value(name, float(value))


def _moments(stretch: Stretch, state: Mapping[Any, Any], is_shard: bool) -> Iterator[Value]:
    holder = stretch.holder
    for key, value in state.items():
        is_tensor = isinstance(value, torch.Tensor)
        if key == STEP_COUNTER:
            yield Value(key, value if is_tensor and not value.is_cpu else float(value))
        elif not (is_tensor and value.is_floating_point()):
            continue
        elif value.shape == holder.shape:
            yield Value(str(key), cut(stretch, value))
        # Such as a factored moment, whose place in a shard nothing tells.
        elif value.dim() and value.numel() < holder.numel() and stretch.cut is None and not is_shard:
            yield Value(str(key), value)


class UpdateRecords:
    """Records one model's share of an update. `stretches` has where optimizers hold each parameter, by its name."""

    def __init__(self, records: StepRecords, state: ModelState):
        self._records, self._state = records, state
        # Each optimizer's flags, and how often they have changed. Going back to earlier ones is news too.
        self._flags: weakref.WeakKeyDictionary[Any, tuple[object, int]] = weakref.WeakKeyDictionary()

    def _gradients(self, tree: ModelTree, stretches: dict[str, Stretch], only_held: bool) -> list[Held]:
        """A master's gradient is what the optimizer is given, whatever the parameter still has."""
        found = {held.name: held for held in tree.parameters(gradients=True)}
        if only_held:
            found = {name: held for name, held in found.items() if name in stretches or held.parameter is None}
        for name, stretch in stretches.items():
            if stretch.holder.grad is not None and (stretch.is_master or name not in found):
                found[name] = stretch.held(name, cut(stretch, stretch.holder.grad))
        return [found[held.name] for held in tree.parameters() if held.name in found]

    def gradients(
        self,
        tree: ModelTree,
        update: Update,
        stretches: dict[str, Stretch],
        only_held: bool,
        terms: Mapping[str, list[int]],
    ) -> None:
        """`terms` has the leaves of each parameter's local gradients."""
        template = structs.replace(self._records.new(Role.GRAD), skipped=update.skipped)
        of_held = structs.replace(template, optimizer=self._records.number_of(update.optimizer))
        gradients = self._gradients(tree, stretches, only_held)
        if not update.skipped:
            self._state.measure(Role.GRAD, gradients, getattr(update.stepping, "grad_scale", None))
        for held in (held for held in gradients if self._state.visits(held.name)):
            value = Value("", _unscaled(held.tensor, update.stepping), None, new_descent(terms.get(held.name, ())))
            named = self._state.named(held.name, [value], self._state.layout_of(held))
            self._records.put(of_held if held.name in stretches else template, named)

    def moments(self, update: Update, stretches: dict[str, Stretch]) -> None:
        template, states = self._records.new(Role.OPTIMIZER_STATE), holdings.states(update.stepping)
        template.owner_type, template.optimizer = (
            type(update.optimizer).__name__,
            self._records.number_of(update.optimizer),
        )
        for name, stretch in stretches.items():
            if not self._state.visits(name):
                continue
            layout = self._state.layout_of_stretch(name, stretch)
            values = list(
                _moments(stretch, states.get(id(stretch.holder), {}), isinstance(layout, (MeshShard, FlatShard)))
            )
            if stretch.is_master:
                values.append(Value(MASTER, cut(stretch, stretch.holder)))
            self._records.put(template, self._state.named(name, values, layout))

    def settings(self, update: Update) -> None:
        group = self._state.facts.groups.get(Axis.DATA)
        template = self._records.new(Role.OPTIMIZER)
        template.owner_type, template.optimizer = (
            type(update.optimizer).__name__,
            self._records.number_of(update.optimizer),
        )
        values = list(_numeric_settings(update.groups))
        layout = None if group is None else Replicated(group=group)
        self._records.put(template, Named(self._state.full_name("optimizer"), values, None, layout))

    def tell_holdings(self, update: Update, stretches: dict[str, Stretch], strays: list[torch.Tensor]) -> None:
        """Say which parameters are in which group, whenever that is new. A step in parts tells of one part each."""
        session, optimizer, all_groups = self._records.session, update.optimizer, update.groups
        names: dict[int, list[str]] = {}
        elsewhere = holdings.left_to_other_ranks(update.stepping)
        for name, stretch in stretches.items():
            if id(stretch.holder) in elsewhere:
                continue
            names.setdefault(id(stretch.holder), []).append(self._state.full_name(name))
        groups = [[name for held in group["params"] for name in names.get(id(held), ())] for group in all_groups]
        flags = [
            {key: value for key, value in _options(group).items() if type(value) in (bool, str)}
            for group in all_groups
        ]
        facts = OptimizerFacts(
            0, self._records.number_of(optimizer), type(optimizer).__name__, self._state.prefix, groups, flags
        )
        facts.formula, facts.extended = holdings.formula(update.stepping)
        facts.idle = [tuple(stray.shape) for stray in strays if stray.requires_grad and stray.grad is None]
        last, changes = self._flags.get(optimizer, (flags, 0))
        if update.is_first:
            changes += flags != last
            self._flags[optimizer] = flags, changes
        if session is not None and self._records.step is not None:
            session.say_once(structs.replace(facts, step=self._records.step), key=f"{facts!r} {changes}")

    def strays(self, update: Update, strays: list[torch.Tensor]) -> None:
        """Record the few parameters that no watched model has, such as a temperature, and then their gradients."""
        records = self._records
        if any(parameter.dim() > 1 for parameter in strays) and records.session:
            text = f"the optimizer has {count(len(strays), 'parameter')} outside the watched models, not recorded"
            records.session.say_once(Note(text))
            return
        template: Record = structs.replace(records.new(Role.PARAM), skipped=update.skipped)
        named = {f"optimizer.outside.{number}": stray for number, stray in enumerate(strays)}
        for name, stray in named.items() if Role.PARAM in records.roles else ():
            records.put(template, Named(name, [Value("", stray)]))
        for name, stray in named.items() if Role.GRAD in records.roles else ():
            if stray.grad is not None:
                value = Value("", _unscaled(stray.grad, update.stepping))
                records.put(structs.replace(template, role=Role.GRAD), Named(name, [value]))
