from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.evidence import Evidence
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.training import Constant
from easy_debug.analysis.laws.edits import Edits
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.laws.recent_changes import RecentChanges
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record, parent_of
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord

_FEWEST_ELEMENTS = 16
# It must stay constant for so many steps, or for the fewer if the run ends there.
_LASTING, _LASTING_TO_THE_END = 10, 3


@dataclass
class _Death:
    stored: StoredRecord
    position: Position
    value: float
    before: list[Evidence]
    has_varied: bool
    steps: int = 1


def _constant(leaf: Leaf) -> float | None:
    """A large fingerprint has no range, and shows only zeros."""
    stats = leaf.stats
    if stats.norm == 0 and not stats.nonfinite:
        return 0.0
    return stats.min if stats.min == stats.max and not stats.nonfinite else None


def _blocking(process: ProcessStep) -> set[str]:
    """Return the modules without parameters that run just after one whose gradients are all zero."""
    learns: dict[str, bool] = {}
    for name, record in (each for turn in process.turns.values() for each in turn.gradients.items()):
        if record.leaves:
            module = parent_of(name)
            learns[module] = learns.get(module, False) or any(leaf.stats.norm != 0 for leaf in record.leaves)
    owners = set(map(parent_of, process.weights))
    return {
        record.name
        for before, record in itertools.pairwise(process.outputs)
        if not learns.get(before.name, True)
        and record.name not in owners
        and any(leaf.stats.norm for leaf in before.leaves)
    }


class DeadLayer(LawRule):
    code = "dead-layer"
    roles = frozenset({Role.OUTPUT})
    cause = Cause.MODULE
    noun = "module"
    lacks = "too few steps"
    summary = "A module's output has become one constant in every step, on every rank; or it always was, and lets no gradient through."
    gives = "a suspicion, on the first such module, with what changed just before"
    causes = "ReLUs that a large update has pushed below zero, or weights that were zeroed."
    ignore_if = "The job prunes or gates that layer off on purpose."
    faulty = "mask = mlp.up.bias.detach().fill_(-1e4)"
    correct = "mask = mlp.up.bias.detach().clone().fill_(-1e4)"

    def __init__(self, check: Check):
        super().__init__(check)
        self._changes = check.study(RecentChanges, Edits)
        self._steps = 0
        self._has_varied: set[Hashable] = set()
        # Those that come back to life, as behind stochastic depth.
        self._recovers: set[Hashable] = set()
        self._dead: dict[Hashable, _Death] = {}
        self._varied: set[Hashable] = set()
        self._constant: dict[Hashable, tuple[StoredRecord, float]] = {}
        # An output that never varied may be a placeholder, or a layer that starts at zero. These are neither.
        self._blocking: set[str] = set()

    def observe(self, process: ProcessStep) -> None:
        if process.outputs and not self._steps:
            self._blocking |= _blocking(process)
        for record, size in process.measured(Role.OUTPUT):
            self._take_size(process, record, size)
        for record in process.outputs:
            for leaf in record.leaves:
                stats = leaf.stats
                if stats.norm and (stats.min is None or stats.min != stats.max):
                    self._varied.add((record.name, leaf.path))
                elif (
                    (value := _constant(leaf)) is not None
                    and leaf.size >= _FEWEST_ELEMENTS
                    and "float" in leaf.dtype
                ):
                    self._constant.setdefault((record.name, leaf.path), (process.stored(record), value))

    def _take_size(self, process: ProcessStep, record: Record, size: float) -> None:
        """A norm shows only zeros. Any other constant still has the size that it had."""
        leaf = record.leaves[0]
        key = record.name, leaf.path
        value = self._dead[key].value if key in self._dead else 0.0
        if not math.isclose(size, abs(value), rel_tol=1e-4):
            self._varied.add(key)
        elif leaf.size >= _FEWEST_ELEMENTS:
            self._constant.setdefault(key, (process.stored(record), value))

    def visit(self, step: Step) -> None:
        (varied, constant), self._varied, self._constant = (self._varied, self._constant), set(), {}
        self._steps += bool(varied or constant)
        self.has_judged = self._steps > _LASTING_TO_THE_END
        for key in varied & self._dead.keys():
            self._recovers.add(key)
            del self._dead[key]
        for key, (stored, value) in constant.items():
            if key in self._dead:
                self._dead[key].steps += 1
            elif key not in varied and key not in self._recovers:
                has_varied = key in self._has_varied
                if has_varied or stored.record.name in self._blocking:
                    before = self._changes.before(stored)
                    self._dead[key] = _Death(stored, step.position_of(stored), value, before, has_varied)
        self._has_varied |= varied
        self._tell_of([death for death in self._dead.values() if death.steps == _LASTING])

    def _tell_of(self, deaths: list[_Death]) -> None:
        self.tell(
            [
                Breach(
                    each.stored,
                    [Constant(each.value, each.steps, each.has_varied), *each.before],
                    position=each.position,
                )
                for each in deaths
            ]
        )

    def finish(self) -> None:
        self._tell_of([death for death in self._dead.values() if _LASTING_TO_THE_END <= death.steps < _LASTING])
