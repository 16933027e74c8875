"""Compares what the two sides did to a watched gradient after the backward passes.

The rounding of the passes drops out of that. What both did is clipping, and what only one did is a fault.
"""

from __future__ import annotations

import functools
import math
import statistics

from easy_debug.analysis.findings.evidence import Test, Which
from easy_debug.analysis.judging.computed import ROUNDINGS_OF_CLIPPING, Context
from easy_debug.analysis.judging.drift import HALVED
from easy_debug.analysis.judging.facts import Facts
from easy_debug.analysis.judging.gradient_terms import GradientTerms
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.matching.step_of_one_run import Sides
from easy_debug.tensors import dtypes

# A smaller difference in length is left to the test of the slope, which sees it in float32.
_LEAST_STRETCH = dtypes.noise("bfloat16")


class GradientAudit:
    """Of one step."""

    def __init__(self, sides: Sides):
        self._sides = sides
        self._usual_shrinkage: dict[float, float] = {}

    @functools.cached_property
    def _terms(self) -> list[GradientTerms]:
        return [GradientTerms(side) for side in self._sides]

    def with_clipping(self, context: Context, name: str, facts: Facts) -> Context:
        """Add to a gradient's context that both sides clipped it by its own norm, or to one value."""
        context = context._replace(has_own_factor=all(terms.has_own_factor(name) for terms in self._terms))
        shrinkage = self._shrinkage(name, facts.storage)
        if facts.storage not in self._usual_shrinkage:
            every = [self._shrinkage(each, facts.storage) for each in self._terms[0].names]
            self._usual_shrinkage[facts.storage] = statistics.median(every or [1.0])
        # Where its terms cancel, its neighbours stand for their size, and a clamp may have shortened only them.
        lost = max(self._usual_shrinkage[facts.storage] / shrinkage, 1.0)
        return context._replace(shrinkage=shrinkage, scale=context.scale * lost)

    def _shrinkage(self, name: str, rounding: float) -> float:
        """Return how many times as long a gradient was before both sides clamped it to one bound."""
        source, baseline = (terms.clamp(name) for terms in self._terms)
        if source and baseline and math.isclose(source.bound, baseline.bound, rel_tol=rounding):
            return max(min(source.shrinkage, baseline.shrinkage), 1.0)
        return 1.0

    def hold(self, ruling: Ruling, name: str, measured: Measurement, facts: Facts) -> None:
        """Fail a gradient whose length differs because of a factor that it alone has, on one side."""
        along, scatter = 1 + measured.difference.slope, measured.difference.scatter
        stretch = math.hypot(along, scatter)
        if ruling.failed or abs(stretch - 1) < _LEAST_STRETCH:
            return
        source, baseline = (terms.excess(name) for terms in self._terms)
        if source is None or baseline is None or (source == 1) == (baseline == 1):
            return
        # Where layers are clipped one by one, a rounded norm may lie above the threshold on one side only.
        if 0 < 1 - source * baseline < ROUNDINGS_OF_CLIPPING * facts.storage:
            return
        # A layout may have factors of its own, as when ranks repeat a term. Those leave the gradient as it is.
        factor = source / baseline
        # One that is all rounding has any length, and is far from every multiple of the baseline.
        is_multiple = math.hypot(along - factor, scatter) <= HALVED * abs(factor)
        if is_multiple and abs(stretch - factor) < abs(stretch - 1):
            ruling.failed, ruling.found = Test.TERMS, source * baseline
            ruling.stray = Which.SOURCE if baseline == 1 else Which.BASELINE
