"""Holds a difference to a budget: by its norm, by its worst element, and by its slope."""

from __future__ import annotations

import math

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.elements import Elements, scatter_of, shared_slope, some_elements
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.tensors.difference import Basis, Difference
from easy_debug.tensors.fingerprint import WIDTH

# Correct outputs were measured to jump by up to 2x over the errors that reach them, and faulty ones by 4.4x or more.
JUMP = 3.0
# The largest error of a single element may be this many limits of the largest element.
PEAK = 8.0
# A sketch has 256 samples of a matrix's error, but 16 of a vector's. The other estimates are rougher still.
_SKETCH_OF_MATRIX, _SKETCH_OF_VECTOR, _ROUGH_ESTIMATE = 1.1, 1.5, 3.0
# Rows of a tensor resemble each other, so however many there are, this share of an error may lie along it.
_ALONG_BY_CHANCE, _ALONG_GRADIENT, _DEVIATIONS = 0.55, 0.9, 4.0
# How many incoming errors were seen to lie along a few huge elements, and the share of a slope which the others must have.
_ALONG_IF_FEW, _SHARED = 2.0, 0.7
# A slope says nothing of fewer elements, or of two sides that have little in common.
_ENOUGH_FOR_SLOPE, _MOST_SCATTER, _MOST_SCATTER_OF_ROUNDING, _ZERO = 32, 0.3, 0.05, 1e-2
# Of the error that comes in, at most so many times the scatter may have gone into the slope.
_MOST_HIDDEN = 3.0


def margin_of(measured: Measurement) -> float:
    difference = measured.difference
    if difference.basis is not Basis.SKETCH:
        return _ROUGH_ESTIMATE if difference.is_estimate else 1.0
    columns = (measured.fit[1].shape or (1,))[-1] or 1
    return _SKETCH_OF_MATRIX if min(difference.size // columns, columns) >= WIDTH else _SKETCH_OF_VECTOR


def by_norm(difference: Difference, budget: Budget, scale: float | None = None) -> Ruling:
    """`scale` is the norm that the error is relative to, where that is more than the baseline's."""
    if not scale or scale <= difference.norm:
        error, cancellation = difference.error, 1.0
    else:
        error, cancellation = difference.distance / scale, scale / difference.norm if difference.norm else math.inf
    return Ruling(Test.ERROR if error > budget.limit else None, error, budget, cancellation)


def by_element(ruling: Ruling, difference: Difference, incoming_peak: float = 0.0) -> Ruling:
    """One wrong element in a large tensor hardly moves its norm."""
    if ruling.failed or difference.pair is None or not ruling.error:
        return ruling
    limit, rms = ruling.limit, difference.distance / ruling.error / math.sqrt(difference.size)
    if difference.largest <= JUMP * incoming_peak * max(difference.peak, rms):
        return ruling
    stands_out = difference.largest > PEAK * limit * max(difference.peak, rms)
    # Rounding touches most elements. Where it has not, each can be judged by its own size.
    is_rare = 100 * difference.unequal <= difference.size
    if stands_out or (is_rare and difference.largest > 2 * limit * max(abs(difference.pair[1]), rms)):
        ruling.failed = Test.ELEMENT
    return ruling


def _may_show_slope(ruling: Ruling, measured: Measurement) -> bool:
    difference = measured.difference
    # The rounding of a few sums that cancel wholly may be alike on both sides, or be zero on one.
    may_be_rounding = measured.dims < 2 and ruling.cancellation > 1 and ruling.cancellation * ruling.limit > 1
    if may_be_rounding and difference.is_estimate:
        return False
    most = _MOST_SCATTER_OF_ROUNDING if may_be_rounding else _MOST_SCATTER
    is_zero = abs(1 + difference.slope) + difference.scatter < _ZERO and not may_be_rounding
    return difference.size >= _ENOUGH_FOR_SLOPE and (
        is_zero or difference.scatter < most * abs(1 + difference.slope)
    )


def _share_along_by_chance(measured: Measurement, is_gradient: bool) -> float:
    # A tensor of low rank has only about as many independent numbers as its longest dim. A gradient may have rank one.
    difference = measured.difference
    independent = max(*measured.fit[1].shape, 1 if is_gradient else math.sqrt(difference.size))
    by_count = _DEVIATIONS / math.sqrt(min(independent, difference.slope_samples or math.inf))
    return max(by_count, _ALONG_GRADIENT if is_gradient else _ALONG_BY_CHANCE)


def _scatter(measured: Measurement, incoming: float, sampled: Elements | None) -> float:
    """Return the relative error that no factor explains. Part of what came in may have gone into the slope."""
    difference = measured.difference
    scatter = difference.scatter * margin_of(measured)
    if sampled:  # A sketch that puts the distance a tenth too low leaves no scatter at all.
        scatter = max(scatter, scatter_of(*sampled))
    return max(scatter, min(incoming, _MOST_HIDDEN * scatter))


def by_slope(
    ruling: Ruling, measured: Measurement, budget: Budget, incoming: float = 0.0, is_gradient: bool = False
) -> Ruling:
    """Rounding does not lie along the value, so a wrong scale shows far below it."""
    difference = measured.difference
    slope = abs(difference.slope)
    if ruling.failed or slope <= budget.limit or not _may_show_slope(ruling, measured):
        return ruling
    elements = some_elements(measured) if difference.is_estimate else None
    scatter = _scatter(measured, incoming, elements)
    budget.allow(Allowance.SCATTER, scatter * (_share_along_by_chance(measured, is_gradient) + scatter))
    if slope <= budget.limit:
        return ruling
    # A few huge elements, as trained models have, may carry a slope that the others do not share.
    if elements := elements or some_elements(measured):
        is_shared = shared_slope(*elements)[0] / difference.slope >= _SHARED
    else:
        along = incoming * (_ALONG_IF_FEW if measured.dims > 1 else 2 * _ALONG_IF_FEW)
        is_shared = slope > budget.allow(Allowance.FEW_LARGE, along).limit
    if is_shared:
        ruling.failed, ruling.found, ruling.allowed = Test.SLOPE, difference.slope, budget
    return ruling
