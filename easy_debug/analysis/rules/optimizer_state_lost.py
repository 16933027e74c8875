from __future__ import annotations

from typing import NamedTuple

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.findings.training import StateLost
from easy_debug.analysis.laws.audit import number_in
from easy_debug.analysis.laws.process_step import ProcessStep, Turn
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import MASTER, STEP_COUNTER, Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index


class _Last(NamedTuple):
    """A parameter's state at its last update."""

    optimizer: int
    kind: str
    state: Record | None


def _counter(state: Record | None) -> float | None:
    for leaf in state.leaves if state else ():
        if leaf.path == STEP_COUNTER:
            return number_in(leaf)
    return None


def _are_zero(state: Record | None) -> bool | None:
    """None if it has no moments."""
    found = None
    for leaf in state.leaves if state else ():
        if leaf.path not in (STEP_COUNTER, MASTER) and leaf.size:
            if leaf.stats.norm != 0:
                return False
            found = True
    return found


def _loss(last: _Last, update: Leaf, state: Record | None) -> StateLost | None:
    was, now = _counter(last.state), _counter(state)
    is_empty = update.fresh or (_are_zero(state) is True and _are_zero(last.state) is False)
    went_back = was is not None and now is not None and now < was
    return StateLost(last.kind, None if was is None else was + 1, now, is_empty) if is_empty or went_back else None


class OptimizerStateLost(LawRule):
    code = "optimizer-state-lost"
    roles = frozenset({Role.GRAD, Role.OPTIMIZER_STATE})
    cause = Cause.OPTIMIZER
    role_of_gradients = Role.OPTIMIZER_STATE
    lacks = "no optimizer with a state made two steps"
    summary = "An optimizer's moments or their counter went back, or are empty in a job that was resumed."
    gives = "a suspicion"
    causes = "A new optimizer for each epoch or step, or a checkpoint without the optimizer's state."
    ignore_if = "The job restarts its optimizer on purpose, as for a new stage of training."
    faulty = "for epoch in epochs:\n    optimizer = AdamW(model.parameters())\n    train(optimizer)"
    correct = "optimizer = AdamW(model.parameters())\nfor epoch in epochs:\n    train(optimizer)"

    def __init__(self, check: Check):
        super().__init__(check)
        self._last: dict[Index, dict[str, _Last]] = {}
        self._breaches: list[Breach] = []
        # By the optimizer that had the state. If that steps again, two of them share the parameters.
        self._replaced: dict[int, list[Breach]] = {}

    def can_apply(self) -> bool:
        return self.has_judged

    def observe(self, process: ProcessStep) -> None:
        is_first = process.index not in self._last
        for turn in process.turns.values():
            self._replaced.pop(turn.optimizer, None)
            self._take(process, turn, self._last.setdefault(process.index, {}))
            if is_first and turn.optimizer == 0:
                self._take_first(process, turn)

    def _take(self, process: ProcessStep, turn: Turn, lasts: dict[str, _Last]) -> None:
        for record in turn.updates:
            for leaf in record.leaves:
                if leaf.stateless:
                    continue
                name = leaf.path
                state, last = turn.states.get(name), lasts.get(name)
                lasts[name] = _Last(turn.optimizer, record.owner_type, state)
                if last is None or last.kind != record.owner_type:
                    continue
                self.has_judged = True
                is_same = last.optimizer == turn.optimizer
                if (is_same or leaf.fresh) and (lost := _loss(last, leaf, state)) and name in turn.gradients:
                    self._keep(
                        Breach(process.stored(turn.gradients[name]), [lost]), None if is_same else last.optimizer
                    )

    def _keep(self, breach: Breach, replaced: int | None) -> None:
        if replaced is None:
            self._breaches.append(breach)
        # A job that makes an optimizer for each step would fill the memory.
        elif replaced in self._replaced or len(self._replaced) < 2:
            self._replaced.setdefault(replaced, []).append(breach)

    def _take_first(self, process: ProcessStep, turn: Turn) -> None:
        # A loop may count from 1.
        at = process.number + (process.index.facts.step_offset or 0)
        kept = [leaf for record in turn.updates for leaf in record.leaves if not leaf.stateless]
        if at > 1 and kept and all(leaf.fresh for leaf in kept):
            lost = StateLost(turn.updates[0].owner_type, None, None, is_empty=True, resumed_at=at)
            gradients = filter(None, (turn.gradients.get(leaf.path) for leaf in kept))
            self._breaches += [Breach(process.stored(record), [lost]) for record in gradients]

    def visit(self, step: Step) -> None:
        breaches, self._breaches = self._breaches, []
        self.tell(breaches)

    def finish(self) -> None:
        for breaches in self._replaced.values():
            self.tell(breaches)
