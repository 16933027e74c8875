"""A leaf of the source with its counterpart in the baseline, or the reason why it has none."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from easy_debug.analysis.findings.finding import place
from easy_debug.analysis.measuring.tasks import Result, Task
from easy_debug.analysis.timeline.order import Key
from easy_debug.store.runs.recorded import Record
from easy_debug.tensors import dtypes


@dataclass
class Pair:
    # Files have no steps, and "" for a phase.
    step: int | None
    key: Key
    leaf: str
    ranks: list[int] = field(default_factory=list)
    record: Record | None = None
    # The rounding noise of autocast or TF32 where the leaf was made.
    arithmetic: float = 0.0
    # One for each rank where ranks pair directly, else one for all.
    tasks: list[Task] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    # For each fit of the one task, how it was put together.
    recipes: list[Any] = field(default_factory=list)
    # Why a difference would prove nothing.
    uncertain: str = ""

    # Instead of tasks: the side that lacks it (0 source, 1 baseline), both shapes, or a reason.
    lacking: int | None = None
    is_zero: bool = False
    shapes: tuple[str, str] | None = None
    trouble: str = ""
    skipped: str = ""

    @classmethod
    def of(cls, step: int, key: Key, leaf: str, *records: Record, ranks: Any = (), **fields: Any) -> Pair:
        arithmetic = max(map(_arithmetic, records))
        return cls(step, key, leaf, sorted(set(ranks)), records[0], arithmetic, **fields)

    @property
    def phase(self) -> str:
        return self.key.phase

    @property
    def place(self) -> str:
        return place(self.phase or None, self.key.name, self.leaf)

    @property
    def path(self) -> str:
        return ".".join(filter(None, (self.key.name, self.leaf)))


def _arithmetic(record: Record) -> float:
    tf32 = record.index.header.get("settings", {}).get("tf32") and any("device" in e for e in record.leaves)
    return max(dtypes.noise(record.line.get("arithmetic")), dtypes.noise("tf32") if tf32 else 0.0)


def errors_of(pairs: list[Pair]) -> dict[Any, float]:
    """Return each leaf's relative error."""
    return {
        (pair.key, pair.leaf): max(result.difference.error for result in pair.results if result.difference)
        for pair in pairs
        if any(result.difference for result in pair.results)
    }
