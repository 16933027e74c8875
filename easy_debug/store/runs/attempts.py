"""Which processes of a run were started together. An elastic job may come back with other ranks."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from easy_debug.store.runs.index import STEP, Index


@dataclass(eq=False)
class Attempt:
    """One start of the job."""

    # None if no process knew it.
    told_size: int | None
    number: int = 0
    # Each rank's own process.
    processes: dict[int, Index] = field(default_factory=dict)
    # The indexes that began in it, with those of workers.
    begun: list[Index] = field(default_factory=list)

    def add(self, index: Index) -> None:
        self.begun.append(index)
        if index.worker is None:
            self.processes[index.rank] = index

    @functools.cached_property
    def indexes(self) -> frozenset[Index]:
        return frozenset([*self.begun, *self.processes.values()])

    @functools.cached_property
    def ranks(self) -> frozenset[int]:
        return frozenset(index.rank for index in self.indexes)

    @functools.cached_property
    def steps(self) -> set[int]:
        return set().union(*(index.spans[:, STEP].tolist() for index in self.begun))

    @property
    def world_size(self) -> int:
        return self.told_size or max(self.ranks) + 1

    @property
    def absent_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - self.ranks)


def _size(index: Index, sized: Sequence[Index]) -> int | None:
    """A process that died before its group was up has the size of those that started with it."""
    if index.world_size or not sized:
        return index.world_size
    return min(sized, key=lambda other: abs(other.header.started - index.header.started)).world_size


def _first_step(index: Index) -> float:
    return index.spans[0, STEP] if len(index.spans) else math.nan


def _distance(index: Index, other: Index) -> tuple[bool, float]:
    """The step at which they began goes first, as hosts' clocks may differ."""
    return _first_step(index) != _first_step(other), abs(index.header.started - other.header.started)


def _line_up(own: Sequence[Index], attempts: Sequence[Attempt]) -> None:
    """Take one rank's processes. They keep their order, so only a rank that missed an attempt leaves a choice."""
    earliest = 0
    for left, index in zip(range(len(own) - 1, -1, -1), own):
        choices = [
            (_distance(index, attempts[place].begun[0]), place) for place in range(earliest, len(attempts) - left)
        ]
        place = min(choices)[1]
        attempts[place].add(index)
        earliest = place + 1


def _add_worker(index: Index, attempts: Sequence[Attempt]) -> None:
    with_parent = [attempt for attempt in attempts if index.rank in attempt.processes] or attempts
    parents = [
        (attempt.processes.get(index.rank) or (attempt.begun or [index])[0], attempt) for attempt in with_parent
    ]
    earlier = [attempt for parent, attempt in parents if parent.header.started <= index.header.started]
    (earlier[-1] if earlier else with_parent[0]).add(index)


def _of_one_size(indexes: Sequence[Index], size: int | None) -> list[Attempt]:
    own = (index for index in indexes if index.worker is None)
    by_rank = [list(group) for _, group in itertools.groupby(own, lambda index: index.rank)]
    longest, *others = sorted(by_rank, key=len, reverse=True) or [[]]
    attempts = [Attempt(size) for _ in longest] or [Attempt(size)]
    for attempt, index in zip(attempts, longest):
        attempt.add(index)
    for of_rank in others:
        _line_up(of_rank, attempts)
    for index in indexes:
        if index.worker is not None:
            _add_worker(index, attempts)
    return attempts


def _carry_on(earlier: Attempt, later: Attempt) -> None:
    """A rank may open a new index by itself. Those that are seen to write on beside it have not been restarted."""
    starts = {index.header.host: index.header.started for index in later.begun}
    for rank, index in earlier.processes.items():
        if index.last_time > starts.get(index.header.host, math.inf) and not index.failure:
            later.processes.setdefault(rank, index)


def _started(attempt: Attempt) -> float:
    """By its lowest rank, whose starts are in order whatever the clocks say if they share a folder."""
    return min((index.rank, index.header.started) for index in attempt.processes.values() or attempt.begun)[1]


def find_attempts(indexes: Iterable[Index]) -> list[Attempt]:
    """Return them oldest first, and give each index the number of the one that it began in."""
    ordered = sorted(indexes, key=lambda index: (index.rank, index.header.started))
    sized = [index for index in ordered if index.world_size]
    by_size: dict[int | None, list[Index]] = {}
    for index in ordered:
        by_size.setdefault(_size(index, sized), []).append(index)
    of_each_size = [_of_one_size(alike, size) for size, alike in by_size.items()]
    attempts = list(heapq.merge(*of_each_size, key=_started))
    for number, attempt in enumerate(attempts):
        attempt.number = number
        for index in attempt.begun:
            index.attempt = number
    for earlier, later in itertools.pairwise(attempts):
        if earlier.told_size == later.told_size:
            _carry_on(earlier, later)
    return attempts
