from __future__ import annotations

from dataclasses import dataclass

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


@dataclass(slots=True)
class _State:
    """What an optimizer had for a parameter at one update."""

    optimizer: int
    kind: str
    counter: float | None = None
    # None if it has no moments.
    is_zero: bool | None = None


def _state(optimizer: int, kind: str, record: Record | None) -> _State:
    state = _State(optimizer, kind)
    for leaf in record.leaves if record else ():
        if leaf.path == STEP_COUNTER:
            state.counter = number_in(leaf)
        elif state.is_zero is not False and leaf.path != MASTER and leaf.size:
            state.is_zero = leaf.stats.norm == 0
    return state


def _loss(last: _State, update: Leaf, state: _State) -> StateLost | None:
    was, now = last.counter, state.counter
    is_empty = update.fresh or (state.is_zero is True and last.is_zero is False)
    went_back = was is not None and now is not None and now < was
    return StateLost(last.kind, None if was is None else was + 1, now, is_empty) if is_empty or went_back else None


class OptimizerStateLost(LawRule):
    code = "optimizer-state-lost"
    beside_verify = True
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
        self._last: dict[Index, dict[str, _State]] = {}
        # A job that numbers its micro-batches makes its first update later.
        self._first_steps: dict[Index, int] = {}
        self._breaches: list[Breach] = []
        # By the optimizer that had the state. If that steps again, two of them share the parameters.
        self._replaced: dict[int, list[Breach]] = {}

    def can_apply(self) -> bool:
        return self.has_judged

    def observe(self, process: ProcessStep) -> None:
        is_first = process.index not in self._last
        self._first_steps.setdefault(process.index, process.number)
        for turn in process.turns.values():
            self._replaced.pop(turn.optimizer, None)
            self._take(process, turn, self._last.setdefault(process.index, {}))
            if is_first and turn.optimizer == 0:
                self._take_first(process, turn)

    def _take(self, process: ProcessStep, turn: Turn, lasts: dict[str, _State]) -> None:
        for record in turn.updates:
            for leaf in record.leaves:
                if leaf.stateless:
                    continue
                name = leaf.path
                last = lasts.get(name)
                state = lasts[name] = _state(turn.optimizer, record.owner_type, turn.states.get(name))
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
        at = self._first_steps[process.index] + (process.index.facts.step_offset or 0)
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
