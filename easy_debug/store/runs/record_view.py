"""Records as `run.records()` hands them to users."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from easy_debug.base.errors import DamagedError, NoValueError
from easy_debug.base.text import count
from easy_debug.schema import codec
from easy_debug.schema.collectives import Call
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place
from easy_debug.store.formats.detection import for_user, load_file
from easy_debug.store.runs.index import COUNT, Index
from easy_debug.store.runs.loose_files import LooseRecord
from easy_debug.store.runs.stored_record import StoredRecord


class StatsView(dict):
    """Statistics by key or by attribute, with the counts always present."""

    def __init__(self, stats: Stats):
        names = ("min", "max", "mean", "norm", "nan", "inf", "neg_inf", *(["rough"] if stats.rough else []))
        super().__init__({name: getattr(stats, name) for name in names})

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class RecordView:
    """One captured value. Only `load` reads it. `shape`, `dtype` and `stats` are None unless it has one leaf."""

    def __init__(self, record: Record, index: Index, call: Call | None = None):
        self.stored, self._call = StoredRecord(record, index), call
        self.name, self.step, self.phase, self.source = record.name, record.step, record.role.phase, record.source
        self.rank, self.attempt, self.call = index.rank, index.attempt, record.call
        only = record.leaves[0] if len(record.leaves) == 1 else None
        self.shape = only.tensor_shape if only else None
        self.dtype = only.dtype if only else None
        self._stats = only.stats if only and only.is_tensor else None

    @classmethod
    def of_call(cls, call: Call, index: Index, leaves: list[Leaf]) -> RecordView:
        record = Record(
            step=call.step, role=Role.COLLECTIVE, name=call.op, call=call.number, source=call.source, leaves=leaves
        )
        return cls(record, index, call)

    @property
    def stats(self) -> StatsView | None:
        return None if self._stats is None else StatsView(self._stats)

    @property
    def line(self) -> dict[str, Any]:
        """Every field, as the format page describes them."""
        record = self.stored.record
        fields = codec.as_json(record.plain() if isinstance(record, LooseRecord) else record)
        return (codec.as_json(self._call) | fields) if self._call else fields

    @property
    def leaves(self) -> list[dict[str, Any]]:
        return self.line["leaves"]

    def load(self, allow_pickle: bool = False) -> Any:
        """Return the value, after checking its digest. A watcher's record of several tensors is a dict."""
        record = self.stored.record
        try:
            return self._load(allow_pickle)
        except NoValueError as error:
            raise NoValueError(
                f"{place(record.role, self.name)} at step {self.step} has no value: {error}"
            ) from None

    def _load(self, allow_pickle: bool) -> Any:
        stored, record = self.stored, self.stored.record
        if isinstance(record, LooseRecord):
            return load_file(record.path, allow_pickle)
        if file := stored.value_file():
            value = file.load(record.leaves)
            if file.name.endswith(".txt"):
                return value
            return load_file(file.path, allow_pickle) if os.path.isfile(file.path) else for_user(value)
        if not record.leaves:
            raise NoValueError(stored.why_no_value())
        values = {leaf.path: for_user(stored.stored(leaf).load()) for leaf in record.leaves}
        is_bare = len(values) == 1 and (not record.role.traits.freeform or "" in values)
        return next(iter(values.values())) if is_bare else values

    def __repr__(self) -> str:
        leaves = self.stored.leaves
        what = leaves[0].type_name if len(leaves) == 1 else f"{len(leaves)} leaves"
        return f"<Record {self.phase} {self.name!r}, step {self.step}, rank {self.rank}, {what}>"


class RecordList(Sequence[RecordView]):
    """Records that are parsed when they are asked for."""

    def __init__(self, spans: list[tuple[Index, np.ndarray]]):
        self._spans = spans
        self._stops = np.cumsum([span[0, COUNT] for _, span in spans], dtype=np.int64)

    def stored(self) -> Iterator[StoredRecord]:
        """Yield the extra records too, which the sequence itself leaves out."""
        return (StoredRecord(record, index) for index, span in self._spans for record in index.read_spans(span))

    def __len__(self) -> int:
        return int(self._stops[-1]) if self._spans else 0

    def __iter__(self) -> Iterator[RecordView]:
        return (RecordView(*stored) for stored in self.stored() if not stored.record.extra)

    @overload
    def __getitem__(self, which: int) -> RecordView: ...
    @overload
    def __getitem__(self, which: slice) -> list[RecordView]: ...
    def __getitem__(self, which: int | slice) -> RecordView | list[RecordView]:
        if not isinstance(which, slice):
            position = range(len(self))[which]
            return self[position : position + 1][0]
        positions = range(len(self))[which]
        if not positions:
            return []
        first, last = np.searchsorted(self._stops, sorted((positions[0], positions[-1])), side="right")
        records = list(RecordList(self._spans[first : last + 1]))
        start = self._stops[first - 1] if first else 0
        if len(records) != self._stops[last] - start:
            raise DamagedError(next(message for index, _ in self._spans for message in index.damage))
        return [records[position - start] for position in positions]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and [r.line for r in self] == [getattr(r, "line", r) for r in other]

    def __repr__(self) -> str:
        return f"<{count(len(self), 'record')}>"
