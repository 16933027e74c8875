"""What the HTML page draws, gathered in bounded memory however long the run is."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from easy_debug.base.text import shorten

_POINTS, _NAMES, _STEPS, _RANK_BINS = 1500, 4000, 128, 64
# The states of a cell in the map of steps against ranks. A worse one hides a better one.
EQUAL, CLOSE, UNJUDGED, WRONG = 1, 2, 3, 4


def _finite(value: float) -> float:
    return float(f"{min(value, 1e6):.3g}") if value == value else 1e6


class Charts:
    def __init__(self, steps: list[int] | None = None, world_size: int = 1):
        self._points: list[list[Any]] = []
        self._each, self._seen = 1, 0
        self._names: dict[str, list[Any]] = {}
        steps = steps or []
        self._steps_each = math.ceil(len(steps) / _STEPS) or 1
        self._columns = {step: number // self._steps_each for number, step in enumerate(steps)}
        self._labels = steps[:: self._steps_each]
        self._ranks_each = math.ceil(world_size / _RANK_BINS)
        self._world_size = world_size
        self._cells = [[0] * len(self._labels) for _ in range(math.ceil(world_size / self._ranks_each))]

    def point(self, step: int | None, label: str, error: float, limit: float, wrong: bool) -> None:
        """Add the next error in the order of execution. Neighbours that must share a point keep their worst."""
        point = [step, shorten(label), _finite(error), _finite(limit), wrong]
        if self._seen % self._each:
            self._points[-1] = _worse(self._points[-1], point)
        else:
            self._points.append(point)
        self._seen += 1
        if len(self._points) == 2 * _POINTS and not self._seen % self._each:
            self._points = [_worse(*self._points[at : at + 2]) for at in range(0, 2 * _POINTS, 2)]
            self._each *= 2

    def name(self, name: str, error: float = 0.0, wrong: bool = False) -> None:
        if name in self._names or len(self._names) < _NAMES * (1 + wrong):
            row = self._names.setdefault(name, [0.0, 0])
            row[:] = max(row[0], _finite(error)), row[1] + wrong

    def mark(self, step: int | None, ranks: Iterable[int], state: int) -> None:
        if step in self._columns:
            column = self._columns[step]
            for row in {rank // self._ranks_each for rank in ranks if rank < self._world_size}:
                self._cells[row][column] = max(self._cells[row][column], state)

    def data(self) -> dict[str, Any]:
        grid = {"steps": self._labels, "steps_each": self._steps_each, "ranks_each": self._ranks_each}
        return {
            "errors": self._points,
            "errors_each": self._each,
            "names": [[shorten(name, 200), *row] for name, row in self._names.items()],
            "map": grid | {"cells": self._cells} if self._labels else None,
        }


def _worse(a: list[Any], b: list[Any]) -> list[Any]:
    # Of two findings the earlier is the cause.
    return a if a[4] or (not b[4] and a[2] >= b[2]) else b
