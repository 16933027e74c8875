"""Finds the tokens that rounding sent to other experts: their scores were nearly tied, and their outputs stand out."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.resharding.assembly import Fit, Whole
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import blocks

# Two scores are tied within so many times the usual error of a score, and so many steps of their dtype.
_TIE, _STEPS = 6.0, 4.0
# An output stands out at so many times the median token's error.
_STANDS_OUT = 3.0
# Where the number of choices was not recorded, a tie may lie between any two of the highest scores.
_MOST_CHOICES = 8
# bfloat16 was seen to move about 5% of a layer's tokens among 16 experts.
# Far more means that the router barely tells its experts apart.
MOST_REROUTED = 0.25


class Rows(NamedTuple):
    """A value with one row for each of some tokens."""

    fit: Fit
    tokens: np.ndarray

    def read(self) -> list[np.ndarray]:
        box = tuple(slice(0, size) for size in self.fit[0].shape)
        return [Whole(side).read(box).reshape(len(self.tokens), -1) for side in self.fit]


class Rerouting(NamedTuple):
    # Those that went elsewhere at a near-tie, and how many did so without one.
    tokens: np.ndarray
    untied: int
    total: int
    # What they add to the relative error of the mixture's output.
    error: float

    @property
    def is_too_many(self) -> bool:
        return len(self.tokens) > max(1, MOST_REROUTED * self.total)


def _near_ties(scores: Rows, choices: int | None) -> np.ndarray:
    source, baseline = (side.astype(np.float64) for side in scores.read())
    ranked = -np.sort(-baseline, axis=1)
    gaps = -np.diff(ranked, axis=1)
    gaps = gaps[:, choices - 1 : choices] if choices else gaps[:, :_MOST_CHOICES]
    # The scores are judged themselves, so a token's own error is one that rounding explains.
    errors = source - baseline
    usual = np.maximum(_TIE * np.median(np.sqrt(np.square(errors).mean(1))), np.ptp(errors, axis=1))
    step = max(dtypes.rounding(side.leaf.dtype)[0] for side in scores.fit) * np.abs(ranked).max(1)
    return gaps.min(1, initial=math.inf) <= usual + _STEPS * step


def _errors(output: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the squares of each token's error and of its length."""
    source, baseline = map(Whole, output.fit)
    gaps, lengths = np.zeros((2, len(output.tokens)))
    for box in blocks(baseline.shape):
        a, b = (
            side.read(box).reshape(box[0].stop - box[0].start, -1).astype(np.float64)
            for side in (source, baseline)
        )
        gaps[box[0]] += np.square(a - b).sum(1)
        lengths[box[0]] += np.square(b).sum(1)
    return gaps, lengths


@np.errstate(all="ignore")
def rerouting(scores: Rows, output: Rows, choices: Rows | None, count: int | None) -> Rerouting:
    """`choices` are the router's, if it returns them. `count` is how many experts each token gets, if that is known."""
    gaps, lengths = _errors(output)
    if choices is None:
        errors = np.sqrt(gaps / lengths)
        least = max(dtypes.noise(side.leaf.dtype) for side in output.fit)
        # Where most tokens went elsewhere, the median is one of them.
        moved = output.tokens[errors > _STANDS_OUT * max(np.nanquantile(errors, 0.4), least)]
    else:
        source, baseline = choices.read()
        moved, count = choices.tokens[(source != baseline).any(1)], source.shape[1]
    tied = np.intersect1d(moved, scores.tokens[_near_ties(scores, count)])
    error = math.sqrt(gaps[np.isin(output.tokens, tied)].sum() / (lengths.sum() or 1))
    return Rerouting(tied, 0 if choices is None else len(moved) - len(tied), len(scores.tokens), error)
