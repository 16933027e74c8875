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

    source: float
    baseline: float
    distance: float

    def left_by(self, factor: float) -> float:
        """Return the distance of the source from the baseline times a factor."""
        squares = (1 - factor) * (self.source**2 - factor * self.baseline**2) + factor * self.distance**2
        return math.sqrt(max(squares, 0.0))


class CommonFactor(NamedTuple):
    factor: float
    explained: set[int]


def sizes_of(source: Assembly, variant: int, difference: Difference) -> Sizes | None:
    """Return None where the index does not tell the source's norm."""
    if source.op or difference.nonfinite or not difference.norm:
        return None
    leaves = {id(stored): stored.leaf for stored in source.leaves(variant)}
    norm = math.hypot(*(leaf.stats.norm or 0.0 for leaf in leaves.values()))
    return Sizes(norm, difference.norm, difference.distance)


def find(all_sizes: Mapping[int, Sizes | None]) -> CommonFactor | None:
    """Return None unless at least half of those that differ share a factor, and some do not."""
    sizes = {key: each for key, each in all_sizes.items() if each and each.distance}
    scaled = [
        each for each in sizes.values() if each.distance <= _ESTIMATE_MARGIN * abs(each.source - each.baseline)
    ]
    if not scaled:
        return None
    factor = statistics.median_low(each.source / each.baseline for each in scaled)
    explained = {key for key, each in sizes.items() if each.left_by(factor) < _MOST_LEFT * each.distance}
    return CommonFactor(factor, explained) if len(sizes) / 2 <= len(explained) < len(all_sizes) else None
