"""What a watched model holds between its passes, and what its wrappers say about the other ranks."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch
from msgspec import structs

from easy_debug.adapters.interface import Held, Pass, Stretch
from easy_debug.adapters.model import ModelTree, join
from easy_debug.adapters.registry import local_part
from easy_debug.base.selection import pack_numbers
from easy_debug.capture.probes.producers import producers
from easy_debug.capture.probes.step_records import Named, StepRecords
from easy_debug.capture.recording.drafts import Value
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.layouts import Axis, FlatShard, Layout, Local, MeshShard
from easy_debug.schema.record import Record, parent_of
from easy_debug.schema.roles import Role


@unobserved
def generators() -> dict[str, torch.Tensor]:
    return {"cpu": torch.get_rng_state(), **accelerator.generator_states()}


@unobserved
def changed(before: dict[str, torch.Tensor]) -> list[str]:
    after = generators()
    return [device for device, state in before.items() if not torch.equal(state, after[device])]


class WeightLeaves:
    """The ids of the leaves that hold a model's weights and buffers in this step. All names are whole ones."""

    def __init__(self, modules: Iterable[str] = ()):
        self.by_name: dict[str, int] = {}
        # By module: its own, and those of them that get no gradient.
        self.own: dict[str, list[int]] = {}
        self.fixed: dict[str, list[int]] = {}
        self._children: dict[str, list[str]] = {}
        for name in filter(None, modules):
            self._children.setdefault(parent_of(name), []).append(name)

    def add(self, names: list[str], leaf: int, is_fixed: bool) -> None:
        self.by_name[names[0]] = leaf
        for module in map(parent_of, names):
            self.own.setdefault(module, []).append(leaf)
            if is_fixed:
                self.fixed.setdefault(module, []).append(leaf)

    def under(self, module: str, called: Collection[str]) -> list[int]:
        """Return a module's own, and those of the modules under it that were not called."""
        uncalled = (child for child in self._children.get(module, ()) if child not in called)
        return [*self.own.get(module, ()), *(leaf for child in uncalled for leaf in self.under(child, called))]


class ModelState:
    def __init__(self, prefix: str, records: StepRecords):
        self.prefix, self._records = prefix, records
        ranks = records.filters.ranks
        self.facts = ModelFacts(
            ranks=ranks.text if ranks else None, phases=sorted(role.value for role in records.roles)
        )
        self.leaves = WeightLeaves()
        # Whether wrappers spread all parameters over the data axis and no other. None before the first look.
        self.is_data_parallel: bool | None = None
        self._layouts: dict[int, Layout] = {}
        self._kinds: dict[str, type] = {}
        self._generators: dict[str, torch.Tensor] = {}
        self._weights: dict[str, Record] = {}

    @property
    def has_looked(self) -> bool:
        return bool(self._kinds)

    def full_name(self, name: str) -> str:
        return join(self.prefix, name)

    def look(self, tree: ModelTree) -> None:
        """Ask the wrappers, which may have been put on after the watcher was made."""
        # One that encloses the model shows only while it calls it, so what it said is kept.
        self._layouts = tree.layouts() or self._layouts
        self._kinds = {node.name: type(node.core) for node in tree.nodes}
        groups = {axis: pack_numbers(ranks) for axis, ranks in tree.groups().items()}
        aliases = {
            self.full_name(name): list(map(self.full_name, others)) for name, others in tree.aliases().items()
        }
        self.facts = self.facts.updated(
            ModelFacts(
                groups, aliases=aliases, approximates=tree.approximates_gradients(), uses_cudnn=tree.uses_cudnn()
            )
        )

    def note_pass(self, begun: Pass) -> None:
        if begun.stage is not None and begun.stage != self.facts.stage:
            self._records.stage = begun.stage
            self.facts = self.facts.updated(
                ModelFacts({Axis.PIPELINE: pack_numbers(begun.pipeline_ranks)}, begun.stage)
            )

    def before_forward(self) -> None:
        self._generators = {} if self.facts.draws or self._records.is_light else generators()

    def after_forward(self) -> bool:
        """Return whether this pass was the first to draw random numbers."""
        before, self._generators = self._generators, {}
        drawn = changed(before) if before else []
        if drawn:
            self.facts = structs.replace(self.facts, draws=drawn[-1])
        return bool(drawn)

    def layout_of(self, held: Held) -> Layout | None:
        return held.layout or self._layouts.get(id(held.tensor if held.parameter is None else held.parameter))

    def layout_of_stretch(self, name: str, stretch: Stretch) -> Layout | None:
        return self.layout_of(stretch.held(name, stretch.holder))

    def weight_record(self, name: str) -> Record | None:
        """Return that of the weight with which this step's training began."""
        return self._weights.get(name)

    def named(self, name: str, values: Iterable[Value], layout: Layout | None) -> Named:
        """Return the record of tensors that have a parameter's or a buffer's name and layout."""
        kind = self._kinds.get(parent_of(name))
        if isinstance(layout, (FlatShard, MeshShard)):
            # It says where the elements lie, which the sketch needs.
            values = [value._replace(layout=layout) if _has_dims(value.content) else value for value in values]
            layout = None
        return Named(self.full_name(name), list(values), kind, layout)

    def _is_spread(self, held: Held) -> bool:
        layout = self.layout_of(held) or local_part(held.tensor)[1]
        return layout is not None and not isinstance(layout, Local)

    def measure(self, role: Role, tensors: Iterable[Held], scale: torch.Tensor | None = None) -> None:
        if self._records.is_auto:
            self._records.measure(
                role,
                [
                    ((self.full_name(name), "", False, None), tensor, self._kinds.get(parent_of(name)))
                    for name, tensor, *_ in tensors
                ],
                scale,
            )

    def visits(self, name: str) -> bool:
        return self._records.visits(self.full_name(name))

    def record(self, tree: ModelTree, template: Record) -> None:
        """Record the weights, the buffers and the generators."""
        records, roles, parameters = self._records, self._records.roles, tree.parameters()
        if not records.is_light:
            self.leaves = WeightLeaves(self.full_name(node.name) for node in tree.nodes)
            self.is_data_parallel = self.facts.groups.keys() == {Axis.DATA} and all(
                map(self._is_spread, parameters)
            )
        if not template.is_eval:
            self._weights = {}
            self.measure(Role.PARAM, (held for held in parameters if not is_frozen(held)))
        frozen = structs.replace(template, frozen=True)
        for held in parameters if Role.PARAM in roles else ():
            self._record_held(frozen if is_frozen(held) else template, held, held.parameter)
        for held in tree.buffers() if Role.BUFFER in roles else ():
            self._record_held(structs.replace(template, role=Role.BUFFER), held, held.tensor)
        if not records.is_light:
            self.record_generators(structs.replace(template, role=Role.RNG))

    def _record_held(self, template: Record, held: Held, in_model: torch.Tensor | None) -> None:
        if not self.visits(held.name):
            return
        named = self.named(held.name, [Value("", held.tensor)], self.layout_of(held))
        if not self._records.is_light and self._records.admitted(named.name, named.values, named.kind):
            descent = producers.weight(in_model)
            is_fixed = in_model is None or not in_model.requires_grad
            self.leaves.add([named.name, *self.facts.aliases.get(named.name, ())], descent.id, is_fixed)
            named.values[0] = named.values[0]._replace(descent=descent)
        record = self._records.put(template, named)
        if record and record.role is Role.PARAM and not record.is_eval:
            self._weights[named.name] = record

    def record_generators(self, template: Record) -> None:
        if Role.RNG in self._records.roles:
            values = [Value(device, state) for device, state in generators().items()]
            self._records.put(template, Named(self.full_name("rng"), values))


def is_frozen(held: Held) -> bool:
    return held.parameter is not None and not held.parameter.requires_grad


def _has_dims(content: object) -> bool:
    return isinstance(content, torch.Tensor) and content.dim() > 0
