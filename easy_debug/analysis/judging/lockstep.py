"""Rules on values of a reference that was handed the job's own inputs, so that no error comes in."""

from __future__ import annotations

from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging import elements, holding
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.facts import GRADIENTS, Facts, Nature
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.tensors import dtypes

# In pretrained models, correct outputs were measured to be off by up to 1.5 noises, and gradients by 3.3.
_GRADIENT_JUMP = 4.0
# The job's kernels may round worse than the reference's do in the same dtype.
_OTHER_KERNELS = 2.5
# A weight is rounded after its decay and after its move. Float32 is rounded a few times more.
_ROUNDINGS_OF_HALF, _ROUNDINGS_OF_WIDE = 1.25, 4.0
# A kernel rounds about so often on its way from the gradient to the move. A fused one works out
# 1 - beta**step in float32, which cancels all but the second number of its precision.
_ROUNDINGS_OF_MOVE, _LEAST_OF_MOVE = 8.0, 1e-3
# A slope needs so many elements, and must be so many of its own standard errors, of which one is at most so large.
_ENOUGH_FOR_SLOPE, _DEVIATIONS, _MOST_UNCERTAINTY = 8, 5.0, 0.01
# The rounding of a few huge elements may take the whole tensor's slope down to this fraction of the others'.
_MOST_HIDDEN = 4.0


class OwnRounding(NamedTuple):
    """How far the reference's own code is off at a place, when it computes in the job's dtype."""

    error: float = 0.0
    slope: float = 0.0
    # That of the worst element, against the largest.
    peak: float = 0.0


class Stretch(NamedTuple):
    """The computation between the last values that the reference was handed and this one."""

    # That of the coarsest dtype on the way.
    noise: float = 0.0
    # The norm that its terms have, if they may cancel.
    scale: float = 0.0
    own_rounding: OwnRounding = OwnRounding()
    # Of an updated weight: the length of its move, and whether it began from a rounded copy of its master.
    move: float | None = None
    began_rounded: bool = False


def _on_update(measured: Measurement, stretch: Stretch, move: float) -> Ruling:
    difference = measured.difference
    size = max(difference.norm, move) or difference.distance
    rounding = max(dtypes.rounding(side.leaf.dtype)[0] for side in measured.fit)
    roundings = _ROUNDINGS_OF_HALF if rounding > dtypes.noise("float32") else _ROUNDINGS_OF_WIDE
    budget = Budget().allow(Allowance.ONE_ROUNDING, (roundings + stretch.began_rounded) * rounding)
    budget.allow(Allowance.UPDATE, max(_ROUNDINGS_OF_MOVE * stretch.noise, _LEAST_OF_MOVE) * move / size)
    ruling = holding.by_norm(difference, budget, size)
    ruling.by_update = True
    return ruling


def _by_slope(ruling: Ruling, measured: Measurement, budget: Budget) -> Ruling:
    """Each element was rounded afresh, so the slope of many is sure. A few huge ones must not make or hide it."""
    difference = measured.difference
    if ruling.failed or difference.size < _ENOUGH_FOR_SLOPE or abs(difference.slope) < budget.limit / _MOST_HIDDEN:
        return ruling
    theirs, ours = elements.some_elements(measured)  # type: ignore[misc]
    slope, uncertainty = elements.shared_slope(theirs, ours)
    # A gradient that cancels to nothing but rounding is a multiple of nothing.
    is_rounding = uncertainty > _MOST_UNCERTAINTY or ruling.cancellation * ruling.limit > 1
    if abs(slope) <= budget.limit or is_rounding:
        return ruling
    if abs(slope) > budget.allow(Allowance.SCATTER, _DEVIATIONS * uncertainty).limit:
        ruling.failed, ruling.found, ruling.allowed = Test.SLOPE, slope, budget
    else:
        ruling.is_doubted = True
    return ruling


def rule(measured: Measurement, facts: Facts, stretch: Stretch) -> Ruling:
    if stretch.move is not None:
        return _on_update(measured, stretch, stretch.move)
    noise, own = max(facts.arithmetic, stretch.noise), stretch.own_rounding
    is_gradient = facts.nature in GRADIENTS
    budget = Budget().allow(Allowance.ARITHMETIC, (_GRADIENT_JUMP if is_gradient else JUMP) * noise)
    budget.allow(Allowance.OWN_ROUNDING, _OTHER_KERNELS * own.error)
    ruling = holding.by_norm(measured.difference, budget, stretch.scale)
    if not is_gradient:
        holding.by_element(ruling, measured.difference, own.peak)
    # One constant that is rounded scales all of a value alike. A parameter's gradient is mostly a plain sum.
    rounded = noise / 2 if facts.nature is Nature.PARAMETER_GRADIENT else noise
    slope = Budget().allow(Allowance.ARITHMETIC, rounded).allow(Allowance.OWN_ROUNDING, _OTHER_KERNELS * own.slope)
    return _by_slope(ruling, measured, slope)
