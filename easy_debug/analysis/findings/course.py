"""A run over time, for the page. NaN stands for what was not recorded, and infinity for what was not finite."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from easy_debug.schema.roles import Role

_MOST_POINTS, _MOST_CELLS, _MOST_COLUMNS = 20_000, 200_000, 256
_MOST_CURVES, _SPARE_LAYERS = 12, 1000


class Layers:
    """The largest root mean square of each name in each stretch of steps."""

    def __init__(self, steps: int, names: int):
        self.steps_each = math.ceil(steps / min(max(_MOST_CELLS // names, 1), _MOST_COLUMNS))
        self.rows: dict[str, int] = {}
        self.has_more = False
        self._sizes = np.full((names + _SPARE_LAYERS, math.ceil(steps / self.steps_each)), np.nan)

    def add(self, at: int, sizes: Mapping[str, float]) -> None:
        rows, column = self.rows, self._sizes[:, at // self.steps_each]
        if not sizes.keys() <= rows.keys():
            for name in sizes:
                if name not in rows and len(rows) < len(column):
                    rows[name] = len(rows)
            self.has_more |= not sizes.keys() <= rows.keys()
            sizes = {name: size for name, size in sizes.items() if name in rows}
        places = [rows[name] for name in sizes]
        column[places] = np.fmax(column[places], list(sizes.values()))

    @property
    def sizes(self) -> np.ndarray:
        return self._sizes[: len(self.rows)]


class Course:
    def __init__(self, steps: Sequence[int]):
        self.steps = steps
        self.steps_each = math.ceil(len(steps) / _MOST_POINTS) or 1
        # By what is measured, and by which of several, such as the groups of an optimizer.
        self.curves: dict[str, dict[str, np.ndarray]] = {}
        self.layers: dict[Role, Layers] = {}

    def add_point(self, at: int, what: str, number: float, which: str = "") -> None:
        """`at` is the step's place among the steps."""
        curves = self.curves.setdefault(what, {})
        if which not in curves and len(curves) < _MOST_CURVES:
            curves[which] = np.full(math.ceil(len(self.steps) / self.steps_each), np.nan)
        if which in curves:
            points, place = curves[which], at // self.steps_each
            points[place] = np.fmax(points[place], number if math.isfinite(number) else math.inf)

    def add_layers(self, at: int, role: Role, sizes: Mapping[str, float]) -> None:
        if role not in self.layers:
            self.layers[role] = Layers(len(self.steps), len(sizes))
        self.layers[role].add(at, sizes)
