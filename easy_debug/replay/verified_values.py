"""Notes for the page what became of each value of one replay."""

from __future__ import annotations

from collections.abc import Sequence

from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.values import State, Tensor, Value, packed
from easy_debug.analysis.judging.value_log import add_note, note_ruling, passing_state
from easy_debug.replay.referee import Doubt, Judgement, Spot
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site


def _tensor(spot: Spot) -> Tensor:
    record = spot.stored.record
    return Site(record.role, record.name, "", record.micro, record.call), spot.leaf


def _leaves(spot: Spot) -> list[Leaf]:
    return [leaf for leaf in spot.stored.leaves if leaf.path == spot.leaf]


class VerifiedValues:
    def __init__(self, charts: Charts, judgements: Sequence[Judgement]):
        self._charts = charts
        spots = (each.spot for each in judgements)
        self._by_id = {(spot.stored.origin, leaf.id): _tensor(spot) for spot in spots for leaf in _leaves(spot)}

    def _tensors(self, spot: Spot, ids: Sequence[int]) -> list[Tensor]:
        return list(filter(None, (self._by_id.get((spot.stored.origin, each)) for each in ids)))

    def add(self, judgement: Judgement, doubt: Doubt | None) -> Value:
        """A difference stays excused until it is reported."""
        spot, charts = judgement.spot, self._charts
        state = passing_state(spot.stored.record.role, judgement.difference)
        value = Value(_tensor(spot), spot.stored.record.step, state, packed(judgement.ranks))
        value.type_name, value.line = judgement.type_name, charts.values.line_of(spot.stored)
        for leaf in _leaves(spot):
            value.type_name = value.type_name or leaf.type_name
            value.producers, value.maybe = (self._tensors(spot, ids) for ids in (leaf.producers, leaf.maybe))
        # A fault that no measurement found has no error.
        if judgement.type_name or not judgement.finding:
            note_ruling(value, judgement.ruling)
        if doubt and not doubt.is_suspicious:
            value.state = State.LEFT_OUT if doubt.is_note else State.UNJUDGED
            add_note(value, doubt.reason)
        elif judgement.finding and judgement.cause is not judgement and not doubt:
            value.state = State.WRONG
            add_note(value, f"it follows from {judgement.cause.spot.words}")
            value.producers = list(dict.fromkeys([_tensor(judgement.cause.spot), *value.producers]))
        elif judgement.finding:
            value.state = State.EXCUSED
        if value.state is not State.EXCUSED:
            charts.map.mark(value.step, judgement.ranks, value.state, value)
        return charts.values.add(value)
