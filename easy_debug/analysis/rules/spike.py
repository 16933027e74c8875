from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings import training as facts
from easy_debug.analysis.findings.evidence import Evidence
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.laws.edits import Edits
from easy_debug.analysis.laws.history import LEAST_STEPS, Departure, History
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.laws.recent_changes import RecentChanges
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place
from easy_debug.store.runs.stored_record import StoredRecord

# So many times its largest recent size is a spike. Outputs and gradients differ more among correct steps.
_FACTORS = {Role.LOSS: 2.0, Role.PARAM: 4.0, Role.OUTPUT: 10.0, Role.GRAD: 20.0}
# Once there is a spike, this is enough for a tensor to be the first that left.
_LEAST_FACTOR = 2.0
_ALL_GRADIENTS = Role.GRAD, "", ""
# One update seldom multiplies a weight's size. It is a spike too if it changes that by this share, and by so many
# times as much as the last updates did.
_MOVED_SHARE, _MOVED_FACTOR = 0.05, 10.0


class _Moved(NamedTuple):
    """The key of the change in a weight's size since the step before."""

    weight: Hashable


def _gradient_norms(process: ProcessStep) -> list[tuple[Record, float]]:
    if process.is_partial:
        return [(record, size * math.sqrt(record.leaves[0].size)) for record, size in process.measured(Role.GRAD)]
    records = (each for turn in process.turns.values() if not turn.skipped for each in turn.gradients.values())
    return [(record, leaf.stats.norm or 0.0) for record in records for leaf in record.leaves]


def _sizes_in(process: ProcessStep) -> Iterator[tuple[Hashable, float, Record]]:
    for role in (Role.PARAM, Role.OUTPUT):
        for record, size in process.measured(role):
            yield (role, record.name, record.leaves[0].path), size, record
    weights = () if process.is_partial else process.weights.values()
    for record in (*weights, *process.inputs, *process.outputs):
        for leaf in record.leaves:
            if (norm := leaf.stats.norm) and "float" in leaf.dtype:
                yield (record.role, record.name, leaf.path), norm / math.sqrt(leaf.size), record
    if process.losses:
        total = sum(leaf.stats.norm or 0.0 for record in process.losses for leaf in record.leaves)
        yield (Role.LOSS, "loss", ""), total / (process.loss_scale or 1.0), process.losses[0]
    if norms := _gradient_norms(process):
        largest = max(norms, key=lambda each: each[1])[0]
        yield _ALL_GRADIENTS, math.hypot(*(norm for _, norm in norms)), largest


class Spike(LawRule):
    code = "spike"
    roles = frozenset({Role.PARAM, Role.OUTPUT, Role.LOSS, Role.GRAD})
    cause = Cause.UPDATE
    noun = "tensor"
    lacks = "too few steps"
    summary = "The loss, a weight, an output or the whole gradient is many times what it was in the last steps."
    gives = "a suspicion, on the first tensor that left its past, with what changed just before"
    causes = "A jump of the learning rate, a batch that is unlike the others, or weights that were overwritten."
    ignore_if = "The job changes its task, its data or its loss there."
    faulty = 'group["lr"] = peak * warm_up(step) if step < 12 else decay(step)'
    correct = 'group["lr"] = peak * (warm_up(step) if step < 12 else decay(step))'

    def __init__(self, check: Check):
        super().__init__(check)
        self._changes = check.study(RecentChanges, Edits)
        self._history = History()
        # Of each tensor, the largest root mean square on any rank, and the record that has it.
        self._sizes: dict[Hashable, float] = {}
        self._holders: dict[Hashable, tuple[ProcessStep, Record]] = {}
        self._weights: dict[Hashable, float] = {}
        self._processes: list[ProcessStep] = []

    def observe(self, process: ProcessStep) -> None:
        self._processes.append(process)
        for key, size, record in _sizes_in(process):
            self._add(key, size, process, record)

    def _add(self, key: Hashable, size: float, process: ProcessStep, record: Record) -> None:
        if size > self._sizes.get(key, 0.0):
            self._sizes[key], self._holders[key] = size, (process, record)

    def _add_moves(self) -> None:
        weights = {key: size for key, size in self._sizes.items() if self._holders[key][1].role is Role.PARAM}
        for key, size in weights.items():
            self._add(_Moved(key), abs(size - self._weights.get(key, size)), *self._holders[key])
        self._weights = weights

    def _has_left(self, key: Hashable, departure: Departure) -> bool:
        if isinstance(key, _Moved):
            return departure.exceeds(_MOVED_FACTOR) and departure.size > _MOVED_SHARE * self._weights[key.weight]
        return departure.exceeds(_LEAST_FACTOR)

    def _ranks_that_left(
        self, left: Mapping[Hashable, Departure], processes: list[ProcessStep]
    ) -> dict[Hashable, list[int]]:
        """Those nearer to the new size than to the old. A move is known only of the largest, and so of its replicas."""
        least = {
            key: self._weights[key.weight] if isinstance(key, _Moved) else math.sqrt(each.size * each.usual)
            for key, each in left.items()
        }
        ranks: dict[Hashable, list[int]] = {key: [] for key in left}
        for process in processes:
            for own, size, _ in _sizes_in(process):
                for key in (own, _Moved(own)):
                    if key in least and size >= least[key]:
                        ranks[key].append(process.index.rank)
        return ranks

    def visit(self, step: Step) -> None:
        self._add_moves()
        processes, self._processes = self._processes, []
        (sizes, holders), self._sizes, self._holders = (self._sizes, self._holders), {}, {}
        if not sizes:
            return
        self.has_judged |= self._history.steps >= LEAST_STEPS
        left = {
            key: each for key, each in self._history.add(sizes, _LEAST_FACTOR).items() if self._has_left(key, each)
        }
        stored = {key: holders[key][0].stored(holders[key][1]) for key in left}
        if _ALL_GRADIENTS in left:
            self._changes.note_gradient(step.number, left[_ALL_GRADIENTS].size / left[_ALL_GRADIENTS].usual)
        spikes = [
            key for key, each in left.items() if each.exceeds(_FACTORS.get(stored[key].record.role, math.inf))
        ]
        if not spikes:
            return
        order = sorted(left, key=lambda key: (step.position_of(stored[key]), not stored[key].record.stands_in))
        # The loss is what users watch.
        shown = next((key for key in left if stored[key].record.role is Role.LOSS), spikes[0])
        evidence: list[Evidence] = [_leap(key, stored[key], left[key]) for key in dict.fromkeys([shown, order[0]])]
        evidence += self._changes.before(stored[order[0]])
        ranks = self._ranks_that_left(left, processes)
        self.tell([Breach(stored[key], evidence, ranks=ranks[key]) for key in order], step)


def _leap(key: Hashable, stored: StoredRecord, departure: Departure) -> facts.Leap:
    record = stored.record
    name = "the whole gradient" if key == _ALL_GRADIENTS else place(record.role, record.name)
    name = f"the change in {name}" if isinstance(key, _Moved) else name
    return facts.Leap(name, departure.size, departure.usual, departure.steps)
