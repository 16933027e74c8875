"""Rules on what training changes from step to step: weights, and an optimizer's moments."""

from __future__ import annotations

import math
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging import holding
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.computed import GRADIENT_JUMP
from easy_debug.analysis.judging.facts import Facts
from easy_debug.analysis.judging.holding import JUMP, PEAK
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.judging.update_audit import Audit
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Basis, Difference

# A gradient with a larger relative error is all rounding.
_ALL_ROUNDING = 0.5
# The errors of successive updates lie along each other, as momentum repeats them. So these are not independent.
_EARLIER_GROWTH = 1.5
# Of a distance that was not seen, but judged from others.
_FROM_UNSEEN = 2.0
# Runs that are further apart than this share of a weight, or of a vector of this size, have more than drifted.
_MOST_FROM_UNSEEN, _SIZE_OF_VECTOR = 0.1, 0.3
# In units of the longest move: the elements that step the other way, and how far one of them may be off.
_FLIPS, _ONE_FLIP = 4.0, 2.5
# Part of a vector may be all rounding while its gradient agrees as a whole, as the keys' third of a fused bias is.
_SHARE_OF_VECTOR = 1.2
# By how much the two updates may differ in length. Rounding turns an update, and hardly stretches it.
_LENGTH_OF_MATRIX, _LENGTH_OF_VECTOR = 0.25, 0.45
# Even a gradient that is all rounding moves a weight a little.
_ALL_BUT_STILL = 0.9999
# An update that is this small against its weight is not worth reading both weights again.
_NEGLIGIBLE = 1e-6


class History(NamedTuple):
    before: Measurement
    # The largest relative error of its gradients so far, and whether they were compared or that is assumed.
    gradient_error: float
    is_gradient_known: bool
    is_adaptive: bool
    audit: Audit | None


def one_rounding(facts: Facts, margin: float = 1.0) -> Budget:
    """The noise of a half dtype is its largest rounding. That of a wider one is an average, as it holds long sums."""
    is_half = facts.storage > dtypes.noise("float32")
    return Budget(margin=margin).allow(Allowance.ONE_ROUNDING, facts.storage * (1 if is_half else JUMP))


def _share_of_update(history: History, dims: int) -> float:
    """Return how much of an update may come out differently."""
    if not (history.is_adaptive and history.gradient_error):
        return min(JUMP * history.gradient_error, 2.0)
    # Adam takes a full step in the direction of a gradient's sign, however small the gradient.
    share = min(JUMP * math.sqrt(history.gradient_error), 2.0)
    return max(share, _SHARE_OF_VECTOR) if dims < 2 else share


def _moves(now: Measurement, before: Measurement) -> list[Difference]:
    """Return how the source's and the baseline's weight have changed, if both can be told."""
    if [side.shape for side in before.fit] != [side.shape for side in now.fit]:
        return []
    moves = [run_task(Task([sides])).difference for sides in zip(now.fit, before.fit)]
    return [] if None in moves else moves  # type: ignore[return-value]


def _by_length(ruling: Ruling, now: Measurement, moves: list[Difference], facts: Facts, share: float) -> Ruling:
    shorter, longer = sorted(move.distance for move in moves)
    margin = max(holding.margin_of(now._replace(difference=move)) for move in moves)
    budget = Budget().allow(Allowance.UPDATE, min(margin * share, _ALL_BUT_STILL))
    # A half dtype swallows a small update, and doubles one of half its spacing.
    swallowed = facts.storage * now.difference.norm
    if not ruling.failed and shorter < (1 - budget.limit) * (longer - 2 * swallowed):
        found = moves[0].distance / moves[1].distance if moves[1].distance else math.inf
        ruling.failed, ruling.found, ruling.allowed = Test.UPDATE_LENGTH, found, budget
    return ruling


def _before_update(now: Measurement, facts: Facts, earlier: float, size: float) -> Budget:
    """`earlier` is the distance that it had, and `size` what the budget is relative to."""
    budget = one_rounding(facts, holding.margin_of(now))
    if size:
        budget.parts = {
            allowance: amount * now.difference.norm / size for allowance, amount in budget.parts.items()
        }
        budget.allow(Allowance.EARLIER_STEPS, _EARLIER_GROWTH * earlier / size)
    return budget


def _by_update(now: Measurement, facts: Facts, history: History, moves: list[Difference]) -> Ruling:
    difference, earlier = now.difference, history.before.difference
    # A gradient that is all rounding moves the two sides by different amounts.
    is_all_rounding = history.gradient_error > _ALL_ROUNDING
    is_erratic = is_all_rounding or (
        now.dims < 2 and bool(history.gradient_error) and not history.is_gradient_known
    )
    move = max(moves, key=lambda move: move.distance) if is_erratic else moves[1]
    longest = move.distance / math.sqrt(move.size) if move.is_estimate else move.largest
    # A weight that starts at zero is as large as its updates.
    size = max(difference.norm, earlier.distance, move.distance) or difference.distance or 1.0
    share, may_flip = _share_of_update(history, now.dims), history.is_adaptive and bool(history.gradient_error)
    budget = _before_update(now, facts, earlier.distance, size)
    budget.allow(Allowance.UPDATE, (share + JUMP * facts.storage) * move.distance / size)
    budget.allow(Allowance.SIGN_FLIPS, may_flip * _FLIPS * longest / size)
    ruling = holding.by_norm(difference, budget, size)
    if is_all_rounding and history.is_gradient_known:  # The two moves may point anywhere.
        ruling.failed = None
        return ruling
    for_one = 2 * earlier.largest + (_ONE_FLIP if may_flip else min(PEAK * share, _ONE_FLIP)) * longest
    if not ruling.failed and difference.largest > for_one + PEAK * JUMP * facts.storage * difference.peak:
        ruling.failed = Test.ELEMENT
    is_rough = any(move.basis not in (Basis.VALUES, Basis.SKETCH) for move in moves)
    if history.audit or is_rough:
        return ruling
    if is_erratic:
        return _by_length(ruling, now, moves, facts, _ALL_BUT_STILL)
    slope = one_rounding(facts).allow(Allowance.EARLIER_STEPS, JUMP * abs(earlier.slope))
    slope.allow(Allowance.GRADIENTS, JUMP * history.gradient_error * move.distance / size)
    ruling = _by_length(ruling, now, moves, facts, _LENGTH_OF_MATRIX if now.dims > 1 else _LENGTH_OF_VECTOR)
    return holding.by_slope(ruling, now, slope, is_gradient=True)


def _without_update(now: Measurement, facts: Facts, earlier: float) -> Ruling:
    size = max(now.difference.norm, earlier)
    ruling = holding.by_norm(now.difference, _before_update(now, facts, earlier, size), size)
    return holding.by_element(ruling, now.difference)


def rule_on_weight(now: Measurement, facts: Facts, history: History) -> Ruling:
    """A weight may differ by what it differed before, and by what rounding did to its update."""
    difference, earlier, audit = now.difference, history.before.difference.distance, history.audit
    ruling = _without_update(now, facts, earlier)
    is_negligible = audit is not None or difference.distance <= earlier + _NEGLIGIBLE * difference.norm
    if audit and audit.stray is not None:
        ruling.failed, ruling.found, ruling.stray = Test.UPDATE, audit.share, audit.stray
        ruling.has_other_settings = audit.has_other_settings
    elif (ruling.failed or not is_negligible) and (moves := _moves(now, history.before)):
        ruling = _by_update(now, facts, history, moves)
    ruling.by_update = True
    return ruling


def rule_on_first_sight(now: Measurement, facts: Facts, unseen: float) -> Ruling:
    """`unseen` is the distance that it may have gathered before."""
    return _without_update(now, facts, _FROM_UNSEEN * unseen)


def rule_after_unseen_updates(now: Measurement, facts: Facts, failed: Ruling) -> Ruling:
    """Updates in half precision may explain a weight that is no multiple of the other, but nothing shows that they do."""
    difference = now.difference
    # A vector may have started at zero.
    size = max(difference.norm, math.sqrt(difference.size) * (now.dims < 2) * _SIZE_OF_VECTOR)
    is_scaled = now.dims > 1 and abs(difference.slope) > max(difference.scatter, JUMP * facts.storage)
    if is_scaled or difference.distance > _MOST_FROM_UNSEEN * size:
        return failed
    return Ruling(None, failed.error, failed.budget, by_update=True, is_doubted=True)


def rule_on_moment(now: Measurement, facts: Facts, gradient_error: float, before: Measurement | None) -> Ruling:
    """A moment sums or squares gradients, and those of successive steps may cancel."""
    budget = Budget(margin=holding.margin_of(now)).allow(Allowance.ARITHMETIC, GRADIENT_JUMP * facts.storage)
    budget.allow(Allowance.GRADIENTS, 2 * GRADIENT_JUMP * gradient_error)
    budget.allow(Allowance.EARLIER_STEPS, _EARLIER_GROWTH * before.difference.error if before else 0.0)
    ruling = holding.by_norm(now.difference, budget)
    ruling.by_update = True
    if gradient_error > _ALL_ROUNDING:
        ruling.failed = None
    return ruling
