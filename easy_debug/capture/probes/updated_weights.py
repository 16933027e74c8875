"""Records what an optimizer's step itself did to the weights, apart from what the job does before and after."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from easy_debug.adapters import holdings
from easy_debug.adapters.interface import Stretch
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.optimizer import cut
from easy_debug.capture.probes.step_records import Named, StepRecords
from easy_debug.capture.recording.drafts import Draft, Value
from easy_debug.capture.runtime.clock import Update
from easy_debug.capture.summaries.sampled import Sampled
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role


class _Weight(NamedTuple):
    named: Named
    optimizer: Any
    holder: int
    is_fresh: bool


def _has_state(states: Mapping[int, Mapping[Any, Any]], holder: int) -> bool:
    return any(value is not None for value in states.get(holder, {}).values())


class UpdatedWeights:
    def __init__(self, records: StepRecords, state: ModelState):
        self._records, self._state = records, state
        self.forget()

    def forget(self) -> None:
        self._record: Record | None = None
        self._weights: list[_Weight] = []
        self._before = Sampled()

    def before_update(self, update: Update, stretches: Mapping[str, Stretch]) -> None:
        """Call it for each part of a step."""
        if update.is_first:
            self.forget()
            self._record = self._records.new(Role.UPDATE)
            self._record.optimizer, self._record.skipped = (
                self._records.number_of(update.optimizer),
                update.skipped,
            )
            self._record.owner_type, self._record.level = type(update.optimizer).__name__, Level.FINGERPRINT
        has_formula = holdings.formula(update.stepping)[0] is not None
        states = holdings.states(update.stepping)
        for name, stretch in () if update.skipped else stretches.items():
            if stretch.holder.grad is None or not self._state.visits(name):
                continue
            value = Value("", cut(stretch, stretch.holder))
            named = self._state.named(name, [value], self._state.layout_of_stretch(name, stretch))
            if self._records.admitted(named.name, named.values, named.kind):
                holder = id(stretch.holder)
                self._weights.append(_Weight(named, update.stepping, holder, not _has_state(states, holder)))
                if has_formula:
                    _add(self._before, named)

    def after_update(self) -> None:
        record, weights, before, session = self._record, self._weights, self._before, self._records.session
        self.forget()
        if record is None or session is None:
            return
        after = Sampled()
        for weight in weights:
            _add(after, weight.named)
        states = {optimizer: holdings.states(optimizer) for optimizer in {weight.optimizer for weight in weights}}
        for weight in weights:
            if (leaf := after.leaves.get(weight.named.name)) is not None:
                leaf.fresh = weight.is_fresh
                leaf.stateless = not _has_state(states[weight.optimizer], weight.holder)
        record.leaves = list(after.leaves.values())
        at_start = {name: self._state.weight_record(name) for name in before.leaves}
        note_changes = functools.partial(_note_changes, at_start, before, after)
        self._records.hand_in(Draft(record, pending=[*before.pending, *after.pending], afterwards=[note_changes]))


def _note_changes(at_start: Mapping[str, Record | None], before: Sampled, after: Sampled) -> None:
    """Keep what the update found, where that is not the weight with which the step began."""
    for name, first in at_start.items():
        found = before.leaves[name].samples
        if name in after.leaves and found != (first.leaves[0].samples if first and first.leaves else None):
            after.leaves[name].before = found


def _add(sampled: Sampled, named: Named) -> None:
    sampled.add(named.name, named.values[0].content, named.values[0].layout)
