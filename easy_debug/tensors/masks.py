"""Where a tensor is masked or not finite. A sketch counts an infinity as 0, and a finite mask drowns the rest in it."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf, Mask, Stats
from easy_debug.tensors import dtypes, fingerprint
from easy_debug.tensors.dense import Dense, blocks, norm

if TYPE_CHECKING:
    from easy_debug.tensors.difference import Values

# Attention masks that avoid -inf use -1e4 or less.
MASKED = -9e3
# Large values are a mask only if all others are below this share of them.
_GAP = 0.05
# What stands for each kind of element in the sketch of places.
NAN, INFINITY, MINUS_INFINITY, FINITE_MASK = 1, 2, 3, 4


def is_mask(lowest: float, largest_of_rest: float) -> bool:
    return lowest <= MASKED and largest_of_rest < -_GAP * lowest


def may_have_one(leaf: Leaf) -> bool:
    """By its norm alone, a mask on one element in ten thousand shows."""
    return leaf.mask is not None or (leaf.stats.norm or 0) >= -MASKED * math.sqrt(max(leaf.size / 10_000, 1))


def marks(values: np.ndarray, is_masked: bool) -> np.ndarray:
    kinds = [values != values, values == np.inf, values == -np.inf, (values.real <= MASKED) & is_masked]
    return np.select(kinds, [NAN, INFINITY, MINUS_INFINITY, FINITE_MASK], 0).astype(np.float32)


def rest(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values) & (values.real > MASKED), values, 0)


def encode(places: np.ndarray, of_rest: np.ndarray | None = None, norm_of_rest: float = 0.0) -> Mask:
    if of_rest is None:
        return Mask(fingerprint.encode_scaled(places))
    return Mask(fingerprint.encode_scaled(places), fingerprint.encode_sketch(of_rest, norm_of_rest), norm_of_rest)


def norm_of_rest(values: Values, lowest: float) -> float | None:
    """Return the norm of the elements between those of a finite mask, or None if there is no such mask."""
    if lowest > MASKED:
        return None
    length = 0.0
    for block in (rest(values.read(box)).ravel() for box in blocks(values.shape)):
        if not is_mask(lowest, float(np.abs(block).max())):
            return None
        length = math.hypot(length, norm(block))
    return length


def describe(dense: Dense, layout: Layout | None, stats: Stats) -> Mask | None:
    """Return None for a tensor that is all finite and has no mask."""
    length = norm_of_rest(dense, stats.min or 0) if dtypes.noise(dense.dtype) else None
    if length is None and not stats.nonfinite:
        return None
    places = fingerprint.sketch(dense, layout, functools.partial(marks, is_masked=length is not None))
    return encode(places) if length is None else encode(places, fingerprint.sketch(dense, layout, rest), length)
