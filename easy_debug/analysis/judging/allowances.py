"""Ways in which correct runs exceed the usual tolerance. Each looks at the values again."""

from __future__ import annotations

import math

import numpy as np

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging.ruling import JUMP, PEAK, Measurement, Ruling
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.tensors.dense import BLOCK, blocks, norm

# A tipped element's gradient is switched off on one side, or passes a leaky slope: it changes by most of itself.
_TIPPED_SHARE = 0.7
# Outlying channels are at most one in so many, in a vector of at least so many.
_CHANNELS_PER_OUTLIER, _FEWEST_CHANNELS = 50, 100
# What they may do to an error that is only estimated.
_MOST_FROM_OUTLIERS = 0.75
# A gradient with a larger relative error is all rounding.
_ALL_ROUNDING = 0.5


def only_kinks(measured: Measurement, limit: float, incoming: float) -> bool:
    """Whether the error lies in the few elements where rounding tipped a ReLU or a max the other way."""
    difference, (source, baseline) = measured.difference, measured.values()
    tipped, rest = 0, 0.0
    for box in blocks(baseline.shape):
        a, b = source.read(box).ravel(), baseline.read(box).ravel()
        gap = np.nan_to_num(a - b)
        is_kink = np.abs(gap) > _TIPPED_SHARE * np.maximum(np.abs(a), np.abs(b))
        is_kink &= (np.abs(gap) > limit * difference.rms) & (a * b >= 0)
        tipped += int(np.count_nonzero(is_kink))
        rest = math.hypot(rest, norm(gap[~is_kink]))
    # The share of elements that lie within the incoming error of zero is about that error.
    return tipped <= 4 + 4 * incoming * difference.size and rest <= limit * difference.norm


def only_outlying_channels(measured: Measurement, limit: float) -> bool:
    """Trained models have a few huge channels, in which a norm's gradient magnifies rounding by the root of its width."""
    difference, size = measured.difference, measured.difference.size
    if not _FEWEST_CHANNELS <= size <= BLOCK or difference.error > min(limit * math.sqrt(size) / 4, 1.0):
        return False
    if difference.is_estimate:
        return difference.error < _MOST_FROM_OUTLIERS
    a, b = (side.read((slice(0, size),)) for side in measured.values())
    usual = np.argsort(np.abs(a - b))[: -(size // _CHANNELS_PER_OUTLIER)]
    return norm((a - b)[usual]) <= limit * norm(b[usual])


def _share_of_update(gradient_error: float, is_adaptive: bool, dims: int) -> float:
    """Return how much of an update may come out differently."""
    if not is_adaptive:
        return min(JUMP * gradient_error, 2.0)
    # Adam takes a full step in the direction of a gradient's sign, however small the gradient.
    share = min(JUMP * math.sqrt(gradient_error), 2.0)
    return max(share, 1.2) if dims < 2 else share


def allow_for_update(
    ruling: Ruling,
    now: Measurement,
    before: Measurement,
    noise: float,
    gradient_error: float,
    is_gradient_recorded: bool,
    is_adaptive: bool,
) -> None:
    """A parameter may differ by what it differed before, and by what rounding did to its update."""
    if [side.shape for side in before.fit] != [side.shape for side in now.fit]:
        return
    in_source, in_baseline = (run_task(Task([sides])).difference for sides in zip(now.fit, before.fit))
    if in_source is None or in_baseline is None:
        return
    update, difference, earlier = in_baseline, now.difference, before.difference
    # A gradient that is all rounding moves the two sides by different amounts.
    if gradient_error > _ALL_ROUNDING or (not is_gradient_recorded and now.dims < 2):
        update = max(in_source, in_baseline, key=lambda moved: moved.distance)
    share = _share_of_update(gradient_error, is_adaptive, now.dims)
    longest_move = update.distance / math.sqrt(update.size) if update.is_estimate else update.largest
    allowed = 1.2 * earlier.distance + share * update.distance + noise * difference.norm
    if is_adaptive:  # A few elements may have gone the other way.
        allowed += 4 * longest_move
    if difference.is_estimate:
        allowed *= 1.3
    for_one_element = 2 * earlier.largest + (2.5 if is_adaptive else share) * longest_move
    for_one_element += PEAK * JUMP * noise * difference.peak
    ruling.limit = max(ruling.limit, allowed / difference.norm if difference.norm else 0.0)
    ruling.by_update = True
    ruling.wrong = difference.distance > allowed or difference.largest > for_one_element
    ruling.test = Test.ELEMENT if ruling.error <= ruling.limit else Test.ERROR
