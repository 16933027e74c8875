"""What each value's producers hand on to it, within one step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from easy_debug.analysis.judging.facts import GRADIENTS, Facts, Nature, nature_of_role, noise_of
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import Origin, Origins
from easy_debug.analysis.matching.supplements import FITTED_BY_TRIAL
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

# An error that a sum or a huge channel hides in one tensor comes out again a few records later.
_FADING = 0.9


@dataclass(slots=True)
class Carried:
    """The largest relative errors that reach a value, by the way that they come."""

    inputs: float = 0.0
    weights: float = 0.0
    gradients: float = 0.0
    # The part of them that lies along the value, and that of the worst element against the largest.
    slope: float = 0.0
    peak: float = 0.0
    # The noise of the dtypes that it comes in, and the coarsest noise anywhere behind it.
    noise: float = 0.0
    coarsest: float = 0.0
    is_from_gradient: bool = False
    # Whether some of its producers were recorded and not compared, and whether a gradient among those may have tipped.
    has_unseen: bool = False
    has_unseen_kink: bool = False
    # Whether a gradient behind it differs by elements that tipped at a kink.
    has_tipped: bool = False

    def add(self, other: Carried) -> None:
        if other.inputs > self.inputs:
            self.inputs = other.inputs
        if other.weights > self.weights:
            self.weights = other.weights
        if other.gradients > self.gradients:
            self.gradients = other.gradients
        if other.slope > self.slope:
            self.slope = other.slope
        if other.peak > self.peak:
            self.peak = other.peak
        if other.noise > self.noise:
            self.noise = other.noise
        if other.coarsest > self.coarsest:
            self.coarsest = other.coarsest
        self.is_from_gradient |= other.is_from_gradient
        self.has_unseen |= other.has_unseen
        self.has_unseen_kink |= other.has_unseen_kink
        self.has_tipped |= other.has_tipped

    @property
    def largest(self) -> float:
        return max(self.inputs, self.weights, self.gradients)


def handed_on(facts: Facts, error: float, slope: float, peak: float, got: Carried) -> Carried:
    """Return what a value with these errors gives to those that are computed from it."""
    nature = facts.nature
    carried = Carried(slope=slope, peak=peak, coarsest=max(facts.arithmetic, got.coarsest))
    if nature is Nature.WEIGHT:
        carried.weights = error
    elif nature in GRADIENTS:
        carried.gradients, carried.is_from_gradient = max(error, _FADING * got.gradients), True
        carried.inputs, carried.noise, carried.has_tipped = _FADING * got.inputs, facts.arithmetic, got.has_tipped
    elif nature is Nature.METRIC:  # The backward pass starts from a loss, whatever its value.
        carried = Carried(got.inputs, coarsest=carried.coarsest, is_from_gradient=True)
    else:
        carried.inputs = max(error, _FADING * got.inputs)
        carried.noise = 0.0 if nature is Nature.BUFFER else facts.arithmetic
    return carried


def _producers(leaf: Leaf, origins: Origins) -> Iterator[Origin]:
    return filter(None, map(origins.get, (*leaf.producers, *leaf.maybe)))


class Lineage:
    def __init__(self) -> None:
        self._of_site: dict[tuple[Site, str], Carried] = {}
        # Of leaves that were recorded and not compared, by their identity.
        self._passed_through: dict[int, Carried] = {}

    def note(self, pair: Pair, carried: Carried) -> None:
        key = pair.site, pair.leaf
        if key in self._of_site:
            self._of_site[key].add(carried)
        else:
            self._of_site[key] = carried

    def _known(self, origin: Origin) -> Carried | None:
        return self._of_site.get((origin.site, origin.leaf.path)) or self._passed_through.get(id(origin.leaf))

    def _pass_through(self, start: Origin, origins: Origins) -> Carried:
        """A value that was not compared hands on what it got. Its producers have lower ids, so this ends."""
        waiting = [start]
        while waiting:
            site, leaf = waiting[-1]
            earlier = [each for each in _producers(leaf, origins) if each.leaf.id < leaf.id]
            if unknown := [each for each in earlier if self._known(each) is None]:
                waiting += unknown
                continue
            nature = nature_of_role(site.role)
            carried = Carried(noise=0.0 if nature is Nature.WEIGHT else noise_of(leaf))
            for each in filter(None, map(self._known, earlier)):
                carried.add(each)
            carried.is_from_gradient |= site.role is Role.LOSS
            # A loss and the terms of a gradient are judged by the gradients that they lead to.
            carried.has_unseen |= site.role not in FITTED_BY_TRIAL
            carried.has_unseen_kink |= leaf.kinked and nature in GRADIENTS
            self._passed_through[id(leaf)] = carried
            waiting.pop()
        return self._passed_through[id(start.leaf)]

    def incoming(self, pair: Pair) -> Carried | None:
        """Return None if neither run knows a producer. Each may know some, as a pipeline's stage does."""
        got = None
        for leaf, origins, is_whole in pair.traces():
            for origin in _producers(leaf, origins):
                got = got or Carried()
                got.add(self._known(origin) or self._pass_through(origin, origins))
            # Of what was not compared, each side tells its own dtypes.
            if is_whole and got and not got.has_unseen:
                break
        return got
