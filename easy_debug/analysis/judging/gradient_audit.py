"""Holds each side's gradient to the sum of its own terms, on the sampled elements.

The rounding of the passes drops out of that. Averaging, clipping and a loss scale give all gradients one factor, so
a gradient is wrongly scaled if it has that factor on one side and another on the other.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.findings.evidence import Test, Which
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.base.errors import DamagedError
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes, samples

# A gradient that is further than this from any multiple of its terms was changed in another way, or is no sum of them.
_MOST_RESIDUAL = 0.01
# Rounding may lie wholly along a few large elements, and so may what clipping by value takes off.
_ALONG_RESIDUAL = 2.0
# How many gradients are asked for the common factor, and how many must agree on it.
_ASKED, _FEWEST_ALIKE = 9, 3
# A smaller difference in length is left to the test of the slope, which sees it in float32.
_LEAST_STRETCH = dtypes.noise("bfloat16")


class _Factor(NamedTuple):
    """What a gradient is, as a multiple of its terms, and by what share of that it may be off."""

    value: float
    doubt: float

    def is_like(self, other: _Factor) -> bool:
        return abs(self.value / other.value - 1) <= self.doubt + other.doubt


def _factor(gradients: list[Leaf], terms: list[Leaf]) -> _Factor | None:
    """Takes the leaves of all ranks and backward passes."""
    leaves = [leaf for leaf in (*gradients, *terms) if leaf.size]
    if (
        not terms
        or any(leaf.samples is None for leaf in leaves)
        or len(set(map(samples.whole_shape, leaves))) != 1
    ):
        return None
    places = samples.positions(samples.whole_shape(leaves[0]), None).in_whole
    given, made = np.full(len(places), np.nan), np.zeros(len(places))
    for where, values in (samples.decode(leaf) for leaf in gradients if leaf.size):
        given[np.searchsorted(places, where)] = values
    for where, values in (samples.decode(leaf) for leaf in terms if leaf.size):
        made[np.searchsorted(places, where)] += values
    with np.errstate(all="ignore"):
        value = float(given @ made / (made @ made))
        residual = float(np.linalg.norm(given - value * made) / np.linalg.norm(given))
    rounding = max(dtypes.noise(leaf.dtype) for leaf in leaves) / 2
    return _Factor(value, max(_ALONG_RESIDUAL * residual, rounding)) if residual <= _MOST_RESIDUAL else None


class _Ledger:
    """Of one side."""

    def __init__(self, side: Side):
        self._gradients: dict[str, list[Leaf]] = defaultdict(list)
        self._terms: dict[str, list[Leaf]] = defaultdict(list)
        for site, stored in (item for records in side.by_rank.values() for item in records.items()):
            if site.role in (Role.GRAD, Role.LOCAL_GRAD):
                (self._gradients if site.role is Role.GRAD else self._terms)[site.name] += stored.leaves

    def _of(self, name: str) -> _Factor | None:
        return _factor(self._gradients[name], self._terms[name])

    @functools.cached_property
    def _common(self) -> _Factor | None:
        names = list(self._gradients)
        factors = sorted(filter(None, map(self._of, names[:: math.ceil(len(names) / _ASKED)])))
        if len(factors) < _FEWEST_ALIKE:
            return None
        middle = factors[len(factors) // 2]
        alike = [factor for factor in factors if factor.is_like(middle)]
        if len(alike) < max(_FEWEST_ALIKE, len(factors) // 2 + 1):
            return None
        # The errors of several roundings are independent.
        return _Factor(middle.value, statistics.median(factor.doubt for factor in alike) / math.sqrt(len(alike)))

    def excess(self, name: str) -> float | None:
        """Return a gradient's factor over the common one, which is 1 if rounding explains the rest."""
        own = self._of(name)
        if own is None or self._common is None:
            return None
        return 1.0 if own.is_like(self._common) else own.value / self._common.value


class GradientAudit:
    """Of one step."""

    def __init__(self, sides: Sides):
        self._sides = sides

    @functools.cached_property
    def _ledgers(self) -> list[_Ledger]:
        return [_Ledger(side) for side in self._sides]

    def hold(self, ruling: Ruling, name: str, measured: Measurement) -> None:
        """Fail a watched gradient whose length differs because of a factor that it alone has, on one side."""
        stretch = math.hypot(1 + measured.difference.slope, measured.difference.scatter)
        if ruling.failed or abs(stretch - 1) < _LEAST_STRETCH:
            return
        try:
            source, baseline = (ledger.excess(name) for ledger in self._ledgers)
        except DamagedError:  # The index's checksums report that.
            return
        if source is None or baseline is None or (source == 1) == (baseline == 1):
            return
        # A layout may have factors of its own, as when ranks repeat a term. Those leave the gradient as it is.
        if abs(stretch - source / baseline) < abs(stretch - 1):
            ruling.failed, ruling.found = Test.TERMS, source * baseline
            ruling.stray = Which.SOURCE if baseline == 1 else Which.BASELINE
