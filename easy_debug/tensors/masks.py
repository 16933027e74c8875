"""Where a tensor is masked or not finite. A sketch counts an infinity as 0, and a finite mask drowns the rest in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Mask, Stats
from easy_debug.tensors import fingerprint
from easy_debug.tensors.dense import Dense, blocks, norm

# Attention masks that avoid -inf use -1e4 or less.
MASKED = -9e3
# Large values are a mask only if all others are below this share of them.
_GAP = 0.05
# What stands for each kind of element in the sketch of places.
NAN, INFINITY, MINUS_INFINITY, FINITE_MASK = 1, 2, 3, 4


def is_mask(lowest: float, largest_of_rest: float) -> bool:
    return lowest <= MASKED and largest_of_rest < -_GAP * lowest


def may_have_mask(stats: Stats) -> bool:
    return bool(stats.nonfinite) or (
        stats.min is not None and stats.max is not None and is_mask(stats.min, stats.max)
    )


def marks(values: np.ndarray, is_masked: bool) -> np.ndarray:
    kinds = [values != values, values == np.inf, values == -np.inf, (values.real <= MASKED) & is_masked]
    return np.select(kinds, [NAN, INFINITY, MINUS_INFINITY, FINITE_MASK], 0).astype(np.float32)


def rest(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values) & (values.real > MASKED), values, 0)


def encode(places: np.ndarray, of_rest: np.ndarray | None = None, norm_of_rest: float = 0.0) -> Mask:
    if of_rest is None:
        return Mask(fingerprint.encode_scaled(places))
    return Mask(fingerprint.encode_scaled(places), fingerprint.encode_sketch(of_rest, norm_of_rest), norm_of_rest)


def describe(dense: Dense, layout: Layout | None, stats: Stats) -> Mask | None:
    """Return None for a tensor that is all finite and has no mask."""
    if not may_have_mask(stats) or dense.raw.dtype.kind in "bi":
        return None
    largest = length = 0.0
    for values in (rest(dense.read(box)).ravel() for box in blocks(dense.shape)):
        largest, length = max(largest, float(np.abs(values).max())), math.hypot(length, norm(values))
    is_masked = is_mask(stats.min or 0, largest)
    if not (is_masked or stats.nonfinite):
        return None

    def sketch(change: Callable[[Any], np.ndarray]) -> np.ndarray:
        return fingerprint.sketch(dense, layout, change)

    return encode(sketch(lambda values: marks(values, is_masked)), sketch(rest) if is_masked else None, length)
