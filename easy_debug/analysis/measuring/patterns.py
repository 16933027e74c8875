"""Tests whether the source is the baseline in another arrangement, or in a narrower dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from easy_debug.analysis.findings.evidence import Rolled, Transposed
from easy_debug.analysis.resharding.assembly import Assembly, Fit, Whole
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import blocks
from easy_debug.tensors.difference import Difference, Values, measure

_SHORT_SHIFTS = (1, -1, 2, -2, 3, -3, 4, -4)
# A tensor with fewer different elements may fit a half dtype by chance. Half precision explains no larger error.
_ENOUGH_VALUES, _MOST_FROM_HALF = 16, 0.2


class _Swapped:
    def __init__(self, values: Values, first: int, second: int):
        self._values = values
        self._dims = list(range(len(values.shape)))
        self._dims[first], self._dims[second] = second, first
        self.shape = tuple(values.shape[dim] for dim in self._dims)

    def read(self, box: Any) -> np.ndarray:
        return self._values.read(tuple(box[dim] for dim in self._dims)).transpose(self._dims)


class _Shifted:
    def __init__(self, values: Values, dim: int, shift: int):
        self._values, self._dim, self._shift, self.shape = values, dim, shift, values.shape

    def read(self, box: Any) -> np.ndarray:
        cuts, dim = list(box), self._dim
        cuts[dim] = (np.arange(cuts[dim].start, cuts[dim].stop) - self._shift) % self.shape[dim]
        return self._values.read(tuple(cuts))


def _fits(source: Values, candidate: Values, allowed: float) -> bool:
    if candidate.shape != source.shape:
        return False
    difference = measure(source, candidate, give_up=allowed)
    # Texts differ by no distance.
    is_measurable = difference.distance > 0 or not difference.unequal
    return is_measurable and not difference.nonfinite and difference.distance <= allowed


def transposition(source: Values, baseline: Values, allowed: float) -> Transposed | None:
    """`allowed` is the distance that rounding explains."""
    ndim = len(baseline.shape)
    for first in reversed(range(ndim)):
        for second in range(first + 1, ndim):
            if _fits(source, _Swapped(baseline, first, second), allowed):
                return Transposed((first, second), ndim)
    return None


def roll(source: Values, baseline: Values, allowed: float) -> Rolled | None:
    for dim, size in enumerate(baseline.shape):
        for shift in (*_SHORT_SHIFTS, size // 2):
            if 0 < 2 * abs(shift) <= size and _fits(source, _Shifted(baseline, dim, shift), allowed):
                return Rolled(dim, shift)
    return None


def _narrowest_dtype(side: Assembly) -> str | None:
    if side.leaf.dtype == "float":
        return dtypes.narrowest_half(np.array([float(stored.leaf.value or 0) for stored in side.leaves()]))
    if side.leaf.dtype != "float32":
        return None
    values = np.asarray(Whole(side).read(next(blocks(side.shape))), np.float32).ravel()
    values = np.unique(values[np.isfinite(values)])
    return dtypes.narrowest_half(values) if len(values) >= _ENOUGH_VALUES else None


def widened_from(fit: Fit, difference: Difference) -> str | None:
    """Return the half dtype that all of a wider side's values fit, if that may be why the sides differ."""
    if difference.is_estimate or difference.error > _MOST_FROM_HALF or 2 * difference.unequal < difference.size:
        return None
    return next(filter(None, map(_narrowest_dtype, fit)), None)
