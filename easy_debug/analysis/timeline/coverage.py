"""Says which steps of a run at level auto could be judged only in part."""

from __future__ import annotations

from easy_debug.base.selection import name_numbers
from easy_debug.base.text import count
from easy_debug.schema.record import Record
from easy_debug.store.runs.index import Index


class Coverage:
    def __init__(self) -> None:
        self._partial: set[int] = set()
        self._thinned: set[int] = set()

    def take(self, index: Index, step: int, records: list[Record]) -> None:
        if index.facts.auto and any(record.partial for record in records):
            (self._thinned if any(record.thinned for record in records) else self._partial).add(step)

    def notes(self) -> list[str]:
        parts = []
        if self._partial:
            parts.append(f"in {count(len(self._partial), 'step')} the parameters were checked in turn")
        if self._thinned:
            parts.append(f"of {name_numbers('step', self._thinned)} only norms, batches and losses are left")
        return [f"level auto: {'; '.join(parts)}"] if parts else []
