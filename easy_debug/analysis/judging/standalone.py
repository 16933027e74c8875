"""Rules on values that have no step around them: a checkpoint's, a recomputed one, and a collective's result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging import computed, holding, trained
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.facts import Facts, Nature, noise_of
from easy_debug.analysis.judging.holding import JUMP, PEAK
from easy_debug.analysis.judging.lineage import Carried
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Difference

# Of the errors that reach a recomputed value, in units of its noise.
_MOST_GROWTH = 3.0


def _exactly(difference: Difference) -> Ruling:
    is_wrong = difference.outside if difference.is_estimate else difference.unequal
    return Ruling(Test.EXACT if is_wrong else None, difference.error)


def rule_on_stored(measured: Measurement, facts: Facts) -> Ruling:
    """Nothing fed it, so it may differ by one rounding of the coarser dtype, in its norm and in each element.

    Float32 and wider get their noise, as what is saved in them has been through sums.
    """
    difference = measured.difference
    # Near zero a dtype's numbers are evenly spaced.
    spacing = max(dtypes.rounding(side.leaf.dtype)[1] for side in measured.fit)
    budget = trained.one_rounding(facts).allow(Allowance.ONE_ROUNDING, spacing / 2 / (difference.rms or math.inf))
    ruling = holding.by_element(holding.by_norm(difference, budget), difference)
    # The two may have been rounded from float32 values that were not quite equal.
    if not ruling.failed and difference.excess > spacing + PEAK * JUMP * dtypes.noise("float32") * difference.rms:
        ruling.failed = Test.ELEMENT
    return ruling


def rule_on_repeat(measured: Measurement, arithmetic: float, got: Carried) -> Ruling:
    """Take an output that was computed twice, perhaps with other kernels, and what reached it the second time."""
    if measured.difference.nonfinite:
        return Ruling(Test.NONFINITE, math.inf)
    if measured.difference.discrete:
        return _exactly(measured.difference)
    storage = max(noise_of(side.leaf) for side in measured.fit)
    facts = Facts(Nature.ACTIVATION, storage, max(storage, arithmetic))
    # Errors may grow from layer to layer, but the first pass had the same weights.
    inputs = min(got.inputs, _MOST_GROWTH * max(facts.arithmetic, got.noise))
    return computed.rule(measured, facts, computed.Context(Carried(inputs, noise=got.noise)))


def rule_on_reduction(measured: Measurement, terms: Sequence[Assembly]) -> Ruling:
    """Take a collective's output against what its inputs give. With no terms, it is a copy."""
    difference = measured.difference
    if difference.nonfinite:
        return Ruling(Test.NONFINITE, math.inf)
    if difference.discrete or not (terms or difference.is_estimate):
        return _exactly(difference)
    rounding = JUMP * noise_of(measured.fit[0].leaf) * math.sqrt(len(terms))
    budget = Budget().allow(Allowance.ARITHMETIC, max(rounding, dtypes.noise("float32")))
    # Terms may cancel, so their own size sets the rounding.
    return holding.by_norm(difference, budget, max((term.leaf.stats.norm or 0 for term in terms), default=0))
