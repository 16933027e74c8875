"""Leaves the padding out where ranks pair directly. Kernels differ in what they compute there."""

from __future__ import annotations

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.matching.layout_choice import Fitter
from easy_debug.analysis.matching.pair import Pair, Standing
from easy_debug.analysis.matching.step_of_one_run import PlacedLeaf, Sides
from easy_debug.analysis.matching.step_tokens import StepTokens
from easy_debug.analysis.matching.token_fits import TokenFits
from easy_debug.analysis.resharding.assembly import Fit
from easy_debug.analysis.tokens import attention
from easy_debug.analysis.tokens.axes import Span
from easy_debug.analysis.tokens.batch import Batch
from easy_debug.analysis.tokens.token_pairs import TokenPairs
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes


class WithoutPadding:
    """Of one step."""

    def __init__(self, sides: Sides, tokens: StepTokens, fitter: Fitter):
        self._sides, self._tokens, self._fits = sides, tokens, TokenFits(fitter, sides)
        self._pairs: dict[Batch, TokenPairs] = {}

    @property
    def has_left_out(self) -> bool:
        return any(not batch.real.all() for batch in self._pairs)

    def fit(self, pair: Pair, a: PlacedLeaf, b: PlacedLeaf) -> Fit | None:
        """Return None where the two leaves are to be compared as they are."""
        if not (pair.role.traits.of_call or pair.role is Role.DUMP) or a.leaf.signature == b.leaf.signature:
            return None
        if not self._tokens.has_ids or a.leaf.layout or not a.stored.stored(a.leaf).has_value:
            return None
        pair.sides = self._sides
        is_result = pair.role is Role.DUMP or pair.is_models_output
        are_masks = not is_result and attention.is_mask(a.leaf) and attention.is_mask(b.leaf)
        found = self._tokens.in_batches(([a], [b]))
        if found is None:
            return None
        if are_masks:
            pair.standing = Standing.DESCRIBES
        source, baseline = (found.stream.batch(which, next(iter(found.pieces[which]))) for which in Which)
        has_padding = not are_masks and dtypes.noise(b.leaf.dtype) and not baseline.real.all()
        is_other_form = are_masks and a.leaf.dtype != b.leaf.dtype
        if not (has_padding or is_other_form) or not np.array_equal(source.real, baseline.real):
            return None
        if baseline not in self._pairs:
            self._pairs[baseline] = TokenPairs.of_equal(source, baseline)
        fits = self._fits.of_pair(pair, self._pairs[baseline], [{0: [a]}, {0: [b]}])
        return next((each.fit for each in fits[:1] if each.axes[0].span in (Span.ALL, Span.PREDICTING)), None)
