"""Judges a value by its error in a third, correct run."""

from __future__ import annotations

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging import holding
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.facts import Facts
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Difference

# Fewer elements say little about their own noise.
_ENOUGH_FOR_NOISE = 32


def rule(measured: Measurement, facts: Facts, ruling: Ruling, third: Difference) -> Ruling:
    """`ruling` is what the value got without that run."""
    difference, is_capped = measured.difference, JUMP * third.error > Allowance.THIRD_RUN.ceiling
    # A gradient that is all rounding has an error above the ceiling in any run.
    if not difference.norm or (not ruling.failed and (is_capped or difference.size < _ENOUGH_FOR_NOISE)):
        return ruling
    if ruling.failed in (Test.TERMS, Test.UPDATE, Test.UPDATE_LENGTH):
        return ruling
    budget = Budget().allow(Allowance.ARITHMETIC, min(facts.arithmetic, dtypes.noise("float32")))
    had_failed = ruling.failed is not None
    ruling = holding.by_norm(difference, budget.allow(Allowance.THIRD_RUN, JUMP * third.error))
    if had_failed:
        holding.by_element(ruling, difference, third.largest / (third.peak or 1.0))
    ruling.by_user, ruling.drifted = True, is_capped and difference.error <= JUMP * third.error
    slope = Budget().allow(Allowance.ARITHMETIC, JUMP * facts.arithmetic)
    return holding.by_slope(
        ruling, measured, slope.allow(Allowance.THIRD_RUN, JUMP * abs(third.slope)), third.error
    )
