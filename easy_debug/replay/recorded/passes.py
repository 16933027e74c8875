"""The calls that a job made of a model, over the ranks and stages that made each together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from easy_debug.analysis.matching.step_of_one_run import Side
from easy_debug.analysis.timeline.order import merge_orders
from easy_debug.schema.record import WITHOUT_GRADIENTS, Record, Site, is_inside
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes


@dataclass(eq=False)
class Boundary:
    """The inputs or the outputs of one call of a module, from each rank that took part."""

    role: Role
    name: str
    records: list[StoredRecord]
    # Of outputs. A rank has one for each leaf and backward pass.
    gradients: list[StoredRecord] = field(default_factory=list)
    # The generators, if they were recorded just before it.
    generators: StoredRecord | None = None

    @property
    def record(self) -> Record:
        return self.records[0].record


Call = list[Boundary]


def outermost_calls(boundaries: Iterable[Boundary]) -> Iterator[Call]:
    """Yield each call that lies in no other. One that returned no tensor ends where something else begins."""
    call: Call = []
    depth = 0
    for boundary in boundaries:
        is_same = bool(call) and boundary.name == call[0].name
        if call and (boundary.record.is_model_input or not (is_same or is_inside(boundary.name, call[0].name))):
            yield call
            call = []
        if not call:
            call, depth = ([boundary], 1) if boundary.role is Role.INPUT else ([], 0)
            continue
        call.append(boundary)
        if is_same:
            depth += 1 if boundary.role is Role.INPUT else -1
        if not depth:
            yield call
            call = []
    if call:
        yield call


def _call_key(record: Record) -> Hashable:
    return record.name, record.owner_type, record.stage, record.is_eval, record.micro, record.call


def calls_of_process(index: Index, records: Iterable[Record]) -> list[Call]:
    boundaries: list[Boundary] = []
    outputs: dict[Hashable, Boundary] = {}
    generators = None
    for record in records:
        stored = StoredRecord(record, index)
        if record.role is Role.RNG:
            generators = stored
        elif record.role is Role.GRAD_OUTPUT and _call_key(record) in outputs:
            outputs[_call_key(record)].gradients.append(stored)
        elif record.role in (Role.INPUT, Role.OUTPUT):
            boundaries.append(Boundary(record.role, record.name, [stored], generators=generators))
            generators = None
            if record.role is Role.OUTPUT:
                outputs[_call_key(record)] = boundaries[-1]
    return list(outermost_calls(boundaries))


def across_ranks(calls: Sequence[Call], local_name: Callable[[str], str]) -> Call:
    """Join what the ranks of one stage recorded of one call, under the reference's names."""
    joined: dict[Hashable, Boundary] = {}
    orders = [[(each.role, each.name, each.record.call) for each in call] for call in calls]
    for call, order in zip(calls, orders):
        for own, key in zip(call, order):
            boundary = joined.setdefault(key, Boundary(own.role, local_name(own.name), [], [], own.generators))
            boundary.records += own.records
            boundary.gradients += own.gradients
    return [joined[key] for key in merge_orders(orders)]


def _is_repeated(boundary: Boundary, stage: int, names: Sequence[set[str]], real: set[str]) -> bool:
    """Whether a stage's call is only part of one that the whole model makes, or stands in for another stage's."""
    name = boundary.name
    stages = [number for number, called in enumerate(names) if name in called]
    if len(stages) < 2:
        return False
    if boundary.record.owner_type == "Identity" and name in real:
        return True
    insides = {frozenset(each for each in names[number] if is_inside(each, name)) for number in stages}
    is_spanning = len(insides) > 1 or not name
    return is_spanning and stage != stages[0 if boundary.role is Role.INPUT else -1]


def across_stages(stages: Sequence[Call]) -> Call:
    """A module that several stages run is entered in the first and left in the last."""
    if len(stages) == 1:
        return stages[0]
    names = [{each.name for each in call} for call in stages]
    real = {each.name for call in stages for each in call if each.record.owner_type != "Identity"}
    whole: Call = []
    for stage, call in enumerate(stages):
        kept = [each for each in call if not _is_repeated(each, stage, names, real)]
        if kept:
            kept[0].generators = call[0].generators
        whole += kept
    return whole


@dataclass(eq=False)
class Pass:
    """One call of the model, or of a part of it that the job calls by itself, on one share of the batch."""

    share: int
    boundaries: Call
    # Its place among the calls of its share.
    number: int = 0
    # Whether the job may have changed the weights since it recorded them.
    may_have_moved: bool = False

    @property
    def entry(self) -> Boundary:
        return self.boundaries[0]

    @property
    def has_gradients(self) -> bool:
        return any(each.gradients for each in self.boundaries)

    @functools.cached_property
    def is_differentiated_again(self) -> bool:
        made = [
            (id(each), own.rank, leaf.path)
            for each in self.boundaries
            for own in each.gradients
            for leaf in own.leaves
        ]
        return len(set(made)) < len(made)

    @property
    def builds_graph(self) -> bool:
        record = self.entry.record
        return record.root != WITHOUT_GRADIENTS if record.is_model_input else self.has_gradients

    @property
    def ranks(self) -> list[int]:
        return sorted({stored.rank for each in self.boundaries for stored in each.records})

    @functools.cached_property
    def autocast(self) -> str | None:
        return next(filter(None, (each.record.arithmetic for each in self.boundaries)), None)

    @functools.cached_property
    def dtype(self) -> str:
        """The coarsest that it computed in."""
        outputs = (each for each in self.boundaries if each.role is Role.OUTPUT)
        used = {leaf.dtype for each in outputs for leaf in each.record.leaves if leaf.dtype in dtypes.REAL_FLOATS}
        return max({*used, self.autocast or "float64"}, key=dtypes.noise)

    def noise(self, uses_cudnn: bool) -> float:
        return max(dtypes.noise(self.dtype), self.hidden_noise(uses_cudnn))

    def hidden_noise(self, uses_cudnn: bool) -> float:
        """That of float32 products which are computed in less, as cuDNN's are by default."""
        record, index = self.entry.records[0]
        on_device = any(leaf.device != "cpu" for leaf in self.boundaries[-1].record.leaves)
        return dtypes.noise(
            index.settings_of(record).hidden_dtype(on_device, uses_cudnn or index.facts.uses_cudnn)
        )

    @functools.cached_property
    def side(self) -> Side:
        """Its records, as the rules on pieces take them."""
        side = Side({}, is_partial=False, world_size=1)
        for each in self.boundaries:
            for role, records in ((each.role, each.records), (Role.GRAD_OUTPUT, each.gradients)):
                if records:
                    side.gathered[Site(role, each.name, call=each.record.call)] = [(0, own) for own in records]
        return side

    def inner_passes(self) -> list[Pass]:
        """Return the calls that it made, to be replayed one by one where it cannot be itself."""
        inside = [each for each in self.boundaries[1:] if each is not self.exit]
        return [Pass(self.share, call, self.number, self.may_have_moved) for call in outermost_calls(inside)]

    @property
    def exit(self) -> Boundary | None:
        last = self.boundaries[-1]
        return last if last.role is Role.OUTPUT and last.name == self.entry.name else None
