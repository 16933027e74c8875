"""Hands each value of a step to what can line it up: its tokens, the routing of experts, or its shapes."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from easy_debug.analysis.matching import descriptions, lone_tokens, worst_token
from easy_debug.analysis.matching.by_token import ByToken
from easy_debug.analysis.matching.experts import Mixture
from easy_debug.analysis.matching.in_mixtures import InMixtures
from easy_debug.analysis.matching.layout_choice import Fitter
from easy_debug.analysis.matching.pair import Pair, Standing
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, Sides
from easy_debug.analysis.matching.step_tokens import StepTokens
from easy_debug.analysis.matching.without_padding import WithoutPadding
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role


class BeyondShapes:
    """Of one step."""

    def __init__(self, step: int, sides: Sides, tokens: StepTokens, mixtures: list[Mixture], fitter: Fitter):
        self._step, self._sides, self.tokens, self._fitter = step, sides, tokens, fitter
        self._by_token = ByToken(step, sides, tokens, fitter)
        self._in_mixtures = (
            InMixtures(sides, mixtures, tokens, self._by_token, fitter.options) if mixtures else None
        )
        self.without_padding = WithoutPadding(sides, tokens, fitter)

    def name_tokens(self, pair: Pair, leaves: BothLeaves) -> None:
        """Let a pair that shapes have lined up tell the token of its worst element."""
        if self.tokens.has_ids and not pair.role.traits.model_state:
            pair.worst_token = functools.partial(worst_token.of_element, self.tokens, leaves[1])

    def _usual(self, site: Site, path: str, leaves: BothLeaves) -> Pair:
        pair = self._by_token.pair(site, path, leaves) if self.tokens.has_ids else None
        if pair is None:
            pair = self._fitter.pair(self._step, site, path, self._sides, leaves)
            self.name_tokens(pair, leaves)
        return pair

    def pair(self, site: Site, path: str, leaves: BothLeaves) -> Pair:
        """Pair whole with whole."""
        usual = functools.partial(self._usual, site, path)
        return (
            self._in_mixtures.pair(self._step, site, path, leaves, usual) if self._in_mixtures else usual(leaves)
        )

    def around(self, site: Site, pairs: Iterator[Pair]) -> Iterator[Pair]:
        """Add to the pairs of a site those of the tokens that only one side has."""
        lone = lone_tokens.faults_at(self._step, site, self.tokens.by_token, self._sides)
        for each in (lone, pairs) if site.role is Role.INPUT else (pairs, lone):
            yield from each

    def finish(self, pair: Pair) -> None:
        """Take every pair of the step, in order."""
        if self._in_mixtures:
            self._in_mixtures.finish(pair)
        translation = self._sides[1].translation
        if translation and pair.role.traits.of_call and pair.site.name in translation.modules.guessed:
            pair.standing = Standing.GUESSED
            if pair.role not in (Role.INPUT, Role.OUTPUT):
                pair.left_out = "its counterpart in the other code base is a guess"
        if self.tokens.has_ids and not (pair.tasks or pair.left_out or pair.lone):
            is_by_token = any(stream.stream.lane == pair.site.lane for stream in self.tokens.by_token)
            pair.left_out = descriptions.why_needless(pair, is_by_token)
