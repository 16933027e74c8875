from __future__ import annotations

from typing import NamedTuple

import numpy as np

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.findings.training import MasterApart
from easy_debug.analysis.laws.process_step import ProcessStep, plain_leaf
from easy_debug.analysis.laws.sampled import common, norm, spacing
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import MASTER
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord


class _Apart(NamedTuple):
    stored: StoredRecord
    weight: Leaf
    error: float
    # The master as the update left it.
    updated: Leaf | None


def _distance(master: Leaf, weight: Leaf) -> float:
    """Return 0 if the weight is a neighbour of its master, which also allows stochastic rounding."""
    exact, rounded = common(master, weight)
    if not np.any(np.abs(exact - rounded) > spacing(exact, master.dtype, weight.dtype)):
        return 0.0
    return norm(exact - rounded) / (norm(rounded) or norm(exact))


class StaleMaster(LawRule):
    code = "stale-master"
    roles = frozenset({Role.PARAM, Role.OPTIMIZER_STATE})
    cause = Cause.WEIGHTS
    lacks = "there are no master weights"
    summary = "A master weight does not round to its parameter."
    gives = "a finding; a suspicion if the next step was not recorded"
    causes = "Weights were loaded or changed after the masters were made, or the masters are never copied back."
    ignore_if = "The parameter is meant to lag behind its master."
    faulty = "masters = [w.detach().float() for w in model.parameters()]\nmodel.load_state_dict(pretrained)"
    correct = "model.load_state_dict(pretrained)\nmasters = [w.detach().float() for w in model.parameters()]"

    def __init__(self, check: Check):
        super().__init__(check)
        # The next step tells whether the weight is a copy of its master at all, and not a quantised one.
        self._waiting: dict[Index, dict[str, _Apart]] = {}
        self._quantised: set[str] = set()
        self._is_certain = False
        # Whether each process's last step began without gradients.
        self._habits: dict[Index, bool] = {}
        self._breaches: list[Breach] = []

    def can_apply(self) -> bool:
        return self.has_judged

    def observe(self, process: ProcessStep) -> None:
        for name, apart in self._waiting.pop(process.index, {}).items():
            self._settle(apart, plain_leaf(process.weights.get(name)) if process.follows else None)
        was_so, self._habits[process.index] = (
            self._habits.get(process.index, True),
            process.begins_without_gradients,
        )
        # A pass without gradients that is no habit is a validation, perhaps of other weights.
        for turn in () if process.begins_without_gradients and not was_so else process.turns.values():
            for name, state in turn.states.items():
                # A master is recorded last.
                if not state.leaves or (master := state.leaves[-1]).path != MASTER or master.samples is None:
                    continue
                weight = plain_leaf(process.weights.get(name))
                self.has_judged |= weight is not None
                if weight is not None and (error := _distance(master, weight)):
                    left = (leaf for record in turn.updates for leaf in record.leaves if leaf.path == name)
                    apart = _Apart(process.stored(process.weights[name]), weight, error, next(left, None))
                    self._waiting.setdefault(process.index, {})[name] = apart

    def _settle(self, apart: _Apart, then: Leaf | None) -> None:
        overwrites = None
        if then is not None and apart.updated is not None:
            overwrites = not _distance(apart.updated, then)
            if not overwrites and then.samples != apart.weight.samples:
                self._quantised.add(apart.stored.record.name)
        if apart.stored.record.name not in self._quantised:
            self._is_certain |= overwrites is not None
            self._breaches.append(Breach(apart.stored, [MasterApart(apart.error, overwrites)], self._is_certain))

    def visit(self, step: Step) -> None:
        breaches, self._breaches = self._breaches, []
        self.tell(breaches)

    def finish(self) -> None:
        for apart in (apart for waiting in self._waiting.values() for apart in waiting.values()):
            self._settle(apart, None)
        self.tell(self._breaches)
