"""What changed just before a tensor left its past: the rate, the weights, the gradient, or only the batch."""

from __future__ import annotations

from collections import deque

from easy_debug.analysis.findings import training as facts
from easy_debug.analysis.findings.evidence import Evidence
from easy_debug.analysis.laws.audit import rates_of
from easy_debug.analysis.laws.edits import Edits
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.options import Options
from easy_debug.schema.roles import Role
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.stored_record import StoredRecord

# A change so many steps back may still be the cause, since momentum spreads it.
_REACH = 3
_RATE_FACTOR = 2.0


class RecentChanges:
    def __init__(self, run: Run, options: Options, edits: Edits):
        self._edits = edits
        self._rates: dict[tuple[int, str], float] = {}
        self._step = 0
        # Each with the first step whose forward pass it can have changed.
        self._changes: deque[tuple[int, Evidence]] = deque(maxlen=8)

    def take(self, process: ProcessStep) -> None:
        self._step = process.number
        for turn in process.turns.values():
            for group, rate in rates_of(turn):
                was = self._rates.get((turn.optimizer, group))
                self._rates[turn.optimizer, group] = rate
                if was is not None and rate > _RATE_FACTOR * was:
                    self._changes.append((process.number + 1, facts.RateChanged(process.number, was, rate)))

    def end_step(self) -> None:
        if edits := self._edits.edits:
            largest = max(edits, key=lambda edit: edit.evidence.error)
            self._changes.append((self._step, facts.WeightChanged(largest.stored.record.name, self._step)))

    def note_gradient(self, step: int, ratio: float) -> None:
        self._changes.append((step + 1, facts.GradientLeapt(step, ratio)))

    def before(self, stored: StoredRecord) -> list[Evidence]:
        """Take the first tensor that left its past. Of each kind of change, return the earliest within reach."""
        step = stored.record.step
        found: dict[type, Evidence] = {}
        for since, change in self._changes:
            if step - _REACH < since <= step:
                found.setdefault(type(change), change)
        if found or stored.record.role not in (Role.INPUT, Role.OUTPUT, Role.LOSS):
            return list(found.values())
        return [facts.OnlyBatchChanged()]
