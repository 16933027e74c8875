"""The sampled elements of parameters, gradients and moments, as the laws compute with them."""

from __future__ import annotations

import functools

import numpy as np

from easy_debug.schema.layouts import FlatShard, Layout, MeshShard
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors import dtypes, samples


@functools.lru_cache(maxsize=4096)
def _slots(shape: tuple[int, ...], layout: Layout | None) -> np.ndarray:
    whole = layout.whole_shape if isinstance(layout, (MeshShard, FlatShard)) else shape
    return np.searchsorted(samples.positions(whole, None).in_whole, samples.positions(shape, layout).in_whole)


def slots(leaf: Leaf) -> np.ndarray:
    """Return which of the whole's samples a leaf has."""
    return _slots(leaf.shape, leaf.layout)


def norm(values: np.ndarray) -> float:
    return float(values.dot(values)) ** 0.5


def common(a: Leaf, b: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Return two leaves' values at the samples that both have."""
    if samples.whole_shape(a) != samples.whole_shape(b):
        return np.empty(0), np.empty(0)
    x, y = samples.values([a]), samples.values([b])
    if a.layout == b.layout:
        return x, y
    _, in_a, in_b = np.intersect1d(slots(a), slots(b), assume_unique=True, return_indices=True)
    return x[in_a], y[in_b]


def spacing(values: np.ndarray, *types: str) -> np.ndarray:
    """Return at least the distance to the next number of the coarsest of these dtypes."""
    relative, smallest = map(max, zip(*map(dtypes.rounding, types)))
    return 2 * relative * np.abs(values) + smallest


def is_round(number: float, tolerance: float = 3e-4, digits: int = 2) -> bool:
    """Whether it could be a threshold that a person typed: it has at most so many digits."""
    return number > 0 and abs(float(f"{number:.{digits}g}") / number - 1) <= tolerance
