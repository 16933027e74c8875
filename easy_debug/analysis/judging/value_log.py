"""Notes for the page what becomes of each pair, and what is said of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.findings.values import State, Tensor, Value, packed
from easy_debug.analysis.judging import explanation
from easy_debug.analysis.judging.ruling import Ruling
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import Origins
from easy_debug.analysis.timeline.harm import nan_matters
from easy_debug.schema.roles import Role
from easy_debug.tensors.difference import Difference

_MOST_PRODUCERS = 256
_DRIFTED = "the runs have drifted so far apart that a fault could hide"
# The tests that a value may fail while its error is within the tolerance.
_FAILED = {
    Test.BOUNDS: "elements are beyond --rtol and --atol",
    Test.NONFINITE: "the sides disagree on a NaN or an infinity",
    Test.ELEMENT: "rounding does not explain its worst element",
    Test.SLOPE: "it is scaled along the baseline by more than rounding explains",
    Test.TERMS: "one side scaled it after the backward pass",
    Test.UPDATE: "one side's last update does not follow its gradient and moments",
    Test.UPDATE_LENGTH: "the last update moved it further on one side",
}


def note_ruling(value: Value, ruling: Ruling) -> None:
    """Where terms cancel, a ruling's figures are relative to their size, and the page's to the value's own."""
    factor = ruling.cancellation if ruling.cancellation < math.inf else 1.0
    value.error, value.limit = ruling.error * factor, ruling.limit * factor
    if ruling.failed is Test.SLOPE and ruling.allowed:
        value.limit, value.allowed = ruling.allowed.limit, explanation.allowed(ruling.allowed)
    elif (ruling.error or ruling.wrong) and ruling.budget.parts:
        value.allowed = explanation.allowed(ruling.budget, ruling.cancellation)
    if ruling.failed in _FAILED:
        add_note(value, _FAILED[ruling.failed])
    elif ruling.by_update:
        add_note(value, "judged against its last update, so the relative error says little")


def passing_state(role: Role, difference: Difference, is_retyped: bool = False) -> State:
    """To agree on a NaN is no sign of health."""
    if difference.nans and nan_matters(role):
        return State.NONFINITE
    return State.CLOSE if difference.unequal or is_retyped else State.EQUAL


def add_note(value: Value, text: str) -> None:
    if text not in value.note:
        value.note = f"{value.note}; {text}" if value.note else text


class ValueLog:
    """One pair is open at a time, from `begin` until all rules have seen it."""

    def __init__(self, charts: Charts):
        self._charts = charts
        self._pair: Pair | None = None
        self._step: int | None = None
        self._seen: set[Tensor] = set()

    def _upstream(self, ids: Sequence[int], origins: Origins) -> Sequence[Tensor]:
        """A producer that is not compared is followed by its own, or the way to the cause would end there."""
        waiting = list(ids)
        found: dict[int, Tensor] = {}
        for number in waiting:
            if number in origins and number not in found and len(found) < _MOST_PRODUCERS:
                site, leaf = origins[number]
                found[number] = site, leaf.path
                waiting += () if found[number] in self._seen else leaf.producers
        return tuple(found.values())

    def begin(self, pair: Pair) -> Value:
        values = self._charts.values
        value = Value((pair.site, pair.leaf), pair.step, State.LEFT_OUT, packed(pair.ranks if pair.stored else ()))
        value.line = pair.stored and values.line_of(pair.stored)
        if pair.step != self._step:
            self._step, self._seen = pair.step, set()
        for leaf, origins, _ in pair.traces():
            if leaf.producers or not value.producers:
                value.producers, value.maybe = (
                    self._upstream(ids, origins) for ids in (leaf.producers, leaf.maybe)
                )
        self._seen.add(value.tensor)
        self._pair, self._value = pair, value
        return value

    def say(self, text: str, place: str, is_unjudged: bool = False) -> None:
        """What is said of another place than the open pair's goes only to the warnings."""
        if self._pair is not None and place == self._pair.place:
            add_note(self._value, text)
            if is_unjudged and self._value.state < State.SUSPECT:
                self._value.state = State.UNJUDGED

    def ruled(self, worst: Ruling, type_name: str) -> None:
        value = self._value
        value.type_name = type_name
        note_ruling(value, worst)
        if worst.wrong:
            value.state = State.EXCUSED

    def passed(self, ranks: Sequence[int], ruling: Ruling, state: State) -> None:
        value, state = self._value, State.UNJUDGED if ruling.drifted else state
        if ruling.drifted:
            add_note(value, _DRIFTED)
        # A rank that fails must not be hidden by another that passes with a NaN.
        value.state = value.state if value.state is State.EXCUSED else max(value.state, state)
        self._charts.map.mark(value.step, ranks, state, value)

    def end(self) -> None:
        pair, value = self._pair, self._value
        assert pair is not None
        if pair.damage:
            self.say(pair.damage, pair.place, is_unjudged=True)
        self._pair = None
        self._charts.values.add(value)
        if value.state in (State.LEFT_OUT, State.UNJUDGED, State.EXCUSED):
            self._charts.map.mark(pair.step, pair.ranks, value.state, value)
