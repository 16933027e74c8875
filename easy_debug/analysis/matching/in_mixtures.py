"""Pairs the values inside a mixture of experts, whose rows follow the routing and not the batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import Aspect, ComparedAs, Rerouted
from easy_debug.analysis.matching.by_token import ByToken
from easy_debug.analysis.matching.experts import Mixture
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.rerouting import Rerouting, Rows, rerouting
from easy_debug.analysis.matching.routed_rows import RoutedRows
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, PlacedLeaf, Sides, leaves_by_path
from easy_debug.analysis.matching.step_tokens import StepTokens
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding.assembly import load_dense
from easy_debug.analysis.tokens.batch import is_integer
from easy_debug.base.errors import DamagedError, NoValueError
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site, is_inside
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense

ROUTED = "rows that are routed to experts are judged at the enclosing module"
# A token that goes elsewhere takes its whole term from one expert's gradient to another's, and changes those before it.
_OF_GRADIENT = 3.0


@dataclass
class _Sorted:
    stored: StoredLeaf

    def __call__(self) -> Dense:
        return Dense(np.sort(load_dense(self.stored).values(), axis=-1), is_tensor=True)


def _as_sets(leaves: BothLeaves) -> BothLeaves:
    """A router's choices come in the order of their scores, or in none."""

    def as_set(placed: PlacedLeaf) -> PlacedLeaf:
        stored = placed.stored.stored(placed.leaf)
        return placed.derived(placed.leaf, _Sorted(stored)) if stored.has_value else placed

    return list(map(as_set, leaves[0])), list(map(as_set, leaves[1]))


def _is_float(leaf: Leaf) -> bool:
    return bool(dtypes.noise(leaf.dtype)) and len(leaf.shape) > 1


class InMixtures:
    """Of one step, whole against whole. It is shown the sites in the order of execution."""

    def __init__(
        self,
        step: int,
        sides: Sides,
        mixtures: list[Mixture],
        tokens: StepTokens,
        by_token: ByToken,
        options: Options,
    ):
        self._step, self._sides, self._tokens, self._by_token, self._options = (
            step,
            sides,
            tokens,
            by_token,
            options,
        )
        self._mixtures = {mixture.name: mixture for mixture in mixtures}
        self._rows: dict[Site, RoutedRows | None] = {}
        # By the site of a mixture's output.
        self._found: dict[Site, Rerouting] = {}
        # Of each lane: the largest error that rerouted tokens have left. And their share of the tokens that train.
        self._errors: dict[str, float] = {}
        self._share = 0.0

    def _around(self, name: str) -> Mixture | None:
        return next((mixture for own, mixture in self._mixtures.items() if is_inside(name, own)), None)

    def _follows_routing(self, mixture: Mixture, name: str) -> bool:
        """Shared experts and their gates see every token."""
        is_expert = name == mixture.experts or is_inside(name, mixture.experts) or is_inside(mixture.experts, name)
        is_router = name == mixture.router or is_inside(mixture.router, name)
        is_helper = not self._by_token.descriptions.has_weights(name) and name.count(".") == mixture.name.count(
            "."
        ) + bool(mixture.name)
        return not is_router and ((is_expert and mixture.experts != mixture.name) or is_helper)

    def _leaves(self, site: Site) -> dict[str, BothLeaves]:
        both = leaves_by_path([side.gathered.get(site, []) for side in self._sides], self._options.renamed)
        return {path: leaves for path, leaves in both.items() if all(leaves)}

    def _first(self, site: Site, wanted: Callable[[Leaf], bool], as_sets: bool = False) -> Rows | None:
        for path, leaves in self._leaves(site).items():
            if wanted(leaves[Which.BASELINE][0].leaf):
                fits = self._by_token.fits(site, path, _as_sets(leaves) if as_sets else leaves)
                best = run_task(Task([each.fit for each in fits])).fit if len(fits) > 1 else 0
                return Rows(fits[best].fit, fits[best].tokens) if fits else None
        return None

    def _choices_each(self, mixture: Mixture, site: Site, scores: list[PlacedLeaf]) -> int | None:
        """Return how many experts each token gets, as the rows of a list of them show."""
        gathered = self._sides[Which.BASELINE].gathered
        sites = (
            site._replace(role=Role.INPUT, name=f"{mixture.experts}.{number}") for number in range(mixture.size)
        )
        rows = sum(
            stored.leaves[0].shape[0]
            for each in sites
            for _, stored in gathered.get(each, ())
            if stored.leaves[0].shape
        )
        choices, rest = divmod(rows, sum(placed.leaf.size for placed in scores) // mixture.size or 1)
        return choices if 0 < choices < mixture.size and not rest else None

    def _look_for_reroutes(self, mixture: Mixture, site: Site, leaves: BothLeaves) -> None:
        """Take the router's scores. They are compared for all tokens, and what follows them only for those that stay."""
        found, output_site = self._tokens.in_batches(leaves), site._replace(name=mixture.name)
        if found is None or not found.stream.is_by_token or output_site in self._found:
            return
        scores = self._first(site, lambda leaf: leaf is leaves[Which.BASELINE][0].leaf)
        output = self._first(output_site, _is_float)
        if scores is None or output is None:
            return
        routers = [name for name in (mixture.router, mixture.router.rpartition(".")[0]) if name != mixture.name]
        chosen = (
            self._first(site._replace(name=name), lambda leaf: is_integer(leaf) and len(leaf.shape) > 1, True)
            for name in routers
        )
        choices = self._choices_each(mixture, site, leaves[Which.BASELINE]) if mixture.is_list else None
        moved = self._found[output_site] = rerouting(scores, output, next(filter(None, chosen), None), choices)
        if len(moved.tokens) and not moved.is_too_many:
            pairs = found.stream.alignment.pairs
            pairs.leave_out(moved.tokens)
            self._share = max(self._share, (1 - pairs.is_kept.mean()) * found.stream.trains)

    def _routed(self, mixture: Mixture, site: Site, path: str, leaves: BothLeaves) -> Pair:
        pair = Pair.of(
            self._step, site, path, leaves[0][0].stored, leaves[1][0].stored, ranks=[p.rank for p in leaves[0]]
        )
        expert = mixture.expert_of(site.name)
        entry = site._replace(role=Role.INPUT, name=expert or "")
        if expert and site.role in (Role.INPUT, Role.OUTPUT) and entry not in self._rows:
            inputs = next(iter(self._leaves(entry).values()), None)
            self._rows[entry] = RoutedRows(inputs) if inputs else None
        rows = self._rows.get(entry) if expert and not site.role.traits.gradient else None
        if fit := rows and rows.fit(leaves):
            pair.tasks = [Task([fit], self._options.bounds)]
            pair.evidence.append(ComparedAs(Aspect.ROUTED_ROWS))
        else:
            pair.left_out = ROUTED
        return pair

    def pair(self, site: Site, path: str, leaves: BothLeaves, usual: Callable[[BothLeaves], Pair]) -> Pair:
        """`usual` pairs a value that has nothing to do with routing."""
        mixture = self._around(site.name) if site.role.traits.of_call else None
        leaf = leaves[Which.BASELINE][0].leaf
        if mixture is None:
            return usual(leaves)
        try:
            if self._follows_routing(mixture, site.name):
                return self._routed(mixture, site, path, leaves)
            is_of_router = site.role is not Role.INPUT and (
                site.name == mixture.router or is_inside(mixture.router, site.name)
            )
            if is_of_router and leaf.shape[-1:] == (mixture.size,) and _is_float(leaf):
                pair = usual(leaves)
                if site.role is Role.OUTPUT:
                    self._look_for_reroutes(mixture, site, leaves)
                return pair
        except (NoValueError, DamagedError):  # The enclosing module's values lack the same, or report it.
            return _left_out(usual(leaves))
        if not is_of_router:
            return usual(leaves)
        pair = usual(_as_sets(leaves))
        if (
            site.role.traits.gradient
            or len(leaf.shape) < 2
            or not pair.tasks
            or not leaves[0][0].stored.stored(leaves[0][0].leaf).has_value
        ):
            return _left_out(pair)
        pair.evidence += [ComparedAs(Aspect.CHOICES), *self._not_excused(site._replace(name=mixture.name))]
        return pair

    def _not_excused(self, output: Site) -> list[Rerouted]:
        moved = self._found.get(output)
        if moved is None or not (moved.is_too_many or moved.untied):
            return []
        return [Rerouted(len(moved.tokens) if moved.is_too_many else moved.untied, moved.total, moved.is_too_many)]

    def finish(self, pair: Pair) -> None:
        """Take every pair, in order."""
        role, name = pair.role, pair.site.name
        mixture = self._around(name) if role.traits.of_call else None
        if mixture and pair.lacking is not None and self._follows_routing(mixture, name):
            pair.left_out = ROUTED  # An expert that is sent no token need not be called.
        if role.traits.gradient or role is Role.LOSS:
            pair.rerouted = _OF_GRADIENT * math.sqrt(self._share)
        elif role.traits.of_call or role is Role.DUMP:
            pair.rerouted = self._errors.get(pair.site.lane, 0.0)
        if role is Role.OUTPUT and (moved := self._found.get(pair.site)):
            pair.evidence += self._not_excused(pair.site)
            if not moved.is_too_many:  # From here on, other tokens may look at those that went elsewhere.
                self._errors[pair.site.lane] = max(self._errors.get(pair.site.lane, 0.0), moved.error)


def _left_out(pair: Pair) -> Pair:
    pair.left_out = ROUTED
    return pair
