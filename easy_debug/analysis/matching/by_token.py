"""Pairs the values of a model's calls token by token, whole against whole."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.matching import worst_token
from easy_debug.analysis.matching.descriptions import AT_ENCLOSING, DESCRIBES, Descriptions, describes, is_number
from easy_debug.analysis.matching.layout_choice import Fitter, Weights
from easy_debug.analysis.matching.pair import Pair, Standing
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, PlacedLeaf, Sides
from easy_debug.analysis.matching.step_tokens import InBatches, StepTokens
from easy_debug.analysis.matching.token_fits import TokenFit, TokenFits
from easy_debug.analysis.tokens import attention
from easy_debug.analysis.tokens.axes import Span
from easy_debug.analysis.tokens.batch import Batch
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

# The tokens that are repeated may count so many times as much in a sum as the average one.
_OF_REPEATS = 2.0
# What a part of the batch may weigh in a mean.
_SIZES: tuple[Callable[[Batch], int], ...] = (
    lambda batch: batch.targets,
    lambda batch: int(np.count_nonzero(batch.real)),
    lambda batch: batch.rows,
)


class ByToken:
    """Of one step. It is shown the sites in the order of execution."""

    def __init__(self, step: int, sides: Sides, tokens: StepTokens, fitter: Fitter):
        self._step, self._sides, self._tokens, self._fitter = step, sides, tokens, fitter
        self._fits, self.descriptions = TokenFits(fitter, sides), Descriptions(sides)
        # The leaves that are weights of attention, by name and path. Their gradients do not show it.
        self._attention: set[tuple[str, str]] = set()

    def fits(self, site: Site, path: str, leaves: BothLeaves) -> list[TokenFit]:
        found = self._tokens.in_batches(leaves)
        return self._fits.of(site, path, found.stream.alignment.pairs, found.pieces) if found else []

    def _is_attention(self, site: Site, path: str, leaves: list[PlacedLeaf]) -> bool:
        if site.role is not Role.GRAD_OUTPUT and all(attention.are_weights(placed.leaf) for placed in leaves):
            self._attention.add((site.name, path))
        return (site.name, path) in self._attention

    def pair(self, site: Site, path: str, leaves: BothLeaves) -> Pair | None:
        """Return None where shapes alone are to line the value up."""
        first, every = leaves[Which.BASELINE][0], [*leaves[0], *leaves[1]]
        may_need_tokens = self._tokens.by_token or (site.role.traits.of_call and attention.is_mask(first.leaf))
        found = self._tokens.in_batches(leaves) if may_need_tokens else None
        if found is None or not (found.stream.is_by_token or attention.is_mask(first.leaf)):
            return None
        pair = Pair.between(self._step, site, path, leaves)
        pair.sides = self._sides
        if site.role is Role.TOKENS and found.stream.alignment.holds_results:
            return pair  # Pairing the sequences has compared all of its tokens.
        if self._is_attention(site, path, every) and not pair.is_models_output:
            pair.left_out = AT_ENCLOSING
            return pair
        # What is the same in all calls may have as many rows as a batch by chance.
        is_fixed = len(every) > 2 and len({placed.leaf.signature for placed in every}) == 1
        pairs = found.stream.alignment.pairs
        fits = [] if is_fixed or not first.leaf.shape else self._fits.of_pair(pair, pairs, found.pieces)
        if not fits:
            return self._by_shape(site, path, leaves, found)
        # Without padding, tokens may lie in any order, as in a PackedSequence.
        if any(axes.span is Span.UNPADDED for axes in fits[0].axes) and not pair.is_models_output:
            pair.standing, pair.left_out = Standing.GUESSED, AT_ENCLOSING * site.role.traits.gradient
        is_table = any(axes.row is None for axes in fits[0].axes)
        if self.descriptions.take(pair, leaves[Which.BASELINE], found.first_batch, is_table):
            pair.standing = Standing.DESCRIBES
        self._fitter.set_fits(pair, self._sides, leaves, [(each.fit, each.recipes) for each in fits])
        pair.worst_token = functools.partial(worst_token.of_row, pairs, fits)
        return pair

    def _weights(self, found: InBatches, size: Callable[[Batch], int]) -> Weights:
        source, baseline = (
            {
                self._sides[which].cell(placed.rank, placed.micro): size(found.stream.batch(which, number))
                for number, own in found.pieces[which].items()
                for placed in own
            }
            for which in Which
        )
        return source, baseline

    def _by_shape(self, site: Site, path: str, leaves: BothLeaves, found: InBatches) -> Pair:
        leaf, stream = leaves[Which.BASELINE][0].leaf, found.stream
        weights = [self._weights(found, size) for size in _SIZES] if is_number(leaf) else []
        pair = self._fitter.pair(self._step, site, path, self._sides, leaves, weights)
        is_inner = site.role.traits.of_call and (site.role, site.name) != (Role.OUTPUT, stream.stream.model)
        if describes(site.role, leaf) and is_inner and (is_number(leaf) or not pair.tasks):
            pair.left_out = DESCRIBES
        elif is_number(leaf) and stream.alignment.repeated_share:
            pair.leeway = _OF_REPEATS * stream.alignment.repeated_share
        elif is_number(leaf):
            pair.sums_up_batch = stream.trains and site.role is Role.OUTPUT
        elif is_inner and (site.role is not Role.INPUT or not pair.tasks):
            pair.left_out = AT_ENCLOSING
        elif is_inner:
            pair.standing = Standing.DESCRIBES
        return pair
