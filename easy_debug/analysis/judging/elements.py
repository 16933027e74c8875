"""A second look at the elements of two sides: at all of a few blocks, or at those that were sampled."""

from __future__ import annotations

import math

import numpy as np

from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.errors import DamagedError
from easy_debug.tensors import samples
from easy_debug.tensors.dense import blocks, norm
from easy_debug.tensors.masks import MASKED

_MOST_BLOCKS = 4
# No element weighs more in a slope than one at this quantile.
_HEAVIEST = 0.9
Elements = tuple[np.ndarray, np.ndarray]


def _samples(whole: Assembly, variant: int) -> dict[int, float]:
    leaves = [stored.leaf for stored in whole.leaves(variant)]
    if whole.op or whole.moved or any(leaf.samples is None for leaf in leaves):
        return {}
    return {int(at): value for leaf in leaves for at, value in zip(*samples.decode(leaf))}


def some_elements(measured: Measurement) -> Elements | None:
    """Return the source's and the baseline's, or None for an estimate that has no samples."""
    if not measured.difference.is_estimate:
        boxes = list(blocks(measured.fit[1].shape))
        boxes = boxes[:: len(boxes) // _MOST_BLOCKS + 1]
        a, b = (np.concatenate([side.read(box).ravel() for box in boxes]) for side in measured.values())
        return a, b
    try:
        source, baseline = map(_samples, measured.fit, measured.variants)
    except DamagedError:  # The index's checksums report that.
        return None
    if not baseline or source.keys() != baseline.keys():
        return None
    return np.array([source[at] for at in baseline]), np.array(list(baseline.values()))


def shared_slope(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """Return the slope with the largest elements weighed down, and its standard error if errors are independent."""
    is_plain = np.isfinite(a) & np.isfinite(b) & (b != 0) & ((b.real > MASKED) | (a != b))
    if not is_plain.any():
        return 0.0, 0.0
    a, b = (side[is_plain].astype(np.result_type(side, np.float64)) for side in (a, b))
    sizes = np.abs(b)
    weights = np.minimum(sizes / np.quantile(sizes, _HEAVIEST), 1.0) ** 2
    with np.errstate(all="ignore"):
        ratios, weights = ((a - b) / b).real, weights / weights.sum()
        slope = float(np.nansum(weights * ratios))
        return slope, math.sqrt(np.nansum((weights * (ratios - slope)) ** 2))


def scatter_of(a: np.ndarray, b: np.ndarray) -> float:
    """Return the relative distance from the nearest multiple of the baseline."""
    length = norm(b)
    return norm(a - b * (np.dot(a, b / length) / length)) / length if 0 < length < math.inf else 0.0


def distance_without_worst(a: np.ndarray, b: np.ndarray, count: int) -> float:
    gaps = np.abs(np.nan_to_num(a - b)).ravel()
    kept = gaps.size - min(count, gaps.size // 4)
    return norm(np.partition(gaps, kept - 1)[:kept])


def whole_distance_without_worst(measured: Measurement, share: float, fewest: int) -> float:
    (source, baseline), rest = measured.values(), 0.0
    for box in blocks(baseline.shape):
        a, b = source.read(box), baseline.read(box)
        rest = math.hypot(rest, distance_without_worst(a, b, fewest + int(share * a.size)))
    return rest
