"""Holds each cell of a table's column to its own size, so that none hides behind the large ones."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from easy_debug.tensors.difference import Difference

# In a column of both signs, a cell near zero is a difference of larger numbers, and carries their rounding.
# It is held to the column's lower quartile instead, but to no more than this many times its own size.
_MOST_CANCELLATION = 1000


def _scales(source: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    sizes = np.where(baseline == 0, np.abs(source), np.abs(baseline))
    if not ((baseline.real < 0).any() and (baseline.real > 0).any()):
        return sizes
    return np.clip(np.quantile(sizes, 0.25, method="lower"), sizes, _MOST_CANCELLATION * sizes)


def by_worst_cell(difference: Difference, source: np.ndarray, baseline: np.ndarray) -> Difference:
    """Return the difference with the relative error and the place of its worst cell."""
    if difference.discrete or difference.nonfinite or not (difference.unequal and difference.norm):
        return difference
    rows = np.flatnonzero(np.isfinite(source) & np.isfinite(baseline))
    a, b = (side[rows].astype(np.result_type(side, np.float64)) for side in (source, baseline))
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(a - b) / _scales(a, b))
    at = int(errors.argmax())
    return replace(
        difference,
        distance=max(difference.distance, float(errors[at]) * difference.norm),
        worst=(int(rows[at]),),
        pair=(a[at].item(), b[at].item()),
    )
