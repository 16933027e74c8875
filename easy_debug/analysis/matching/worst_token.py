"""Tells which token an element of a compared value belongs to."""

from __future__ import annotations

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import WorstToken
from easy_debug.analysis.matching.step_of_one_run import PlacedLeaf
from easy_debug.analysis.matching.step_tokens import StepTokens
from easy_debug.analysis.matching.token_fits import TokenFit
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Fit
from easy_debug.analysis.tokens.axes import Extent, Span, readings
from easy_debug.analysis.tokens.token_pairs import TokenPairs


def of_row(pairs: TokenPairs, fits: list[TokenFit], fit: Fit, index: tuple[int, ...]) -> WorstToken:
    """Take a value that has one row for each token."""
    chosen = next(each for each in fits if each.fit[Which.BASELINE] is fit[Which.BASELINE])
    token = pairs.token(int(chosen.tokens[index[0]]))
    if chosen.axes[0].span is Span.NEXT:
        token = token._replace(position=token.position + 1, column=token.column + 1, id=None)
    return WorstToken(token, len(chosen.tokens), all(axes.span is Span.POOLED for axes in chosen.axes))


def of_element(
    tokens: StepTokens, baselines: list[PlacedLeaf], fit: Fit, index: tuple[int, ...]
) -> WorstToken | None:
    """Take a value that shapes have lined up, and the baseline's pieces of it."""
    tile, local = assembly.place_in_leaf(fit[Which.BASELINE], index)
    leaf = tile.copies[0].stored.leaf
    stored = next((placed.stored for placed in baselines if placed.leaf is leaf), None)
    place = stored and tokens.place(Which.BASELINE, stored)
    if not place or tile.offset is not None:
        return None
    pairs, extent = place.stream.alignment.pairs, Extent.of(place.stream.batch(Which.BASELINE, place.number))
    for _, axes, _ in readings(frozenset([(leaf.shape, extent)]))[:1]:
        if None not in axes[:2] and (number := pairs.at(place.number, axes, leaf.shape, local)) is not None:
            return WorstToken(pairs.token(number), len(fit[0].tiles[0].region[0]) if tile.pick else None)
    return None
