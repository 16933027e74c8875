"""Level auto: gathers the sizes of all of a step's tensors into one record."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from easy_debug.capture.recording.drafts import Draft
from easy_debug.capture.recording.recorder import Recorder
from easy_debug.capture.summaries.norms import Norms
from easy_debug.device.transfer import Transfer
from easy_debug.schema.events import Column, Columns
from easy_debug.schema.record import Record
from easy_debug.schema.roles import STEP_ORDER, Role
from easy_debug.tensors import norms

# A long evaluation is written in several records, so that its numbers do not pile up on the device.
_MOST_WAITING = 20_000


def _fill(record: Record, sizes: dict[int, float]) -> None:
    values = np.full(max(sizes, default=-1) + 1, norms.ABSENT)
    values[list(sizes)] = list(sizes.values())
    record.norms = norms.encode(values)


class StepNorms:
    """One for a session, so that its models share the columns."""

    def __init__(self, recorder: Recorder):
        self._recorder = recorder
        # None for a tensor that the filters leave out.
        self.numbers: dict[Hashable, int | None] = {}
        self._columns: list[Column] = []
        self._told = 0
        self._record: Record | None = None
        self._norms = Norms()

    def new_column(self, key: Hashable, column: Column | None) -> int | None:
        self.numbers[key] = None if column is None else len(self._columns)
        self._columns += [column] if column else []
        return self.numbers[key]

    def add(
        self, step: int, is_partial: bool, tensors: Sequence[tuple[int, Any]], scale: float, are_results: bool
    ) -> None:
        if self._record is not None and (self._record.step != step or self._norms.waiting > _MOST_WAITING):
            self.hand_in()
        if self._record is None:
            self._record = Record(step=step, role=Role.NORMS, name=Role.NORMS.value, partial=is_partial, leaves=[])
        self._norms.add(tensors, scale, are_results)

    def not_finite(self) -> list[tuple[Column, float]]:
        """Return the columns that are not finite so far, in the order of a step. This waits for an accelerator."""
        if pending := self._norms.take_pending():
            Transfer(pending).receive(self._recorder.patience)
        sizes = self._norms.sizes
        if math.isfinite(sum(sizes.values())):
            return []
        columns = ((self._columns[number], size) for number, size in sorted(sizes.items()))
        wrong = [
            (each, size) for each, size in columns if size != size or (size == math.inf and not each.may_be_masked)
        ]
        return sorted(wrong, key=lambda found: STEP_ORDER[found[0].role])

    def hand_in(self) -> None:
        record, gathered = self._record, self._norms
        if record is None:
            return
        self._record, self._norms = None, Norms()
        if self._told < len(self._columns):
            new, self._told = self._columns[self._told :], len(self._columns)
            self._recorder.event(Columns(new))
        fill = functools.partial(_fill, record, gathered.sizes)
        self._recorder.put(Draft(record, pending=gathered.take_pending(), afterwards=[fill]), later=True)
