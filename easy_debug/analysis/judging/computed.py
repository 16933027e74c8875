"""Rules on what a pass computed: it may differ by its own arithmetic, and by what its producers' errors explain."""

from __future__ import annotations

import math
from typing import NamedTuple

from easy_debug.analysis.judging import elements, holding
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.facts import GRADIENTS, Facts, Nature
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.judging.lineage import Carried
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import BLOCK

# The loss and the backward pass subtract nearly equal numbers, which magnifies the forward error.
GRADIENT_JUMP = 8.0
# Attention, a batch norm and a GELU were seen to triple the error of their own inputs in trained models.
_INPUT_JUMP = 3.75
# What an optimizer did to a weight's error lies along the inputs that it meets, unlike rounding.
_WEIGHT_JUMP = 6.0
# The roundings of one number in a half dtype do not average out. A loss was seen to be two of its steps off.
_OF_ONE_NUMBER = 1.5
# A constant that is rounded scales all of a value alike. A product or a square doubles the slope that comes in.
_OWN_SLOPE, _SLOPE_JUMP = 2.0, 2.5
# Each norm, their norm, the quotient and the product are rounded.
ROUNDINGS_OF_CLIPPING = 4
# Roundings for each term of a sum in a half dtype: they add up at random, until the sum swallows whole terms.
_LOST_AT_RANDOM, _SWALLOWED = 1.5, 1 / 16
# The share of elements that lie within an error of a kink is about that error. Each changes by most of itself.
_TIPPED_PER_ERROR, _FEWEST_TIPPED, _TIPPED_ERROR = 4.0, 4, 10.0
# Outlying channels are at most one in so many, in a vector of at least so many.
_CHANNELS_PER_OUTLIER, _FEWEST_CHANNELS = 50, 100
# Where only statistics show one, it is at least this share of the norm.
_OUTLIER = 0.3


class Context(NamedTuple):
    got: Carried
    # The errors that may have reached it, where its producers or their weights are not all known.
    guessed: Carried = Carried()
    earlier_steps: float = 0.0
    # The norm that its terms have, if they may cancel, and how many a kernel may have added up in its own dtype.
    scale: float = 0.0
    terms: float = 0.0
    # The median slopes of the gradients behind it and beside it. Clipping by the global norm spreads both to all.
    behind: float = 0.0
    beside: float = 0.0
    # Whether both sides clipped it by a norm of its own, and how many times as long it was before both clamped it.
    has_own_factor: bool = False
    shrinkage: float = 0.0
    # The error that tokens which went to other experts may have left in it.
    rerouted: float = 0.0


def _budget(facts: Facts, context: Context, margin: float, size: int) -> Budget:
    got, guessed = context.got, context.guessed
    jump = GRADIENT_JUMP if facts.nature in GRADIENTS else JUMP
    noise = max(facts.arithmetic, got.noise)
    if size == 1 and noise > dtypes.noise("float32"):
        noise *= _OF_ONE_NUMBER
    budget = Budget(margin=margin).allow(Allowance.ARITHMETIC, jump * noise)
    budget.allow(Allowance.INPUTS, max(jump, _INPUT_JUMP) * got.inputs)
    budget.allow(Allowance.WEIGHTS, _WEIGHT_JUMP * got.weights)
    budget.allow(Allowance.GRADIENTS, JUMP * max(got.gradients, context.behind))
    if guessed.coarsest:
        forward = jump * max(guessed.inputs, guessed.weights, guessed.noise)
        budget.allow(Allowance.UNKNOWN_PRODUCERS, max(forward, JUMP * guessed.gradients))
    budget.allow(Allowance.EARLIER_STEPS, jump * context.earlier_steps)
    budget.allow(Allowance.REROUTED, context.rerouted)
    return budget.allow(Allowance.LONG_SUM, _long_sum(facts, context))


def _long_sum(facts: Facts, context: Context) -> float:
    noise = max(facts.storage, context.got.noise)
    roundings = max(_LOST_AT_RANDOM * math.sqrt(context.terms), _SWALLOWED * context.terms)
    return roundings * noise if noise > dtypes.noise("float32") else 0.0


def _slope_budget(facts: Facts, context: Context) -> Budget:
    """A guess at its producers explains no slope, except through the one factor that all gradients may share."""
    got, is_gradient = context.got, facts.nature in GRADIENTS
    budget = Budget().allow(Allowance.ARITHMETIC, _OWN_SLOPE * max(facts.arithmetic, got.noise))
    budget.allow(
        Allowance.GRADIENTS if is_gradient else Allowance.INPUTS, _SLOPE_JUMP * max(got.slope, context.behind)
    )
    budget.allow(Allowance.WEIGHTS, JUMP * got.weights)
    rounded = ROUNDINGS_OF_CLIPPING * facts.storage
    budget.allow(
        Allowance.CLIPPING, rounded if context.has_own_factor else min(_OWN_SLOPE * context.beside, rounded)
    )
    if is_gradient:
        guessed = max(_OWN_SLOPE * context.guessed.noise, _SLOPE_JUMP * context.guessed.slope)
        budget.allow(Allowance.UNKNOWN_PRODUCERS, guessed)
    return budget.allow(Allowance.LONG_SUM, _long_sum(facts, context))


def _allow_for_kinks(ruling: Ruling, measured: Measurement, facts: Facts, context: Context) -> None:
    """Rounding may tip a ReLU or a maximum the other way."""
    got, guessed, difference = context.got, context.guessed, measured.difference
    forward = max(got.inputs, got.weights, guessed.inputs, guessed.weights, facts.arithmetic, got.noise)
    if facts.nature is Nature.PARAMETER_GRADIENT or difference.is_estimate or got.has_unseen_kink:
        # The tipped elements cannot be seen. However few there are likely to be, one of them may be large.
        ruling.budget.allow(Allowance.KINKS, math.sqrt(_TIPPED_ERROR * forward))
    elif (
        elements.whole_distance_without_worst(measured, _TIPPED_PER_ERROR * forward, _FEWEST_TIPPED)
        <= ruling.limit * difference.norm
    ):
        ruling.budget.allow(Allowance.KINKS, ruling.error)


def _allow_for_outlying_channels(ruling: Ruling, measured: Measurement) -> float | None:
    """Trained models have a few huge channels, in which a norm's gradient magnifies rounding by the root of its width.

    Return the error of the other channels, if they were seen and are within the limit.
    """
    difference, size = measured.difference, measured.difference.size
    if not _FEWEST_CHANNELS <= size <= BLOCK or ruling.error > ruling.limit * math.sqrt(size) / 4:
        return None
    if both := elements.some_elements(measured):
        rest = elements.distance_without_worst(*both, len(both[0]) // _CHANNELS_PER_OUTLIER)
        rest *= math.sqrt(size / len(both[0]))
        if rest > ruling.limit * difference.norm:
            return None
        ruling.budget.allow(Allowance.OUTLYING_CHANNELS, ruling.error)
        return rest / (difference.norm or 1.0)
    stats = measured.fit[1].leaf.stats
    if max(stats.max or 0, -(stats.min or 0)) > _OUTLIER * difference.norm:
        ruling.budget.allow(Allowance.OUTLYING_CHANNELS, ruling.error)
    return None


def rule(measured: Measurement, facts: Facts, context: Context) -> Ruling:
    difference = measured.difference
    ruling = holding.by_norm(
        difference, _budget(facts, context, holding.margin_of(measured), difference.size), context.scale
    )
    if facts.nature not in GRADIENTS:
        holding.by_element(ruling, difference, max(context.got.peak, context.guessed.peak))
    elif ruling.failed and (context.got.largest or context.guessed.largest or context.got.has_unseen):
        rest = None
        if facts.is_kinked or context.got.has_unseen_kink:
            _allow_for_kinks(ruling, measured, facts, context)
        if facts.nature is Nature.PARAMETER_GRADIENT and measured.dims == 1:
            rest = _allow_for_outlying_channels(ruling, measured)
            if context.got.has_tipped:  # A vector's terms cancel, and what a tipped element did to them does not.
                ruling.budget.allow(Allowance.KINKS, GRADIENT_JUMP * context.got.gradients)
        ruling = holding.by_norm(difference, ruling.budget, context.scale)
        ruling.without_outliers = rest
    if ruling.failed and context.shrinkage > 1:
        # A clamp shortens a gradient, and leaves the errors of its small elements as they were.
        magnified = math.sqrt(context.shrinkage**2 - 1) * ruling.limit / ruling.budget.margin
        ruling = holding.by_norm(difference, ruling.budget.allow(Allowance.CLAMP, magnified), context.scale)
    incoming = max(context.got.largest, context.guessed.largest)
    return holding.by_slope(ruling, measured, _slope_budget(facts, context), incoming, facts.nature in GRADIENTS)
