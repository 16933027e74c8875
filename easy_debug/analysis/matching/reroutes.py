"""Follows the tokens of a step that went to other experts at a near-tie: leaves them out, and allows for their traces."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import Rerouted
from easy_debug.analysis.matching.by_token import ByToken
from easy_debug.analysis.matching.experts import Mixture
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, PlacedLeaf
from easy_debug.analysis.matching.step_tokens import StepTokens
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.analysis.measuring.near_ties import Rerouting, Rows, rerouting
from easy_debug.analysis.resharding.assembly import load_dense
from easy_debug.analysis.tokens.batch import is_integer
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site, is_inside, parent_of
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense

# Such a token changes its own term of every gradient. Of an expert's, which has few terms, it is a larger part.
_OF_GRADIENT, _OF_EXPERT = 2.0, 3.0
# The same elements in another order have the same distance, up to the rounding of its sum.
_AS_GOOD = 1.01
# Gives both sides' leaves at a site, by their paths.
LeavesAt = Callable[[Site], dict[str, BothLeaves]]


@dataclass
class _Sorted:
    stored: StoredLeaf

    def __call__(self) -> Dense:
        return Dense(np.sort(load_dense(self.stored).values(), axis=-1), is_tensor=True)


def as_sets(leaves: BothLeaves) -> BothLeaves:
    """A router's choices come in the order of their scores, or in none."""
    source, baseline = (
        [each.derived(each.leaf, _Sorted(each.stored.stored(each.leaf))) for each in side] for side in leaves
    )
    return source, baseline


def are_vectors(leaf: Leaf) -> bool:
    return bool(dtypes.noise(leaf.dtype)) and len(leaf.shape) > 1


def _are_choices(leaf: Leaf) -> bool:
    return is_integer(leaf) and len(leaf.shape) > 1


class Reroutes:
    def __init__(self, tokens: StepTokens, by_token: ByToken, leaves_at: LeavesAt):
        self._tokens, self._by_token, self._leaves_at = tokens, by_token, leaves_at
        # By the site of a mixture's output.
        self._found: dict[Site, Rerouting] = {}
        # Of each lane, the largest error that such tokens have left. And their share of the tokens that train.
        self._errors: dict[str, float] = {}
        self._share = 0.0
        self._mixtures: set[str] = set()

    def _rows(self, site: Site, path: str, leaves: BothLeaves) -> dict[Hashable, Rows]:
        """Return the readings that fit about equally well, by their axes. Equal layouts fit under any."""
        fits = self._by_token.fits(site, path, leaves)
        results = [run_task(Task([each.fit])).difference if len(fits) > 1 else None for each in fits]
        distances = [result.distance if result else 0.0 for result in results]
        near = (each for each, distance in zip(fits, distances) if distance <= _AS_GOOD * min(distances))
        return {each.axes: Rows(each.fit, each.tokens) for each in near}

    def _first(self, site: Site, wanted: Callable[[Leaf], bool]) -> dict[Hashable, Rows]:
        for path, leaves in self._leaves_at(site).items():
            if wanted(leaf := leaves[Which.BASELINE][0].leaf):
                return self._rows(site, path, as_sets(leaves) if is_integer(leaf) else leaves)
        return {}

    def _choices_each(self, mixture: Mixture, site: Site, scores: list[PlacedLeaf]) -> int | None:
        """Return how many experts each token gets, as the rows of a list of them show."""
        sites = (site._replace(role=Role.INPUT, name=f"{mixture.experts}.{at}") for at in range(mixture.size))
        given = [next(iter(self._leaves_at(each).values()), ([], []))[Which.BASELINE] for each in sites]
        rows = sum(sum(placed.leaf.shape[:1]) for of_expert in given for placed in of_expert)
        choices, rest = divmod(rows, sum(placed.leaf.size for placed in scores) // mixture.size or 1)
        return choices if 0 < choices < mixture.size and not rest else None

    def look(self, mixture: Mixture, site: Site, path: str, leaves: BothLeaves) -> None:
        """Take the router's scores. They are compared for all tokens, and what follows only for those that stay."""
        found, end = self._tokens.in_batches(leaves), site._replace(name=mixture.name)
        if found is None or not found.stream.is_by_token or end in self._found:
            return
        scores, output = self._rows(site, path, leaves), next(iter(self._first(end, are_vectors).values()), None)
        if not scores or output is None:
            return
        routers = (name for name in (mixture.router, parent_of(mixture.router)) if name != mixture.name)
        chosen = next(filter(None, (self._first(site._replace(name=name), _are_choices) for name in routers)), {})
        count = self._choices_each(mixture, site, leaves[Which.BASELINE])
        # Under the right reading of flat rows, the tokens that moved are those whose outputs stand out.
        readings = (rerouting(own, output, chosen.get(axes), count) for axes, own in scores.items())
        moved = max(readings, key=lambda each: each.error)
        self._found[end] = moved
        if len(moved.tokens) and not moved.is_too_many:
            pairs = found.stream.alignment.pairs
            pairs.leave_out(moved.tokens)
            self._share = max(self._share, float(1 - pairs.is_kept.mean()) * found.stream.trains)
            self._mixtures.add(mixture.name)

    def not_excused(self, end: Site) -> list[Rerouted]:
        moved = self._found.get(end)
        if moved is None or not (moved.is_too_many or moved.untied):
            return []
        return [Rerouted(len(moved.tokens) if moved.is_too_many else moved.untied, moved.total, moved.is_too_many)]

    def allow(self, pair: Pair) -> None:
        """Take every pair, in order."""
        role, lane = pair.role, pair.site.lane
        if role.traits.gradient or role is Role.LOSS:
            is_of_expert = role.traits.of_parameter and any(
                is_inside(pair.site.name, each) for each in self._mixtures
            )
            pair.rerouted = math.sqrt(self._share) * (_OF_EXPERT if is_of_expert else _OF_GRADIENT)
        elif role.traits.of_call or role is Role.DUMP:
            pair.rerouted = self._errors.get(lane, 0.0)
        if moved := self._found.get(pair.site):
            pair.evidence += self.not_excused(pair.site)
            if not moved.is_too_many:  # From here on, other tokens may look at those that went elsewhere.
                self._errors[lane] = max(self._errors.get(lane, 0.0), moved.error)
