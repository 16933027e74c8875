"""Sorts the records of a step among the calls of a model that made them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.timeline.order import ByRank
from easy_debug.schema.record import Site, is_inside
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord


class Stream(NamedTuple):
    """The calls of one model that have one purpose, such as training or evaluation."""

    model: str
    lane: str


@dataclass(eq=False)
class ModelCall:
    """One call of a whole model, or of a pipeline's stage, on one rank."""

    stream: Stream
    entry: StoredRecord
    # Counts the stream's calls on its rank. `generate()` makes many in one pass.
    number: int
    micro: int
    # Its records, in order.
    sites: list[Site] = field(default_factory=list)
    records: list[StoredRecord] = field(default_factory=list)
    # What `generate()` returned, if this was the last call that it made.
    result: StoredRecord | None = None
    has_gradients: bool = False

    def covers(self, name: str) -> bool:
        return name == self.stream.model or is_inside(name, self.stream.model)


class _CallsOfRank:
    def __init__(self, records: dict[Site, StoredRecord]):
        self.calls: list[ModelCall] = []
        self._counts: dict[tuple[Stream, int | None], int] = {}
        # The latest call of each model, by lane and micro-batch, and the call that made each output.
        self._latest: dict[tuple[str, int], dict[str, ModelCall]] = {}
        self._makers: dict[Site, ModelCall] = {}
        for site, stored in records.items():
            if stored.record.is_model_input:
                self._begin(site, stored)
            if call := self._owner(site, stored.record.call):
                self._add(call, site, stored)

    def _begin(self, site: Site, entry: StoredRecord) -> None:
        stream = Stream(site.name, site.lane)
        key = stream, entry.record.stage
        number = self._counts[key] = self._counts.get(key, -1) + 1
        self.calls.append(ModelCall(stream, entry, number, site.micro))
        latest = self._latest.setdefault((site.lane, site.micro), {})
        latest.pop(site.name, None)
        latest[site.name] = self.calls[-1]

    def _owner(self, site: Site, number: int) -> ModelCall | None:
        role = site.role
        if role is Role.DUMP:
            return self.calls[-1] if self.calls else None
        if role is Role.GRAD_OUTPUT:
            return self._makers.get(site._replace(role=Role.OUTPUT, call=number))
        if not (role.traits.of_call or role in (Role.LOSS, Role.TOKENS)):
            return None
        candidates = reversed(self._latest.get((site.lane, site.micro), {}).values())
        if role is Role.LOSS:
            return next(candidates, None)
        return next((call for call in candidates if call.covers(site.name)), None)

    def _add(self, call: ModelCall, site: Site, stored: StoredRecord) -> None:
        call.sites.append(site)
        call.records.append(stored)
        if site.role is Role.OUTPUT:
            self._makers[site._replace(call=stored.record.call)] = call
        elif site.role is Role.TOKENS:
            call.result = stored
        call.has_gradients |= site.role in (Role.GRAD_OUTPUT, Role.LOSS)


def calls_by_stream(by_rank: ByRank) -> dict[Stream, list[ModelCall]]:
    streams: dict[Stream, list[ModelCall]] = {}
    for _, records in sorted(by_rank.items()):
        for call in _CallsOfRank(records).calls:
            streams.setdefault(call.stream, []).append(call)
    return streams


def as_micro_batches(by_rank: ByRank, calls: list[ModelCall]) -> None:
    """Make each call of one stream a micro-batch of its own, so that a module's records pair across them."""
    moved: dict[int, dict[Site, Site]] = {}
    for call in calls if any(call.number != call.micro for call in calls) else ():
        firsts: dict[tuple[Role, str], int] = {}
        renumbered = moved.setdefault(call.entry.rank, {})
        for site in call.sites:
            if site.role is Role.TOKENS:
                renumbered[site] = site._replace(micro=call.number)
            elif site.role.traits.of_call:
                role = Role.OUTPUT if site.role is Role.GRAD_OUTPUT else site.role
                first = firsts.setdefault((role, site.name), site.call)
                renumbered[site] = site._replace(micro=call.number, call=site.call - first)
        call.sites = [renumbered.get(site, site) for site in call.sites]
    for rank, renumbered in moved.items():
        by_rank[rank] = {renumbered.get(site, site): stored for site, stored in by_rank[rank].items()}
