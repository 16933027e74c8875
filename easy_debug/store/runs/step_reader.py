"""Reads a run one step at a time, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from easy_debug.base.selection import Selection, selects
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs import detail
from easy_debug.store.runs.index import START, STEP, STOP, Index
from easy_debug.store.runs.loose_files import LooseIndex
from easy_debug.store.runs.run import Run

# Index bytes held at once. Reading many steps at a time keeps file opens rare.
_WINDOW = 48 << 20
# What it costs to hold a span, beside its lines.
_SPAN_BYTES = 200
FOR_LAWS_ONLY = (Role.UPDATE, Role.NORMS)
# One writer's lines of one step: read already, or as the spans to read.
Lines = list[bytes] | np.ndarray
# Each process's records of one step.
Writers = Sequence[tuple[Index, list[Record]]]


class StepReader:
    """Steps must be asked for in rising order."""

    def __init__(self, run: Run, steps: Sequence[int], ranks: Selection | None = None, attempt: int | None = None):
        self._run = run = run.only(attempt)
        has_attempt = attempt in (None, run.attempts[-1].number)
        self._indexes = [index for index in run.indexes if has_attempt and selects(ranks, index.rank)]
        self._is_auto = any(index.facts.auto for index in self._indexes)
        self._steps = np.array(steps, np.int64)
        sizes = np.zeros(len(steps))
        for index in self._indexes:
            spans = index.spans[np.isin(index.spans[:, STEP], self._steps)]
            np.add.at(
                sizes, np.searchsorted(self._steps, spans[:, STEP]), spans[:, STOP] - spans[:, START] + _SPAN_BYTES
            )
        self._ends = np.cumsum(sizes)
        self._window: dict[int, list[tuple[Index, Lines]]] = {}
        self._last_in_window: int | None = None
        self._restarted = len(run.attempts) > 1
        # Steps that an older attempt recorded too.
        self.repeated: list[int] = []

    def _fill(self, step: int) -> None:
        first = int(np.searchsorted(self._steps, step))
        budget = (self._ends[first - 1] if first else 0) + _WINDOW
        steps = self._steps[first : max(int(np.searchsorted(self._ends, budget)), first + 1)]
        self._last_in_window = int(steps[-1])
        self._window = {step: [] for step in steps.tolist()}
        for index in self._indexes:
            spans = index.spans[np.isin(index.spans[:, STEP], steps)]
            if len(spans):
                for step, lines in _by_step(index, spans, ahead=len(steps) > 1):
                    self._window[step].append((index, lines))

    def _of_newest_attempts(self, step: int, writers: list[tuple[Index, Lines]]) -> list[tuple[Index, Lines]]:
        newest = self._run.attempt_at(step).indexes
        current = [(index, lines) for index, lines in writers if index in newest]
        if len(current) < len(writers):
            self.repeated.append(step)
        return current

    def read(self, step: int) -> Iterator[tuple[Index, list[Record]]]:
        """Yield each writer's records, of the newest attempt that has the step.

        Those of updates and norms are left out: they hold only samples and sizes, which no comparison can use.
        """
        for index, records in self.read_with_updates(step):
            yield index, [record for record in records if record.role not in FOR_LAWS_ONLY]

    def read_with_updates(self, step: int) -> Iterator[tuple[Index, list[Record]]]:
        """And with norms."""
        if not self._is_auto:
            yield from self._read_index(step)
            return
        writers = [
            (index, [each for each in records if not each.kept]) for index, records in self._read_index(step)
        ]
        # Ranks that were stopped at different moments may have thinned different steps.
        is_thinned = any(detail.was_thinned(*writer) for writer in writers)
        for index, records in writers:
            yield index, detail.thinned(records) if is_thinned else detail.with_detail(index, records)

    def read_kept(self, step: int) -> Writers:
        """Return what was written whole because the step went wrong."""
        writers = ((index, [each for each in records if each.kept]) for index, records in self._read_index(step))
        return [writer for writer in writers if writer[1]]

    def _read_index(self, step: int) -> Iterator[tuple[Index, list[Record]]]:
        if self._last_in_window is None or step > self._last_in_window:
            self._fill(step)
        writers = self._window.pop(step, [])
        if self._restarted and writers:
            writers = self._of_newest_attempts(step, writers)
        for index, lines in writers:
            if isinstance(lines, list):
                yield index, index.parse_records(b"".join(lines))
            else:
                yield index, list(index.read_spans(lines))


def _by_step(index: Index, spans: np.ndarray, ahead: bool) -> list[tuple[int, Lines]]:
    start, stop = int(spans[0, START]), int(spans[-1, STOP])
    if not ahead or isinstance(index, LooseIndex) or stop - start > 2 * _WINDOW:
        return [(step, spans[spans[:, STEP] == step]) for step in set(spans[:, STEP].tolist())]
    data = index.read_bytes(start, stop)
    lines: dict[int, list[bytes]] = {}
    for step, begin, end, _ in spans.tolist():
        lines.setdefault(step, []).append(data[begin - start : end - start])
    return list(lines.items())
