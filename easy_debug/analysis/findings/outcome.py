"""Everything that a comparison or a check found out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.evidence import Allowed
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.training import Factor

_MOST_WARNINGS = 1000


class Verdict(str, Enum):
    IDENTICAL = "identical"
    CLOSE = "close"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


class Status(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Checked(NamedTuple):
    """What became of one rule."""

    code: str
    status: Status
    reason: str | None = None
    # False if no input of this kind could give it anything to look at.
    applies: bool = True


class SharedNonfinite(NamedTuple):
    """A NaN or an infinity on which the sides agree."""

    place: str
    step: int | None
    is_nan: bool


class NearestToLimit(NamedTuple):
    place: str
    step: int | None
    error: float
    allowed: Allowed


@dataclass
class Outcome:
    compared: int = 0
    # Leaves that were searched for NaNs.
    inspected: int = 0
    # The first ones, in their order, and how many there are in all.
    findings: list[Finding] = field(default_factory=list)
    total_findings: int = 0
    # What may be wrong, and may be meant. It leaves the verdict alone.
    suspicions: list[Finding] = field(default_factory=list)
    # Whether this is a check of one run, and no comparison.
    is_check: bool = False
    # Whether no finding follows from another, so that the report shows them all; and how many places were skipped.
    lists_each_fault: bool = False
    skipped: int = 0
    # The least and the most that the sum of what backward made was multiplied by.
    gradient_factor: list[Factor] = field(default_factory=list)
    # For how many updates one such factor held, and of how many.
    updates_with_factor: tuple[int, int] = (0, 0)
    # How many findings of each rule --ignore silenced, and how many the filters left out.
    ignored: Counter[str] = field(default_factory=Counter)
    filtered: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    checks: list[Checked] = field(default_factory=list)
    # Why the rules that rest on a framework's names, layouts and groups cannot be asked.
    adapter_failure: str | None = None
    # Parts that could not be judged. Any of them rules out a pass.
    unjudged: list[str] = field(default_factory=list)
    # Where the two sides stopped being identical, if they did without a finding.
    inexact: str | None = None
    # The first, since agreement on it is no sign of health.
    shared_nonfinite: SharedNonfinite | None = None
    # The flags that narrow or loosen the verdict.
    filters: Mapping[str, Any] = field(default_factory=dict)
    largest_error: tuple[float, str] = (0.0, "")
    nearest_to_limit: NearestToLimit | None = None
    # Whether it is worth saying on which ranks a finding is.
    has_many_ranks: bool = False
    scope: str = ""
    # What was read: one run, or the source and the baseline.
    sides: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    # Under --by-value, what each weight is made of on the other side.
    weight_map: Mapping[str, str] = field(default_factory=dict)
    charts: Charts = field(default_factory=Charts)

    def warn(self, message: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS and message not in self.warnings:
            self.warnings.append(message)

    def cannot_judge(self, message: str) -> None:
        if len(self.unjudged) < _MOST_WARNINGS and message not in self.unjudged:
            self.unjudged.append(message)

    def note_inexact(self, place: str, step: int | None = None) -> None:
        if self.inexact is None:
            self.inexact = (place or "the value") + ("" if step is None else f" at step {step}")

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return Verdict.DIFFERENT
        if self.unjudged or not self.compared:
            return Verdict.INCONCLUSIVE
        is_qualified = self.inexact or self.ignored or self.filtered or self.skipped
        return Verdict.CLOSE if is_qualified else Verdict.IDENTICAL
