"""A ruling as evidence: the test that was failed, and the allowances that made up its limit."""

from __future__ import annotations

from easy_debug.analysis.findings.evidence import (
    Allowed,
    BeyondTolerance,
    Evidence,
    OffSlope,
    OffTerms,
    OffUpdate,
    Test,
)
from easy_debug.analysis.judging.budget import Budget
from easy_debug.analysis.judging.ruling import Ruling
from easy_debug.tensors.difference import Bounds, Difference


def allowed(budget: Budget, cancellation: float = 1.0) -> Allowed:
    largest_first = sorted(budget.parts.items(), key=lambda part: -part[1])
    parts = {allowance.words: amount for allowance, amount in largest_first}
    return Allowed(budget.limit, parts, budget.margin, cancellation)


def held_to(ruling: Ruling, difference: Difference, bounds: Bounds | None) -> list[Evidence]:
    test = ruling.failed
    if test is None or test is Test.NONFINITE or difference.discrete:
        return []
    if test in (Test.UPDATE, Test.UPDATE_LENGTH):
        return [OffUpdate(ruling.found, ruling.stray, ruling.has_other_settings)]
    if test is Test.TERMS and ruling.stray is not None:
        return [OffTerms(ruling.found, ruling.stray)]
    if test is Test.SLOPE and ruling.allowed:
        return [OffSlope(ruling.found, ruling.allowed.limit), allowed(ruling.allowed)]
    limit = ruling.limit * (ruling.cancellation if difference.norm else 1.0)
    budget = [allowed(ruling.budget, ruling.cancellation)] if ruling.budget.parts else []
    return [BeyondTolerance(difference, test, limit, bounds), *budget]
