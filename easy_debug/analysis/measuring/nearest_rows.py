"""Matches two sets of vectors that are the same but for their order, rounding, and a few that only one has."""

from __future__ import annotations

import numpy as np

_WIDTH, _CHUNK = 16, 256
# Counterparts are at most this share of their length apart, and at most so many times as far as is usual.
_FURTHEST, _ABOVE_MEDIAN = 0.15, 5.0
_LEAST = 1e-5


def sketch_rows(values: np.ndarray) -> np.ndarray:
    """Return a few numbers for each row, which keep distances about as they are."""
    directions = np.random.default_rng(0).standard_normal((values.shape[1], _WIDTH), np.float32)
    return np.nan_to_num(values @ directions, posinf=0, neginf=0).astype(np.float64)


def nearest_rows(source: np.ndarray, baseline: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take sketches. Return the source's rows that have a counterpart, in rising order, and those counterparts."""
    order, lengths = np.argsort(baseline[:, 0]), np.linalg.norm(source, axis=1)
    ranked = baseline[order]
    squares = np.square(ranked).sum(1)
    nearest = np.zeros(len(source), np.int64)
    queries = np.argsort(source[:, 0])
    for start in range(0, len(queries), _CHUNK):
        rows = queries[start : start + _CHUNK]
        # Only those can be near whose first number is.
        reach = _FURTHEST * lengths[rows].max() / np.sqrt(_WIDTH)
        low, high = np.searchsorted(ranked[:, 0], (source[rows[0], 0] - reach, source[rows[-1], 0] + reach))
        if low < high:
            nearest[rows] = order[low + (squares[low:high] - 2 * source[rows] @ ranked[low:high].T).argmin(1)]
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(source - baseline[nearest], axis=1) / lengths
    near = errors[errors <= _FURTHEST]
    rows = np.flatnonzero(
        errors <= min(_FURTHEST, max(_ABOVE_MEDIAN * np.median(near), _LEAST)) if len(near) else []
    )
    return rows, nearest[rows]
