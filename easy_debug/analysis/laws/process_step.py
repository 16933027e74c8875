"""One process's records of one step, sorted into the parts of a training step."""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from easy_debug.schema.events import LossScale, OptimizerFacts
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import WITH_GRADIENTS, WITHOUT_GRADIENTS, Record, is_inside
from easy_debug.schema.roles import Role
from easy_debug.store.runs import light_steps
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord


@dataclass
class Turn:
    """One step of one optimizer."""

    optimizer: int
    # The gradients that backward passes made since the turn before it in this step.
    terms: list[Record]
    skipped: bool = False
    settings: Record | None = None
    # By the parameter's name.
    gradients: dict[str, Record] = field(default_factory=dict)
    states: dict[str, Record] = field(default_factory=dict)
    # One for each model that it trains.
    updates: list[Record] = field(default_factory=list)


class Batch(NamedTuple):
    """What a backward pass learned from."""

    inputs: Record
    targets: Record | None
    # The number of the first line that the backward pass wrote.
    seq: int


class ProcessStep:
    """Evaluations are left out."""

    def __init__(self, index: Index, number: int, records: list[Record], follows: bool):
        self.index, self.number = index, number
        # At level auto: whether only some parameters have records, and the size of each of the index's columns.
        self.is_partial = index.facts.auto and any(record.partial for record in records)
        self.sizes = light_steps.sizes_of(index, records) if self.is_partial else None
        # Whether the process's step before this one was seen too.
        self.follows = follows
        by_role: dict[Role, list[Record]] = {role: [] for role in _SORTED}
        self.turns: dict[int, Turn] = {}
        # Those that came after the last turn.
        self.late_terms = by_role[Role.LOCAL_GRAD]
        for record in records:
            if record.optimizer is not None:
                self._add_to_turn(record, record.optimizer)
            elif not record.is_eval and record.role in by_role:
                by_role[record.role].append(record)
        self.weights = {record.name: record for record in by_role[Role.PARAM] if record.leaves}
        self.final_weights = {record.name: record for record in by_role[Role.RESULT] if record.leaves}
        self.inputs = [record for record in by_role[Role.INPUT] if record.root == WITH_GRADIENTS]
        firsts = {record.name: record.root for record in reversed(by_role[Role.INPUT]) if record.root}
        # If so, `weights` may be an average that was swapped in for a validation in train mode.
        self.begins_without_gradients = WITHOUT_GRADIENTS in firsts.values()
        self.outputs = by_role[Role.OUTPUT]
        self.losses = [record for record in by_role[Role.LOSS] if record.name == "loss"]
        self._targets = [record for record in by_role[Role.LOSS] if record.name == "target"]
        # Those of parameters that the stepping optimizer does not hold.
        self.other_gradients = by_role[Role.GRAD]

    def _add_to_turn(self, record: Record, optimizer: int) -> None:
        turn = self.turns.get(optimizer)
        if turn is None:
            turn = self.turns[optimizer] = Turn(optimizer, self.late_terms.copy())
            self.late_terms.clear()
        turn.skipped |= record.skipped
        if record.role is Role.GRAD:
            turn.gradients[record.name] = record
        elif record.role is Role.OPTIMIZER_STATE:
            turn.states[record.name] = record
        elif record.role is Role.UPDATE:
            turn.updates.append(record)
        else:
            turn.settings = record

    @property
    def terms(self) -> list[Record]:
        return [*(term for turn in self.turns.values() for term in turn.terms), *self.late_terms]

    @functools.cached_property
    def visited(self) -> set[str]:
        """The parameters that have records."""
        gradients = (name for turn in self.turns.values() for name in turn.gradients)
        return {*self.weights, *gradients, *(term.name for term in self.terms)}

    def measured(self, role: Role) -> Iterator[tuple[Record, float]]:
        """In a partial step, yield a stand-in and the root mean square of each finite tensor of a role."""
        if self.sizes is None:
            return iter(())
        places, records = _columns_of(self.index, len(self.sizes))[role]
        return (
            (record, size) for record, size in zip(records, self.sizes[places].tolist()) if 0 <= size < math.inf
        )

    def has_any(self, role: Role) -> bool:
        """In a partial step, whether a tensor of a role is other than zero. One that is not finite is."""
        if self.sizes is None:
            return False
        return not (self.sizes[_columns_of(self.index, len(self.sizes))[role][0]] <= 0).all()

    def stored(self, record: Record) -> StoredRecord:
        return StoredRecord(structs.replace(record, step=self.number) if record.stands_in else record, self.index)

    def before_update(self, after: Leaf) -> Leaf | None:
        """Take a leaf of an update, and return one with the samples that the optimizer found."""
        return (
            structs.replace(after, samples=after.before)
            if after.before
            else plain_leaf(self.weights.get(after.path))
        )

    def model_of(self, name: str) -> str:
        """Return the prefix of the model that has a parameter or a module. A first model's is empty."""
        prefixes = (record.name for record in self.inputs)
        return next((each for each in prefixes if each and (name == each or is_inside(name, each))), "")

    def batches(self) -> list[Batch]:
        """Return the model's inputs that a loss was then differentiated for."""
        found = []
        for loss in self.losses:
            inputs = [record for record in self.inputs if record.seq < loss.seq]
            targets = (each for each in self._targets if each.micro == loss.micro and each.seq < loss.seq)
            if inputs:
                found.append(Batch(inputs[-1], next(targets, None), loss.seq))
        return found

    @property
    def loss_scale(self) -> float | None:
        told = self.index.events(LossScale)
        return next((event.scale for event in reversed(told) if event.step <= self.number), None)


_columns: weakref.WeakKeyDictionary[Index, tuple[int, dict[Role, tuple[list[int], list[Record]]]]]
_columns = weakref.WeakKeyDictionary()


def _columns_of(index: Index, count: int) -> dict[Role, tuple[list[int], list[Record]]]:
    if index not in _columns or _columns[index][0] != count:
        by_role: dict[Role, tuple[list[int], list[Record]]] = defaultdict(lambda: ([], []))
        for place, column in enumerate(index.columns[:count]):
            if not column.is_eval:
                by_role[column.role][0].append(place)
                by_role[column.role][1].append(light_steps.template(column))
        _columns[index] = count, by_role
    return _columns[index][1]


_SORTED = (Role.PARAM, Role.RESULT, Role.INPUT, Role.OUTPUT, Role.LOSS, Role.LOCAL_GRAD, Role.GRAD)


def plain_leaf(record: Record | None) -> Leaf | None:
    """Return a record's one tensor, if it is dense, finite and sampled."""
    if record is None or len(record.leaves) != 1:
        return None
    leaf = record.leaves[0]
    stats = leaf.stats
    return None if leaf.path or leaf.samples is None or stats.nan_count or stats.inf_count else leaf


class Holding(NamedTuple):
    """Where an optimizer has a parameter."""

    facts: OptimizerFacts
    group: int


def holdings(index: Index, optimizer: int, step: int) -> dict[str, Holding]:
    told = (each for each in index.events(OptimizerFacts) if each.number == optimizer and each.step <= step)
    return {
        name: Holding(facts, group) for facts in told for group, names in enumerate(facts.groups) for name in names
    }
