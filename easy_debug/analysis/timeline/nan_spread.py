"""Notes for the page where and when a NaN or an infinity reaches each rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from easy_debug.analysis.findings.charts import Caught, Charts
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.values import State, Tensor, Value, packed
from easy_debug.base.text import number
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site
from easy_debug.store.runs.stored_record import StoredRecord

_SKIPPED = "the loss scaler skipped this step"


def _holds(leaf: Leaf) -> str:
    stats = leaf.counts
    if stats.nonfinite and (stats.rough or not leaf.is_tensor):
        return "it holds a NaN" if stats.nan else "it holds an infinity"
    if stats.nonfinite:
        return f"{stats.nan:,} NaN and {stats.inf:,} infinite among {leaf.size:,} elements"
    if stats.min is not None:
        return f"from {number(stats.min)} to {number(stats.max)}"
    return "" if stats.norm is None else f"its norm is {number(stats.norm)}"


class Spread:
    def __init__(self, charts: Charts):
        self._charts = charts
        # Of this step, each rank's first spoilt leaf.
        self.spoilt: dict[int, tuple[StoredRecord, Leaf]] = {}
        self._caught: dict[int, Value] = {}
        self._touched: set[int] = set()
        self._has_begun = False

    def _value(self, tensor: Tensor, stored: StoredRecord, leaf: Leaf, state: State, ranks: list[int]) -> Value:
        values = self._charts.values
        value = Value(tensor, stored.record.step, state, packed(ranks), note=_holds(leaf))
        value.type_name, value.line = stored.type_name(leaf), values.line_of(stored)
        return values.add(value)

    def trace(self, finding: Finding, records: Mapping[Site, StoredRecord], origin: Leaf) -> None:
        """Note the whole step of the rank on which it began, so that a reader can follow it from value to value."""
        tensors = {
            leaf.id: (site, leaf.path) for site, stored in records.items() for leaf in stored.leaves if leaf.id
        }
        for site, stored in records.items():
            for leaf in stored.leaves:
                if leaf is not origin and leaf.counts.nan_count is None and not leaf.counts.nonfinite:
                    continue
                state = State.NONFINITE if leaf.is_harmful else State.SOUND
                value = self._value((site, leaf.path), stored, leaf, state, [stored.rank])
                value.producers, value.maybe = (
                    [tensors[each] for each in ids if each in tensors] for ids in (leaf.producers, leaf.maybe)
                )
                finding.value = value if leaf is origin else finding.value

    def reaches(self, first_leaves: Mapping[int, tuple[StoredRecord, Leaf]]) -> None:
        if self._has_begun:
            self.spoilt = {**first_leaves, **self.spoilt}

    def begins(self, finding: Finding) -> None:
        self._has_begun = True
        self._caught |= dict.fromkeys(finding.ranks, finding.value) if finding.value else {}

    def end_step(self, touched: Iterable[int], is_skipped: bool) -> None:
        """`touched` are the ranks that held one anywhere, even by design."""
        self._touched.update(touched)
        alike: dict[Tensor, list[int]] = {}
        for rank, ((record, _), leaf) in sorted(self.spoilt.items()):
            alike.setdefault((Site(record.role, record.name), leaf.path), []).append(rank)
        for tensor, ranks in alike.items():
            state = State.EXCUSED if is_skipped else State.NONFINITE
            value = self._value(tensor, *self.spoilt[ranks[0]], state, ranks)
            self._charts.map.mark(value.step, ranks, state, value)
            if is_skipped:
                value.note += f"; {_SKIPPED}"
            else:
                self._caught = dict.fromkeys(ranks, value) | self._caught
        self.spoilt = {}

    def finish(self, ranks: set[int]) -> None:
        self._charts.spared = sorted(ranks - self._touched)
        by_value: dict[Value, list[int]] = {}
        for rank, value in sorted(self._caught.items()):
            by_value.setdefault(value, []).append(rank)
        caught = (Caught(ranks, value) for value, ranks in by_value.items())
        self._charts.caught = sorted(caught, key=lambda each: each.value.order)
