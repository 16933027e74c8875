"""A model of a run, and what one step recorded of it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from easy_debug.analysis.options import Options
from easy_debug.replay.recorded.passes import Pass
from easy_debug.schema.layouts import Local
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord


@dataclass(eq=False)
class RecordedModel:
    """Two models may have one prefix, if their parameters have different names."""

    prefix: str
    options: Options
    # The names of its weights in the run, and those of the modules above them.
    weights: dict[str, None] = field(default_factory=dict)
    modules: set[str] = field(default_factory=set)
    buffers: set[str] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)

    def add_weight(self, name: str) -> None:
        self.weights[name] = None
        while (name := name.rpartition(".")[0]) not in self.modules and name != self.prefix and name:
            self.modules.add(name)

    def local_name(self, name: str) -> str:
        """Return what the reference calls a module or a tensor."""
        return self.options.renamed(name[len(self.prefix) :].removeprefix("."))

    @property
    def label(self) -> str:
        return self.prefix or f"the model of {next(iter(self.weights))}"


@dataclass
class ModelStep:
    """What one step has of one model, in training or else in evaluation. All names are the reference's."""

    model: RecordedModel
    number: int
    is_eval: bool
    passes: list[Pass] = field(default_factory=list)
    held: dict[Role, dict[str, list[StoredRecord]]] = field(default_factory=lambda: defaultdict(dict))
    shares: dict[int, int] = field(default_factory=dict)
    stages: dict[int, int] = field(default_factory=dict)
    # Each optimizer's settings on each rank, and the leaves that the job computed on with outside the model.
    settings: list[StoredRecord] = field(default_factory=list)
    used_outside: set[tuple[Index, int]] = field(default_factory=set)
    has_loss: bool = False
    lacks_ranks: bool = False
    # The source lines at which the job took in values from other shares, and those at which it sent them rows.
    mixing: set[str] = field(default_factory=set)
    routing: set[str] = field(default_factory=set)

    def records(self, role: Role, names: Sequence[str]) -> list[StoredRecord]:
        """Take all names that the reference has for a tensor. The job may have tied it to yet another."""
        firsts = [first for first, others in self.aliases.items() if not set(names).isdisjoint(others)]
        return [stored for name in dict.fromkeys([*names, *firsts]) for stored in self.held[role].get(name, ())]

    def is_used_outside(self, stored: StoredRecord, path: str = "") -> bool:
        return any((stored.origin, leaf.id) in self.used_outside for leaf in stored.leaves if leaf.path == path)

    def is_local(self, stored: StoredRecord) -> bool:
        return isinstance(self.model.options.layout(stored.record.name, "") or stored.record.layout, Local)

    def is_frozen(self, names: Sequence[str]) -> bool:
        """Two models that take turns may each be frozen for part of a step."""
        has_gradient = self.records(Role.GRAD, names) or self.records(Role.LOCAL_GRAD, names)
        return self.records(Role.PARAM, names)[0].record.frozen and not has_gradient

    @property
    def is_first(self) -> bool:
        """Whether nothing has been trained before it, as far as the run tells."""
        return not (self.number or self.indexes[0].facts.step_offset)

    @property
    def has_gradients(self) -> bool:
        """Whether a module's output got one in any of its passes."""
        return any(each.has_gradients for each in self.passes)

    @property
    def has_weight_gradients(self) -> bool:
        return bool(self.held[Role.GRAD] or self.held[Role.LOCAL_GRAD])

    @functools.cached_property
    def spread_modules(self) -> set[str]:
        """The modules whose weights only some shares' ranks hold, as experts are. They get the rows of others."""
        everywhere = set(self.shares.values())
        spread: dict[str, bool] = {}
        for name, records in self.held[Role.PARAM].items():
            is_spread = {self.shares.get(stored.rank) for stored in records} < everywhere
            while name := name.rpartition(".")[0]:
                spread[name] = spread.get(name, True) and is_spread
        return {name for name, is_spread in spread.items() if is_spread}

    @functools.cached_property
    def indexes(self) -> list[Index]:
        return list(
            dict.fromkeys(stored.origin for records in self.held[Role.PARAM].values() for stored in records)
        )

    @functools.cached_property
    def aliases(self) -> dict[str, list[str]]:
        """The other names of each weight that the job has tied."""
        local, tied = (
            self.model.local_name,
            (each for index in self.indexes for each in index.facts.aliases.items()),
        )
        return {local(name): list(map(local, others)) for name, others in tied if name in self.model.weights}

    @functools.cached_property
    def called(self) -> set[str]:
        """The modules that its passes with gradients called."""
        return {boundary.name for each in self.passes if each.builds_graph for boundary in each.boundaries}

    @functools.cached_property
    def is_skipped(self) -> bool:
        """Whether a loss scaler found the gradients to have overflowed."""
        return any(stored.record.skipped for records in self.held[Role.GRAD].values() for stored in records)

    def hold(self, record: Record, index: Index) -> None:
        self.held[record.role].setdefault(self.model.local_name(record.name), []).append(
            StoredRecord(record, index)
        )
