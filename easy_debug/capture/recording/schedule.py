"""Level auto: how much is recorded of each step. All ranks must decide alike, so only counts of steps go into it."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from easy_debug.schema.levels import WHOLE_STEPS

_FULL_EVERY = 100
# So many first steps are never thinned. For so many, a loss scaler may put off the first updates.
LASTING_STEPS, _MOST_SKIPPED = 200, 32
# A model of more bytes is never written whole, and nor is more than so much of one step.
MOST_WEIGHT_BYTES, _MOST_STEP_BYTES = 512 << 20, 2 << 30
_REMEMBERED = 16


class Depth(Enum):
    WHOLE = "whole"
    # All fingerprints.
    FULL = "full"
    # Norms, the batch, the loss, and the fingerprints of the parameters whose turn it is.
    LIGHT = "light"


class Plan(NamedTuple):
    depth: Depth
    is_passing: bool = False


class Schedule:
    def __init__(self) -> None:
        self._plans: dict[int, Plan] = {}
        self._count = self._updates = self._bytes = 0
        self._has_skipped = self._is_too_large = False
        self._dumped: set[int] = set()

    @property
    def is_in_use(self) -> bool:
        """Whether a model is recorded at level auto."""
        return bool(self._plans)

    def plan(self, step: int) -> Plan:
        """The first steps are those that come first, whatever their numbers."""
        if step not in self._plans:
            self._plans[step] = Plan(self._depth(step), self._count >= LASTING_STEPS)
            self._count, self._bytes = self._count + 1, 0
            if len(self._plans) > _REMEMBERED:
                del self._plans[next(iter(self._plans))]
        return self._plans[step]

    def _depth(self, step: int) -> Depth:
        if self._count < WHOLE_STEPS:
            return Depth.WHOLE
        awaits_updates = self._has_skipped and self._updates < WHOLE_STEPS and self._count < _MOST_SKIPPED
        return Depth.FULL if awaits_updates or not step % _FULL_EVERY else Depth.LIGHT

    def note_update(self, is_skipped: bool) -> None:
        self._has_skipped |= is_skipped
        self._updates += not is_skipped

    def admits_whole(self, size: int) -> bool:
        """Once a step has turned out too large, nothing more is written whole."""
        self._bytes += size
        self._is_too_large |= self._bytes > _MOST_STEP_BYTES
        return not self._is_too_large

    def dumps_whole(self, step: int) -> bool:
        """A rank may dump in steps that others do not, so these are counted apart."""
        if len(self._dumped) < WHOLE_STEPS:
            self._dumped.add(step)
        return step in self._dumped

    def is_rich(self, step: int) -> bool:
        """Whether a step is one of the first, or a hundredth, for what has no part in counting them."""
        plan = self._plans.get(step)
        return plan.depth is not Depth.LIGHT if plan else self._depth(step) is not Depth.LIGHT
