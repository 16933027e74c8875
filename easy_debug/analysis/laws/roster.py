"""Who trains: for each parameter over the whole run, whether it is called, gets gradients, is held and changes."""

from __future__ import annotations

from dataclasses import dataclass, field

from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.options import Options
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.record import Record, parent_of
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.stored_record import StoredRecord

# A live job is not followed further for a gradient or an optimizer that has not come in so many updates.
SETTLED_AFTER = 20


@dataclass
class Member:
    first: StoredRecord
    model: str
    # Each rank's samples of it when it was first trainable.
    start: dict[int, str | None] = field(default_factory=dict)
    has_gradient: bool = False
    has_changed: bool = False
    # In how many steps with an update its module was called, and it got a gradient.
    calls: int = 0
    gradients: int = 0

    @property
    def ranks(self) -> set[int]:
        return set(self.start)


class Roster:
    """Only parameters in doubt are members. One that is held and has got a gradient is looked at no more."""

    def __init__(self, run: Run, options: Options):
        self.members: dict[str, Member] = {}
        self.held: set[str] = set()
        # The modules of members inside which others were called.
        self.containers: set[str] = set()
        self.has_gradients = False
        self._cleared: set[str] = set()
        self._told: dict[Index, int] = {}
        self._called: set[str] = set()
        self._with_gradient: set[str] = set()

    def take(self, process: ProcessStep) -> None:
        told = process.index.events(OptimizerFacts)
        for facts in told[self._told.get(process.index, 0) :]:
            self.held.update(name for group in facts.groups for name in group)
        self._told[process.index] = len(told)
        if process.weights.keys() <= self._cleared and not (process.is_partial and self.members):
            return
        for name, record in (*process.weights.items(), *process.final_weights.items()):
            if name not in self._cleared and not (record.frozen or record.incidental):
                self._see(process, record)
        turns = process.turns.values()
        gradients = [*process.other_gradients, *(each for turn in turns for each in turn.gradients.values())]
        # Wrappers that flatten gradients make zeros for a parameter that got none.
        made = [
            *process.terms,
            *(each for each in gradients if any(leaf.finite_norm != 0 for leaf in each.leaves)),
            *(each for each, size in process.measured(Role.GRAD) if size),
        ]
        self.has_gradients |= bool(made)
        for record in made:
            if member := self.members.get(record.name):
                member.has_gradient = True
        if any(not turn.skipped for turn in turns):
            self._with_gradient.update(record.name for record in made)
            called = {record.name for record in process.outputs}
            called.update(record.name for record, _ in process.measured(Role.OUTPUT))
            self.containers.update(parent_of(name) for name in called if name)
            trainable = (name for name, record in process.weights.items() if not record.frozen)
            self._called.update(name for name in trainable if parent_of(name) in called)

    def _see(self, process: ProcessStep, record: Record) -> None:
        if record.name not in self.members:
            self.members[record.name] = Member(process.stored(record), process.model_of(record.name))
        member, now = self.members[record.name], record.leaves[0].samples
        member.has_changed |= member.start.setdefault(process.index.rank, now) != now

    def end_step(self) -> None:
        for name, member in list(self.members.items()):
            member.calls += name in self._called
            member.gradients += name in self._with_gradient
            if member.has_changed or (member.has_gradient and name in self.held):
                self._cleared.add(name)
                del self.members[name]
        self._called, self._with_gradient = set(), set()
