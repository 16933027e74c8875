"""Finds the tensors of a set that differ from their counterparts only by one factor that they share."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.tensors.difference import Difference

# A sketch of a vector may put the distance half as high again as it is.
_ESTIMATE_MARGIN = 1.5
# The factor explains a difference if taking it out leaves less than this share of it.
_MOST_LEFT = 0.8


class Sizes(NamedTuple):
    """The norms of source and baseline, and their distance. These three give the angle between the two."""

    # None for a sum of terms, whose norm the index does not tell.
    source: float | None
    baseline: float
    distance: float

    def is_explained_by(self, factor: float) -> bool:
        if self.source is None:
            return self.distance <= _ESTIMATE_MARGIN * abs(1 - factor) * self.baseline
        # The squared distance of the source from the baseline times the factor.
        left = (1 - factor) * (self.source**2 - factor * self.baseline**2) + factor * self.distance**2
        # Shrinking the baseline brings it nearer to an unrelated source too, but leaves all of that source.
        return left < min(_MOST_LEFT * self.distance, self.source / 3) ** 2

    @property
    def own_factor(self) -> float | None:
        """The factor, if the source is little else than a multiple of the baseline."""
        if self.source is None or self.distance > _ESTIMATE_MARGIN * abs(self.source - self.baseline):
            return None
        factor = self.source / self.baseline
        return factor if self.is_explained_by(factor) else None


class CommonFactor(NamedTuple):
    factor: float
    explained: set[int]


def sizes_of(source: Assembly, variant: int, difference: Difference) -> Sizes | None:
    if difference.nonfinite or not difference.norm:
        return None
    leaves = {id(stored): stored.leaf for stored in source.leaves(variant)}
    norm = math.hypot(*(leaf.stats.norm or 0.0 for leaf in leaves.values()))
    return Sizes(None if source.op else norm, difference.norm, difference.distance)


def find(all_sizes: Mapping[int, Sizes | None]) -> CommonFactor | None:
    """Return None unless at least half of those that differ share a factor, and some do not."""
    sizes = {key: each for key, each in all_sizes.items() if each and each.distance}
    factors = [each.own_factor for each in sizes.values() if each.own_factor is not None]
    if not factors:
        return None
    factor = statistics.median_low(factors)
    explained = {key for key, each in sizes.items() if each.is_explained_by(factor)}
    return CommonFactor(factor, explained) if len(sizes) / 2 <= len(explained) < len(all_sizes) else None
