"""What one side did to its gradients after the backward passes, as the sampled elements of their terms tell it."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.matching.step_of_one_run import Side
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


class _Sampled(NamedTuple):
    """A gradient as the optimizer got it, the sum of its terms, and the noise of their dtypes."""

    given: np.ndarray
    made: np.ndarray
    noise: float


class _Factor(NamedTuple):
    """What a gradient is, as a multiple of its terms, and by what share of that it may be off."""

    value: float
    doubt: float

    def is_like(self, other: _Factor) -> bool:
        return abs(self.value / other.value - 1) <= self.doubt + other.doubt


class Clamp(NamedTuple):
    """The value that a gradient was clipped to, and how many times as long it was before."""

    bound: float
    shrinkage: float


def _sample(gradients: list[Leaf], terms: list[Leaf]) -> _Sampled | None:
    """Takes the leaves of all ranks and backward passes."""
    gradients, terms = ([leaf for leaf in leaves if leaf.size] for leaves in (gradients, terms))
    leaves = [*gradients, *terms]
    shapes = set(map(samples.whole_shape, leaves))
    if not terms or len(shapes) != 1 or any(leaf.samples is None for leaf in leaves):
        return None
    places = samples.positions(shapes.pop(), None).in_whole
    given, made = np.full(len(places), np.nan), np.zeros(len(places))
    try:
        for where, values in map(samples.decode, gradients):
            given[np.searchsorted(places, where)] = values
        for where, values in map(samples.decode, terms):
            made[np.searchsorted(places, where)] += values
    except DamagedError:  # The index's checksums report that.
        return None
    is_known = np.isfinite(given).all() and np.isfinite(made).all() and given.any() and made.any()
    return _Sampled(given, made, max(dtypes.noise(leaf.dtype) for leaf in leaves)) if is_known else None


@np.errstate(all="ignore")
def _factor(sampled: _Sampled) -> _Factor | None:
    given, made, noise = sampled
    value = float(given @ made / (made @ made))
    residual = float(np.linalg.norm(given - value * made) / np.linalg.norm(given))
    return _Factor(value, max(_ALONG_RESIDUAL * residual, noise / 2)) if residual <= _MOST_RESIDUAL else None


@np.errstate(all="ignore")
def _clamp(sampled: _Sampled) -> Clamp | None:
    given, made, _ = sampled
    bound = float(np.abs(given).max())
    inside = (np.abs(given) < bound) & (made != 0)
    # The elements that stayed inside tell the factor that came first. Without any, take the least that fits.
    least = bound / np.abs(made[made != 0]).min()
    factor = given[inside] @ made[inside] / (made[inside] @ made[inside]) if inside.any() else least
    before, norm = factor * made, np.linalg.norm(given)
    fits = np.linalg.norm(given - before.clip(-bound, bound)) <= _MOST_RESIDUAL * norm
    return Clamp(bound, float(np.linalg.norm(before) / norm)) if fits else None


class GradientTerms:
    """Of one side and step. Averaging, a loss scale and clipping by the global norm give all gradients one factor."""

    def __init__(self, side: Side):
        self._gradients: dict[str, list[Leaf]] = defaultdict(list)
        self._terms: dict[str, list[Leaf]] = defaultdict(list)
        for site, stored in (item for records in side.by_rank.values() for item in records.items()):
            if site.role in (Role.GRAD, Role.LOCAL_GRAD):
                (self._gradients if site.role is Role.GRAD else self._terms)[site.name] += stored.leaves

    @property
    def names(self) -> list[str]:
        return list(self._gradients)

    def _sampled(self, name: str) -> _Sampled | None:
        return _sample(self._gradients.get(name, []), self._terms.get(name, []))

    def _factor_of(self, name: str) -> _Factor | None:
        sampled = self._sampled(name)
        return _factor(sampled) if sampled else None

    @functools.cached_property
    def _some_factors(self) -> list[_Factor]:
        names = list(self._gradients)
        return sorted(filter(None, map(self._factor_of, names[:: math.ceil(len(names) / _ASKED)])))

    @functools.cached_property
    def _common(self) -> _Factor | None:
        factors = self._some_factors
        alike = [factor for factor in factors if factor.is_like(factors[len(factors) // 2])]
        if len(alike) < max(_FEWEST_ALIKE, len(factors) // 2 + 1):
            return None
        # The errors of several roundings are independent.
        doubt = statistics.median(factor.doubt for factor in alike) / math.sqrt(len(alike))
        return _Factor(factors[len(factors) // 2].value, doubt)

    def excess(self, name: str) -> float | None:
        """Return a gradient's factor over the common one, which is 1 if rounding explains the rest."""
        own = self._factor_of(name)
        if own is None or self._common is None:
            return None
        return 1.0 if own.is_like(self._common) else own.value / self._common.value

    def has_own_factor(self, name: str) -> bool:
        own = self._factor_of(name)
        if own is None or len(self._some_factors) < _FEWEST_ALIKE:
            return False
        return self._common is None or not own.is_like(self._common)

    def clamp(self, name: str) -> Clamp | None:
        sampled = self._sampled(name)
        return _clamp(sampled) if sampled else None
