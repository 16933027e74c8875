"""The recent past of many sizes at once, in memory that does not grow with the steps."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

# So many steps are kept, and so many must have a value before anything is said.
WINDOW, LEAST_STEPS = 32, 10


class Departure(NamedTuple):
    size: float
    # The largest in the window, and how many steps have a value there.
    usual: float
    steps: int
    # The largest over the median. A size that swings widely must leave by more.
    swing: float

    def exceeds(self, factor: float) -> bool:
        return self.size > self.usual * max(factor, self.swing**3)


class History:
    def __init__(self) -> None:
        self._columns: dict[Hashable, int] = {}
        self._past = np.full((WINDOW, 0), np.nan)
        self.steps = 0

    def add(self, sizes: Mapping[Hashable, float], least_factor: float) -> dict[Hashable, Departure]:
        """Take one step's sizes. Return, in their order, those that are so many times the largest before."""
        columns = self._columns
        at = [columns.setdefault(key, len(columns)) for key in sizes]
        if len(columns) > self._past.shape[1]:
            self._past = np.pad(
                self._past, ((0, 0), (0, len(columns) - self._past.shape[1])), constant_values=np.nan
            )
        now, largest = np.fromiter(sizes.values(), float, len(sizes)), np.fmax.reduce(self._past, axis=0)[at]
        found = {}
        if len(left := np.flatnonzero((now > least_factor * largest) & (largest > 0))):
            keys = list(sizes)
            for place in left:
                if departure := self._departure(at[place], now[place]):
                    found[keys[place]] = departure
        row = self._past[self.steps % WINDOW]
        row[:] = np.nan
        row[at] = now
        self.steps += 1
        return found

    def _departure(self, column: int, size: float) -> Departure | None:
        past = self._past[:, column]
        past = past[past > 0]
        if len(past) < LEAST_STEPS:
            return None
        # Only the upward swings count: a size that has fallen steadily is not noisy.
        order = np.roll(self._past[:, column], -(self.steps % WINDOW))
        order = order[order > 0]
        swing = float((order / np.minimum.accumulate(order)).max()) ** 0.5
        return Departure(
            float(size), float(past.max()), len(past), min(swing, float(past.max() / np.median(past)))
        )
