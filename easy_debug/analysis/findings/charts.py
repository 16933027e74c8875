"""What the HTML page draws, gathered in bounded memory however long the run is."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from easy_debug.analysis.findings.course import Course
from easy_debug.analysis.findings.values import Line, State, Value, Values
from easy_debug.schema.collectives import Call

_COLUMNS, _ROWS = 128, 64


class StepMap:
    """Steps against ranks. A cell has the worst that was seen there, and the value that it was seen in."""

    def __init__(self, steps: Sequence[int], world_size: int):
        self.steps, self.world_size = steps, world_size
        self.steps_each = math.ceil(len(steps) / _COLUMNS) or 1
        self.ranks_each = math.ceil(world_size / _ROWS)
        self.cells: dict[tuple[int, int], tuple[State, Value | None]] = {}
        self._columns = {step: number // self.steps_each for number, step in enumerate(steps)}

    def column_of(self, step: int) -> int | None:
        return self._columns.get(step)

    def mark(self, step: int | None, ranks: Iterable[int], state: State, value: Value | None = None) -> None:
        if step not in self._columns:
            return
        column, cells = self._columns[step], self.cells
        for row in {rank // self.ranks_each for rank in ranks if rank < self.world_size}:
            known = cells.get((row, column))
            if (
                known is None
                or state > known[0]
                or (state is known[0] and value and (known[1] is None or value.outranks(known[1])))
            ):
                cells[row, column] = state, value


@dataclass
class LastCalls:
    """Ranks that ended alike: their last calls, each with whether it is still pending."""

    ranks: list[int]
    # Whether the first finding on a collective names them, and whether that says that others wait for them.
    is_at_fault: bool
    is_absent: bool
    calls: list[tuple[Call, bool]]
    exception: str | None
    has_ended: bool
    # Where they raised, or last stood still.
    line: Line
    stack: str


class Caught(NamedTuple):
    """The first value of some ranks that a NaN or an infinity spoils."""

    ranks: list[int]
    value: Value


class Charts:
    def __init__(self, steps: Sequence[int] = (), world_size: int = 1):
        self.values, self.map = Values(), StepMap(steps, world_size)
        self.last_calls: list[LastCalls] = []
        self.caught: list[Caught] = []
        # The ranks that were read, and never held a NaN or an infinity that could do harm.
        self.spared: list[int] = []
        self.course: Course | None = None
