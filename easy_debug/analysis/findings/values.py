"""What became of each value, for the page. A long run keeps the worst of each tensor in each stretch of steps."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from easy_debug.analysis.findings.evidence import Allowed
from easy_debug.base.selection import pack_numbers
from easy_debug.schema.record import Site
from easy_debug.store.runs.stored_record import StoredRecord

# Past the first number, steps share their values. The second bounds a single step.
_MOST_IN_ALL, _MOST_IN_STEP = 30_000, 250_000
# A leaf in any step.
Tensor = tuple[Site, str]


class State(IntEnum):
    """Where several share a place on the page, a later one hides an earlier one."""

    LEFT_OUT = 0
    # Only looked at by itself.
    SOUND = 1
    EQUAL = 2
    CLOSE = 3
    UNJUDGED = 4
    # It failed its test, and no rule made a finding of that.
    EXCUSED = 5
    SUSPECT = 6
    WRONG = 7
    NONFINITE = 8


# Values of one tensor share a place by their ranks. What was left out must not pass for equal behind a value that
# was, and a NaN on both sides must not hide a difference.
_APART = (State.LEFT_OUT, State.NONFINITE)
_Key = tuple[Tensor, str, State | None]


class Line(NamedTuple):
    label: str | None
    text: str | None


class Value(Struct, gc=False, eq=False):
    tensor: Tensor
    step: int | None
    state: State
    # Packed: those on which it was looked at, and those on which it is wrong, if that is known.
    ranks: str = ""
    wrong_ranks: str = ""
    type_name: str = ""
    line: Line | None = None
    error: float | None = None
    limit: float | None = None
    allowed: Allowed | None = None
    note: str = ""
    # What it was computed from in its step, and what it may have been.
    producers: Sequence[Tensor] = ()
    maybe: Sequence[Tensor] = ()
    # Its place in the order of execution, and how many values it is the worst of.
    order: int = 0
    count: int = 1

    def outranks(self, earlier: Value) -> bool:
        """Of two faults, the earlier is nearer to the cause."""
        if self.state != earlier.state:
            return self.state > earlier.state
        return self.state < State.UNJUDGED and (self.error or 0.0) > (earlier.error or 0.0)


_pack = functools.lru_cache(maxsize=256)(pack_numbers)


def packed(ranks: Iterable[int]) -> str:
    return _pack(tuple(ranks))


class Values:
    def __init__(self) -> None:
        self._step: int | None = None
        self._open: list[Value] = []
        # The first step with each kind of fault stays whole, so that each of its values leads to its producers.
        self._whole: dict[State, list[Value]] = {}
        self._stretches: list[dict[_Key, Value]] = []
        # Findings that were told after their step.
        self._late: list[Value] = []
        self._lines: dict[tuple[str, str | None, int], Line] = {}
        self._added = self._steps = self._largest_step = self._held = 0
        self._steps_each = 1
        self.dropped = 0

    def line_of(self, stored: StoredRecord) -> Line:
        key = stored.origin.name, stored.record.source, stored.record.source_variant
        if key not in self._lines:
            self._lines[key] = Line(stored.record.source, stored.source_text)
        return self._lines[key]

    def add(self, value: Value) -> Value:
        """Its state may still change while its step lasts."""
        value.order, self._added = self._added, self._added + 1
        if value.step is not None and (self._step is None or value.step > self._step):
            self._close_step()
            self._step = value.step
        values, most = (self._open, _MOST_IN_STEP) if value.step == self._step else (self._late, _MOST_IN_ALL)
        if len(values) < most or (value.state > State.CLOSE and len(values) < most + _MOST_IN_ALL):
            values.append(value)
        else:
            self.dropped += 1
        return value

    def _close_step(self) -> None:
        values, self._open = self._open, []
        if faults := {value.state for value in values if value.state >= State.WRONG} - self._whole.keys():
            self._whole |= {state: [] for state in faults} | {max(faults): values}
            return
        if not values:
            return
        self._largest_step = max(self._largest_step, len(values))
        if not self._steps % self._steps_each:
            self._stretches.append({})
        self._steps += 1
        self._merge(self._stretches[-1], values)
        while self._held > _MOST_IN_ALL and len(self._stretches) > 1:
            for earlier, later in zip(self._stretches[::2], self._stretches[1::2]):
                self._held -= len(later)
                self._merge(earlier, later.values())
            self._stretches, self._steps_each = self._stretches[::2], 2 * self._steps_each

    def _merge(self, stretch: dict[_Key, Value], values: Iterable[Value]) -> None:
        room = max(_MOST_IN_ALL, self._largest_step)
        for value in values:
            key = value.tensor, value.ranks, value.state if value.state in _APART else None
            if (earlier := stretch.get(key)) is not None:
                worse = stretch[key] = value if value.outranks(earlier) else earlier
                worse.count, (value if worse is earlier else earlier).count = earlier.count + value.count, 1
            elif len(stretch) < room + _MOST_IN_ALL * (value.state > State.CLOSE):
                stretch[key] = value
                self._held += 1
            else:
                self.dropped += value.count

    def __iter__(self) -> Iterator[Value]:
        for values in (
            *(each.values() for each in self._stretches),
            *self._whole.values(),
            self._open,
            self._late,
        ):
            yield from values
