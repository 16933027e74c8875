"""The order of execution across ranks, and which of a name's calls are the same call."""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from easy_debug.schema.record import EVAL_LANE, Record, Site
from easy_debug.schema.roles import PASS_ROLES, STEP_ORDER, Role, StepPart
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord

Item = TypeVar("Item", bound=Hashable)
# Each rank's records of one step, in the order in which they ran.
ByRank = dict[int, dict[Site, StoredRecord]]
# The start of a `Site`: role, name and lane. A plain tuple, since a scan makes one for every record.
Name = tuple[Role, str, str]
_MOST_CELLS = 500_000


def _lanes(index: Index) -> list[str]:
    """Return the lanes of a process's training, its evaluation, and what it generates beside training."""
    return [f"{index.worker or ''} {lane}".strip() for lane in ("", EVAL_LANE, f"generating {EVAL_LANE}")]


def by_site(writers: Iterable[tuple[Index, list[Record]]], rename: Callable[[str], str] = str) -> ByRank:
    by_rank: ByRank = {}
    counts: Counter[tuple[int, Site]] = Counter()
    for index, records in writers:
        sites, lanes = by_rank.setdefault(index.rank, {}), _lanes(index)
        for record in records:
            lane = lanes[record.is_eval + record.generating]
            site = Site(record.role, rename(record.name), lane, record.micro)
            call = record.call
            if record.role not in PASS_ROLES:
                # The writer's count starts again when a job returns to a step, or a worker comes back.
                call = counts[index.rank, site]
                counts[index.rank, site] += 1
            while (numbered := Site(*site[:4], call)) in sites:
                call += 1
            sites[numbered] = StoredRecord(record, index)
    return by_rank


def names_of(index: Index, records: Iterable[Record]) -> list[Name]:
    lanes = _lanes(index)
    return [(record.role, record.name, lanes[record.is_eval + record.generating]) for record in records]


def merge_orders(sequences: Iterable[Iterable[Item]]) -> list[Item]:
    """Join sequences into one. What is new goes as late as its successors allow, as later stages do."""
    merged: list[Item] = []
    known: set[Item] = set()
    for sequence in sequences:
        before: dict[Item, list[Item]] = {}
        waiting: list[Item] = []
        for item in dict.fromkeys(sequence):
            if item not in known:
                waiting.append(item)
            elif waiting:
                before[item], waiting = waiting, []
        if before or waiting:
            merged = [new for item in merged for new in (*before.get(item, ()), item)] + waiting
            known = set(merged)
    return merged


class _Section(NamedTuple):
    """Sorts the parts of a step over pipeline stages."""

    part: int
    micro: int
    is_backward: bool
    stage: int


def _section(site: Site, stage: int) -> _Section | None:
    """Return None for a record that stays with what came before it."""
    part = site.role.traits.part
    if part is StepPart.FORWARD:
        return _Section(1, site.micro, False, stage)
    if part is StepPart.BACKWARD:
        return _Section(1, site.micro, True, -stage)
    return _Section(2, 0, False, stage) if part is StepPart.UPDATE else None


def execution_order(sequences: Iterable[tuple[int, Sequence[Site]]]) -> list[tuple[int, Site]]:
    """Take each rank's stage and sites. Forward passes go up the stages, and backward passes down."""
    by_stage: dict[int, list[Sequence[Site]]] = {}
    for stage, sites in sequences:
        by_stage.setdefault(stage, []).append(sites)
    if len(by_stage) == 1:
        return [(stage, site) for stage, of_stage in by_stage.items() for site in merge_orders(of_stage)]
    places: dict[tuple[int, Site], tuple[_Section, int]] = {}
    for stage, of_stage in by_stage.items():
        section = _Section(0, 0, False, stage)
        for number, site in enumerate(merge_orders(of_stage)):
            section = _section(site, stage) or section
            places[stage, site] = section, number
    return sorted(places, key=places.__getitem__)


def order_of(by_rank: ByRank, stages: Mapping[int, int]) -> list[tuple[int, Site]]:
    return execution_order((stages.get(rank, 0), list(by_rank[rank])) for rank in sorted(by_rank))


def _numbered(names: Sequence[Name]) -> list[Site]:
    seen: Counter[Name] = Counter()
    sites = []
    for name in names:
        sites.append(Site(*name, call=seen[name]))
        seen[name] += 1
    return sites


class StepOrder:
    """The order of one step over any number of ranks. It keeps no records, and is worked out only if asked."""

    def __init__(self) -> None:
        # Ranks that did the same share one sequence.
        self._sequences: dict[tuple[int, tuple[Name, ...]], tuple[int, tuple[Name, ...]]] = {}
        self._writers: dict[Index, tuple[int, tuple[Name, ...], list[int]]] = {}

    def take(self, index: Index, records: list[Record]) -> None:
        key = index.facts.stage or 0, tuple(names_of(index, records))
        self._writers[index] = (*self._sequences.setdefault(key, key), [record.seq for record in records])

    @property
    def ranks(self) -> set[int]:
        return {index.rank for index in self._writers}

    @functools.cached_property
    def _places(self) -> dict[tuple[int, Site], int]:
        longest_first = sorted(self._sequences, key=lambda sequence: -len(sequence[1]))
        order = execution_order((stage, _numbered(names)) for stage, names in longest_first)
        return {place: number for number, place in enumerate(order)}

    def of_call(self, stage: int, name: Name, call: int) -> int:
        """Return the place of a name's nth record."""
        return self._places.get((stage, Site(*name, call=call)), len(self._places))

    def of_record(self, stored: StoredRecord) -> int:
        stage, names, numbers = self._writers[stored.origin]
        at = bisect.bisect_left(numbers, stored.record.seq)
        if stored.record.seq < 0 and stored.record.stands_in:  # It goes before the records of later phases.
            order = STEP_ORDER[stored.record.role]
            at = next((at for at, name in enumerate(names) if STEP_ORDER.get(name[0], -1) > order), len(names))
        if at == len(names):
            return len(self._places)
        return self.of_call(stage, names[at], names[:at].count(names[at]))


def match_calls(fewer: int, more: int, cost: Callable[[int, int], float]) -> list[int]:
    """Return which of `more` calls each of `fewer` calls is, so that a skipped one shifts nothing."""
    spare = more - fewer
    if not fewer or not spare or fewer * (spare + 1) > _MOST_CELLS:
        return list(range(fewer))
    # totals[call][skipped] is the least cost of the calls up to this one, if it has skipped so many.
    totals: list[list[float]] = []
    for call in range(fewer):
        row, least = [], math.inf if call else 0.0
        for skipped in range(spare + 1):
            if call:
                least = min(least, totals[-1][skipped])
            row.append(least + cost(call, call + skipped))
        totals.append(row)
    matched, skipped = [], spare
    for call in reversed(range(fewer)):
        skipped = min(range(skipped + 1), key=totals[call].__getitem__)
        matched.append(call + skipped)
    return matched[::-1]
