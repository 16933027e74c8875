"""What the HTML page draws, gathered in bounded memory however long the run is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from easy_debug.schema.collectives import Call
from easy_debug.schema.record import Site

_POINTS, _NAMES, _STEPS, _RANK_BINS = 1500, 4000, 128, 64


class State(IntEnum):
    """Of a cell in the map of steps against ranks. A worse one hides a better one."""

    EMPTY = 0
    EQUAL = 1
    CLOSE = 2
    UNJUDGED = 3
    WRONG = 4


class Point(NamedTuple):
    step: int | None
    label: str
    error: float
    limit: float
    wrong: bool


@dataclass
class NameSummary:
    error: float = 0.0
    findings: int = 0


@dataclass
class LastCalls:
    """Ranks that ended alike: their last calls, each with whether it is still pending."""

    ranks: list[int]
    calls: list[tuple[Call, bool]]
    exception: str | None
    has_ended: bool
    stack: str


def _drawable(error: float) -> float:
    return math.inf if math.isnan(error) else error


def _worse(a: Point, b: Point) -> Point:
    # Of two findings the earlier is the cause.
    return a if a.wrong or (not b.wrong and a.error >= b.error) else b


class Charts:
    def __init__(self, steps: Sequence[int] = (), world_size: int = 1):
        self.points: list[Point] = []
        self.values_per_point = 1
        self.names: dict[str, NameSummary] = {}
        self.last_calls: list[LastCalls] = []
        self.steps_per_column = math.ceil(len(steps) / _STEPS) or 1
        self.ranks_per_row = math.ceil(world_size / _RANK_BINS)
        self.column_steps = list(steps[:: self.steps_per_column])
        self.cells = [
            [State.EMPTY] * len(self.column_steps) for _ in range(math.ceil(world_size / self.ranks_per_row))
        ]
        self._columns = {step: number // self.steps_per_column for number, step in enumerate(steps)}
        self._world_size = world_size
        self._values = 0

    def point(self, step: int | None, label: str, error: float, limit: float, wrong: bool) -> None:
        """Add the next error in the order of execution. Neighbours that must share a point keep their worst."""
        point = Point(step, label, _drawable(error), _drawable(limit), wrong)
        if self._values % self.values_per_point:
            self.points[-1] = _worse(self.points[-1], point)
        else:
            self.points.append(point)
        self._values += 1
        if len(self.points) == 2 * _POINTS and not self._values % self.values_per_point:
            self.points = list(map(_worse, self.points[::2], self.points[1::2]))
            self.values_per_point *= 2

    def name(self, site: Site, leaf: str, error: float = 0.0, wrong: bool = False) -> None:
        name = ".".join(filter(None, (site.name, leaf))) if site.role.traits.freeform else site.name
        if name in self.names or len(self.names) < (2 * _NAMES if wrong else _NAMES):
            summary = self.names.setdefault(name, NameSummary())
            summary.error = max(summary.error, _drawable(error))
            summary.findings += int(wrong)

    def mark(self, step: int | None, ranks: Iterable[int], state: State) -> None:
        if step in self._columns:
            column = self._columns[step]
            for row in {rank // self.ranks_per_row for rank in ranks if rank < self._world_size}:
                self.cells[row][column] = max(self.cells[row][column], state)
