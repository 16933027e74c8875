"""What the judge is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Test, Which
from easy_debug.analysis.judging.budget import Budget
from easy_debug.analysis.resharding.assembly import Fit, Whole
from easy_debug.schema.leaf import Use
from easy_debug.tensors.difference import Difference


class Measurement(NamedTuple):
    fit: Fit
    difference: Difference
    # The replicas of source and baseline that were measured.
    variants: tuple[int, int] = (0, 0)

    def values(self) -> tuple[Whole, Whole]:
        return Whole(self.fit[0], self.variants[0]), Whole(self.fit[1], self.variants[1])

    @property
    def dims(self) -> int:
        return len(self.fit[1].shape)


@dataclass(slots=True)
class Ruling:
    # The test that it failed, if any.
    failed: Test | None = None
    # The distance and the budget, both relative to the size at which it was judged.
    error: float = 0.0
    budget: Budget = field(default_factory=Budget)
    # How many times its own size that is, where its terms cancel.
    cancellation: float = 1.0
    # The error of the other channels, where a few outlying ones were allowed for.
    without_outliers: float | None = None
    # Of a failed test of the slope, the terms or the update: what was found, the most that would have passed, and on which side.
    found: float = 0.0
    allowed: Budget | None = None
    stray: Which | None = None
    has_other_settings: bool = False
    drifted: bool = False
    # Whether it was judged against its update, so that its relative error says little.
    by_update: bool = False
    # Whether the limit is the user's, or that of their third run.
    by_user: bool = False
    # Whether it neither failed nor passed, as nothing shows how it came to differ.
    is_doubted: bool = False
    would_pass_as: Use | None = None

    @property
    def wrong(self) -> bool:
        return self.failed is not None

    @property
    def limit(self) -> float:
        return self.budget.limit
