"""Pairs the values inside a mixture of experts, whose rows follow the routing and not the batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import Aspect, ComparedAs
from easy_debug.analysis.matching.by_token import ByToken
from easy_debug.analysis.matching.experts import Mixture
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.reroutes import Reroutes, are_vectors, as_sets
from easy_debug.analysis.matching.routed_rows import RoutedRows
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, Sides, leaves_by_path
from easy_debug.analysis.matching.step_tokens import StepTokens
from easy_debug.analysis.measuring.measure_pair import Task
from easy_debug.analysis.options import Options
from easy_debug.base.errors import DamagedError, NoValueError
from easy_debug.schema.record import Site, ancestors_of, is_inside, parent_of
from easy_debug.schema.roles import Role

_ROUTED = "rows that are routed to experts are judged at the enclosing module"
# The enclosing module's values lack the same, and damage is reported where the files are checked.
_UNREADABLE = (NoValueError, DamagedError)
# Pairs a value as if it had nothing to do with routing.
Usual = Callable[[BothLeaves], Pair]


class InMixtures:
    """Of one step. It is shown the sites in the order of execution."""

    def __init__(
        self, sides: Sides, mixtures: list[Mixture], tokens: StepTokens, by_token: ByToken, options: Options
    ):
        self._sides, self._by_token, self._options = sides, by_token, options
        self._mixtures = {mixture.name: mixture for mixture in mixtures}
        self._reroutes = Reroutes(tokens, by_token, self._leaves_at)
        self._rows: dict[Site, RoutedRows | None] = {}

    def _leaves_at(self, site: Site) -> dict[str, BothLeaves]:
        both = leaves_by_path([side.gathered.get(site, []) for side in self._sides], self._options.renamed)
        return {path: leaves for path, leaves in both.items() if all(leaves)}

    def _around(self, site: Site) -> Mixture | None:
        names = ancestors_of(site.name) if site.role.traits.of_call else ()
        return next(filter(None, map(self._mixtures.get, names)), None)

    def _follows_routing(self, mixture: Mixture, name: str) -> bool:
        """Experts do, and what sorts their rows. Shared experts and their gates see every token."""
        is_on_way = name == mixture.experts or is_inside(name, mixture.experts) or is_inside(mixture.experts, name)
        sorts = parent_of(name) == mixture.name and not self._by_token.descriptions.has_weights(name)
        return not mixture.routes(name) and (sorts or (is_on_way and mixture.experts != mixture.name))

    def _rows_of(self, expert: Site) -> RoutedRows | None:
        if expert not in self._rows:
            self._rows[expert] = None
            with contextlib.suppress(*_UNREADABLE):
                self._rows[expert] = next(map(RoutedRows, self._leaves_at(expert).values()), None)
        return self._rows[expert]

    def _routed(self, pair: Pair, mixture: Mixture, leaves: BothLeaves) -> Pair:
        expert = None if pair.role.traits.gradient else mixture.expert_of(pair.site.name)
        rows = expert and self._rows_of(pair.site._replace(role=Role.INPUT, name=expert))
        if rows and (fit := rows.fit(leaves)):
            pair.tasks = [Task([fit], self._options.bounds)]
            pair.evidence.append(ComparedAs(Aspect.ROUTED_ROWS))
        else:
            pair.left_out = _ROUTED
        return pair

    def _of_router(self, mixture: Mixture, site: Site, path: str, leaves: BothLeaves, usual: Usual) -> Pair:
        leaf = leaves[Which.BASELINE][0].leaf
        if are_vectors(leaf) and leaf.shape[-1] == mixture.size:
            pair = usual(leaves)
            with contextlib.suppress(*_UNREADABLE):
                if site.role is Role.OUTPUT:
                    self._reroutes.look(mixture, site, path, leaves)
            return pair
        is_readable = all(each.stored.stored(each.leaf).has_value for side in leaves for each in side)
        are_sets = is_readable and len(leaf.shape) > 1 and not site.role.traits.gradient
        pair = usual(as_sets(leaves) if are_sets else leaves)
        pair.left_out = "" if are_sets and pair.tasks else _ROUTED
        pair.evidence += [
            ComparedAs(Aspect.CHOICES),
            *self._reroutes.not_excused(site._replace(name=mixture.name)),
        ]
        return pair

    def pair(self, step: int, site: Site, path: str, leaves: BothLeaves, usual: Usual) -> Pair:
        """Pair whole with whole."""
        mixture = self._around(site)
        if mixture and self._follows_routing(mixture, site.name):
            return self._routed(Pair.between(step, site, path, leaves), mixture, leaves)
        if mixture and mixture.routes(site.name) and site.role is not Role.INPUT:
            return self._of_router(mixture, site, path, leaves, usual)
        return usual(leaves)

    def finish(self, pair: Pair) -> None:
        """Take every pair, in order."""
        mixture = self._around(pair.site) if pair.lacking is not None else None
        if mixture and self._follows_routing(mixture, pair.site.name):
            pair.left_out = _ROUTED  # An expert that is sent no token need not be called.
        self._reroutes.allow(pair)
