"""Finds weights that changed between an optimizer's step and the next forward pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from msgspec import structs

from easy_debug.analysis.findings.training import ChangedSince
from easy_debug.analysis.laws.process_step import ProcessStep, plain_leaf
from easy_debug.analysis.laws.sampled import common, norm, spacing
from easy_debug.analysis.options import Options
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import MASTER
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.stored_record import StoredRecord

# Swapping in an average for a validation, and back by arithmetic, rounds a few times.
_ROUNDINGS = 4


class Edit(NamedTuple):
    stored: StoredRecord
    evidence: ChangedSince


def _is_clamp(left: np.ndarray, found: np.ndarray) -> bool:
    """Whether only elements at the ends changed, and only inwards."""
    return bool(np.array_equal(found, left.clip(found.min(), found.max()))) and (
        found.min() < found.max() or np.abs(found[0]) <= np.abs(left).min()
    )


def change_of(old: np.ndarray, new: np.ndarray, rounding: np.ndarray | float) -> float | None:
    """Return None if no element changed by more than `rounding`, and 0 for a clamp."""
    difference = np.abs(new - old)
    # An element near zero is rounded as the numbers that it was computed from are.
    floor = _ROUNDINGS * spacing(np.abs(old).max(initial=0), "float32")
    if not np.any(difference > rounding + floor):
        return None
    return 0.0 if _is_clamp(old, new) and new.any() else norm(difference) / (norm(old) or norm(new))


def _change(left: Leaf, found: Leaf) -> float | None:
    old, new = common(left, found)
    return change_of(old, new, spacing(old, left.dtype, found.dtype)) or None


def _may_be_undone(process: ProcessStep, left: Leaf, updated: Leaf | None) -> bool:
    """Whether the change may have been only for a pass that trains nothing."""
    if not process.begins_without_gradients:
        return False
    if updated is None or not any(facts.formula for facts in process.index.events(OptimizerFacts)):
        return True
    return updated.before is not None and _change(left, structs.replace(updated, samples=updated.before)) is None


class Edits:
    def __init__(self, run: Run, options: Options):
        # What each process's last update left.
        self._left: dict[Index, dict[str, Leaf]] = {}
        self._found: list[Edit] = []
        # Those that the step which has ended began with.
        self.edits: list[Edit] = []
        self.judged = 0

    def take(self, process: ProcessStep) -> None:
        left = self._left.pop(process.index, {})
        turns = process.turns.values()
        updated = {leaf.path: leaf for turn in turns for record in turn.updates for leaf in record.leaves}
        for name, leaf in left.items() if process.follows else ():
            weight = plain_leaf(process.weights.get(name))
            if weight is None:
                continue
            self.judged += 1
            if weight.samples != leaf.samples and not _may_be_undone(process, leaf, updated.get(name)):
                self._compare(process, name, leaf, weight)
        self._left[process.index] = updated

    def _compare(self, process: ProcessStep, name: str, left: Leaf, weight: Leaf) -> None:
        # What the optimizer left is then the master. Whether the weight follows that is a law of its own.
        states = (turn.states[name] for turn in process.turns.values() if name in turn.states)
        found = next((leaf for state in states for leaf in state.leaves if leaf.path == MASTER), weight)
        if found.samples not in (None, left.samples) and (error := _change(left, found)) is not None:
            self._found.append(
                Edit(process.stored(process.weights[name]), ChangedSince(process.number - 1, error))
            )

    def end_step(self) -> None:
        self.edits, self._found = self._found, []
