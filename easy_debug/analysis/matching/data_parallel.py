"""Finds ranks of a data-parallel group that hold the same value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.schema.layouts import Axis
from easy_debug.schema.leaf import Leaf
from easy_debug.store.runs.stored_record import StoredRecord


class DataParallelTwins:
    def __init__(self, outcome: Outcome):
        self._outcome = outcome
        self._has_candidates = self._has_compared = False
        self._sizes: Counter[Hashable] = Counter()
        self._holders: dict[Hashable, tuple[StoredRecord, set[int]]] = {}

    def add(self, stored: StoredRecord, leaves: list[Leaf]) -> None:
        """Take the leaves of a record by which it is to be compared. Ranks in no known group are passed over."""
        group = stored.origin.facts.groups.get(Axis.DATA)
        self._has_candidates = True
        if group is not None:
            place = stored.record.name, stored.record.micro, group
            self._sizes[place] += 1
            self._holders.setdefault((place, *(leaf.signature for leaf in leaves)), (stored, set()))[1].add(
                stored.rank
            )

    def end_step(self) -> list[tuple[StoredRecord, list[int]]]:
        """Return each value that several ranks hold: one's record of it, and those ranks."""
        self._outcome.compared += sum(size > 1 for size in self._sizes.values())
        self._has_compared |= any(size > 1 for size in self._sizes.values())
        twins = [(stored, sorted(ranks)) for stored, ranks in self._holders.values() if len(ranks) > 1]
        self._sizes, self._holders = Counter(), {}
        return twins

    def why_none_compared(self) -> str | None:
        if self._has_compared:
            return None
        return (
            "no data-parallel group is known" if self._has_candidates else "nothing that it looks at was recorded"
        )
