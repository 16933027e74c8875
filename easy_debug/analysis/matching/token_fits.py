"""The ways in which a leaf's pieces on two sides may be lined up token by token."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import Aspect, ComparedAs
from easy_debug.analysis.matching.layout_choice import BothRecipes, Fitter
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import PlacedLeaf, Sides
from easy_debug.analysis.matching.step_tokens import ByBatch
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly, Fit
from easy_debug.analysis.resharding.recipes import How, Recipe, Shape
from easy_debug.analysis.tokens import attention
from easy_debug.analysis.tokens.axes import LABELS, QUERIES, Axes, Extent, readings
from easy_debug.analysis.tokens.batch import Batch
from easy_debug.analysis.tokens.token_pairs import TokenPairs
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

# Gives the axes that a leaf is known to have, from its shape.
KnownAxes = Callable[[Shape], Axes | None]
# Each takes a pass over both sides, if the first does not fit.
_MOST_FITS = 24


class TokenFit(NamedTuple):
    fit: Fit
    # Which token each row is.
    tokens: np.ndarray
    recipes: BothRecipes
    axes: tuple[Axes, Axes]


class _Way(NamedTuple):
    tier: int
    axes: Axes
    rest: Shape
    recipes: dict[int, Recipe]

    @property
    def recipe(self) -> Recipe:
        return next(iter(self.recipes.values()))

    def parts(self) -> dict[int, Assembly]:
        return {number: recipe.build_plainly() for number, recipe in self.recipes.items()}


def _counted(masks: list[PlacedLeaf], batch: Batch) -> list[PlacedLeaf]:
    counts = [attention.as_counts(placed.stored.stored(placed.leaf), batch) for placed in masks]
    return [placed.derived(*each) for placed, each in zip(masks, counts) if each] if all(counts) else []


class TokenFits:
    def __init__(self, fitter: Fitter, sides: Sides):
        self._fitter, self._sides = fitter, sides

    def _ways(
        self, site: Site, path: str, which: Which, pieces: ByBatch, batches: list[Batch], known: KnownAxes | None
    ) -> list[_Way]:
        """The ranks that share a batch are joined in the same way in all batches."""
        by_name = {
            number: {way.name: way for way in self._fitter.ways(site, path, which, self._sides[which], leaves)}
            for number, leaves in pieces.items()
        }
        ways = []
        for name, first in next(iter(by_name.values())).items():
            if first.outer.how is not How.SAME or not all(name in own for own in by_name.values()):
                continue
            recipes = {number: own[name] for number, own in by_name.items()}
            shapes = frozenset((recipe.shape, Extent.of(batches[number])) for number, recipe in recipes.items())
            if known is None:
                ways += [_Way(*each, recipes) for each in readings(shapes, site.role.traits.gradient)]
            elif (axes := known(first.shape)) and all(axes.fits(*each) for each in shapes):
                ways.append(_Way(0, axes, axes.rest(first.shape), recipes))
        return ways

    def of(
        self, site: Site, path: str, pairs: TokenPairs, pieces: list[ByBatch], known: KnownAxes | None = None
    ) -> list[TokenFit]:
        """Return the likeliest first."""
        sources, baselines = (
            self._ways(site, path, which, pieces[which], pairs.sides[which].batches, known) for which in Which
        )
        common = self._fitter.padded.common_shape
        both = [(a, b) for a, b in itertools.product(sources, baselines) if common(a.rest, b.rest) is not None]
        # For each way to join ranks, only the most usual places of the tokens are tried.
        least: dict[object, int] = {}
        for a, b in both:
            key = a.recipe.name, b.recipe.name
            least[key] = min(least.get(key, a.tier + b.tier), a.tier + b.tier)
        both = [(a, b) for a, b in both if a.tier + b.tier == least[a.recipe.name, b.recipe.name]]
        both.sort(key=lambda each: (each[0].tier + each[1].tier, each[0].axes != each[1].axes))
        likeliest = self._fitter.likeliness(site, path)
        both.sort(key=lambda each: likeliest((each[0].recipe, each[1].recipe)))
        fits = []
        for a, b in both[:_MOST_FITS]:
            if found := pairs.fit((a.axes, b.axes), (a.parts(), b.parts())):
                (source, baseline), tokens = found
                shape = (len(tokens), *(common(a.rest, b.rest) or ()))
                fit = assembly.cropped(source, shape), assembly.cropped(baseline, shape)
                fits.append(TokenFit(fit, tokens, (a.recipe, b.recipe), (a.axes, b.axes)))
        return fits

    def _of_masks(self, pair: Pair, pairs: TokenPairs, pieces: list[ByBatch]) -> list[TokenFit]:
        counted = [
            {number: _counted(own, side.batches[number]) for number, own in by_batch.items()}
            for side, by_batch in zip(pairs.sides, pieces)
        ]
        if not all(own for by_batch in counted for own in by_batch.values()):
            return []
        return self.of(pair.site, pair.leaf, pairs, counted, lambda shape: QUERIES.get(len(shape)))

    def of_pair(self, pair: Pair, pairs: TokenPairs, pieces: list[ByBatch]) -> list[TokenFit]:
        """Masks and labels are compared by what they mean for each token, and the pair is told so."""
        number, (first, *_) = next(iter(pieces[Which.BASELINE].items()))
        batch = pairs.sides[Which.BASELINE].batches[number]
        labels = [leaf.signature for leaf in batch.calls[0].entry.leaves if leaf.path in batch.labels]
        leaves = (placed.leaf for side in pieces for own in side.values() for placed in own)
        if all(map(attention.is_mask, leaves)) and not pair.is_models_output:
            aspect, fits = Aspect.VISIBLE, self._of_masks(pair, pairs, pieces)
        elif (
            pair.role is Role.INPUT
            and first.leaf.signature in labels
            and first.leaf.shape == batch.ids.shape
            and first.leaf.path in batch.labels
        ):
            aspect, fits = Aspect.LABELS, self.of(pair.site, pair.leaf, pairs, pieces, lambda _: LABELS)
        else:
            return self.of(pair.site, pair.leaf, pairs, pieces)
        if fits and ComparedAs(aspect) not in pair.evidence:
            pair.evidence.append(ComparedAs(aspect))
        return fits
