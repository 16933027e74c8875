"""How far two tensors are apart when one of them was not stored whole."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.base.errors import NoValueError
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors import dtypes, fingerprint
from easy_debug.tensors.dense import Dense, blocks, norm
from easy_debug.tensors.difference import Basis, Bounds, Difference
from easy_debug.tensors.fingerprint import WIDTH

# What two devices' float32 products leave between the fingerprints of one tensor.
PRECISION = 3e-6


@dataclass
class _Summary:
    norm: float | None
    nonfinite: int
    nans: int
    sketch: np.ndarray | None = None
    # Whether the rows of the sketch hold, or only its column sums.
    has_rows: bool = False


def _of_values(assembly: Assembly, variant: int, layout: Layout | None) -> _Summary:
    """`layout` is that of the other side's only leaf, whose sketch used its shard's positions."""
    whole = Whole(assembly, variant)
    is_shard = layout is not None and assembly.is_single
    sketch = (
        fingerprint.sketch(whole.dense(assembly.tiles[0]), layout) if is_shard else np.zeros(fingerprint.SHAPE)
    )
    length, nonfinite, nans = 0.0, 0, 0
    for box in blocks(assembly.shape):
        values = np.asarray(whole.read(box))
        finite = np.isfinite(values)
        length = math.hypot(length, norm(values[finite].ravel()))
        nonfinite += values.size - int(np.count_nonzero(finite))
        nans += int(np.count_nonzero(values != values))
        if not is_shard:
            region = tuple(range(cut.start, cut.stop) for cut in box)
            sketch += fingerprint.sketch_part(Dense(values), region, assembly.shape)
    return _Summary(length, nonfinite, nans, sketch, has_rows=True)


def _of_index(assembly: Assembly, variant: int) -> _Summary:
    # A flat shard is one leaf in several tiles.
    by_id = {
        id(stored): (stored.leaf, tile.weight) for tile, stored in zip(assembly.tiles, assembly.leaves(variant))
    }
    weighted = list(by_id.values())
    summary = _Summary(
        None, sum(leaf.stats.nonfinite for leaf, _ in weighted), sum(leaf.stats.nan for leaf, _ in weighted)
    )
    if not assembly.op and all(leaf.finite_norm is not None for leaf, _ in weighted):
        summary.norm = math.hypot(*((leaf.finite_norm or 0.0) * weight for leaf, weight in weighted))
    is_linear = assembly.op in (None, "sum") and len(assembly.shape) - 1 not in assembly.moved
    if is_linear and all(leaf.sketch is not None for leaf, _ in weighted):
        summary.sketch = np.sum([fingerprint.decode_sketch(leaf) * weight for leaf, weight in weighted], axis=0)
        summary.has_rows = not assembly.moved
    return summary


def _has_values(assembly: Assembly, variant: int) -> bool:
    return all(
        stored.has_value and not (stored.file and stored.file.excuse) for stored in assembly.leaves(variant)
    )


def _bits_differ(a: Leaf, b: Leaf) -> bool:
    # The two kinds of digest differ in length.
    is_same_kind = len(a.digest or "") == len(b.digest or "") and a.dtype == b.dtype
    return is_same_kind and a.is_exact and b.is_exact and a.signature != b.signature


def _nonfinite_mismatches(a: _Summary, b: _Summary, are_counts_exact: bool) -> int:
    if are_counts_exact and a.nonfinite != b.nonfinite:
        return abs(a.nonfinite - b.nonfinite)
    return int(bool(a.nonfinite) != bool(b.nonfinite) or bool(a.nans) != bool(b.nans))


def _add_sketches(difference: Difference, a: _Summary, b: _Summary) -> None:
    assert a.sketch is not None and b.sketch is not None
    if a.norm is None and b.norm is None:
        difference.norm = norm(b.sketch[:WIDTH].ravel()) / WIDTH
    gap = (a.sketch - b.sketch)[:, :WIDTH]
    if a.has_rows and b.has_rows:
        difference.basis, distance = Basis.SKETCH, norm(gap[:WIDTH].ravel()) / WIDTH
    else:
        # Rounding that all rows share adds up in the column sums, but so do the values that carry it.
        scale = max(norm(b.sketch[WIDTH]), math.sqrt(WIDTH) * difference.norm)
        share = norm(gap[WIDTH]) / scale if scale else 0.0
        difference.basis, distance = Basis.SUMS, share * difference.norm
    difference.distance = max(difference.distance, distance)


def _add_statistics(difference: Difference, a: Leaf, b: Leaf) -> None:
    """Each statistic gives a distance that the true one cannot be below."""
    x, y = a.stats, b.stats
    for own, other, scale in (
        (x.min, y.min, 1.0),
        (x.max, y.max, 1.0),
        (x.mean, y.mean, math.sqrt(difference.size)),
    ):
        if own is not None and other is not None:
            difference.distance = max(difference.distance, abs(own - other) * scale)


def _apply_tolerances(difference: Difference, bits_differ: bool, bounds: Bounds | None) -> None:
    if not bits_differ and difference.basis is Basis.SKETCH and difference.error <= PRECISION:
        difference.distance = 0.0
    if difference.discrete:
        difference.outside = int(bits_differ or difference.error > 10 * PRECISION)
    elif bounds:
        rtol, atol = bounds
        difference.outside = int(difference.distance > atol * math.sqrt(difference.size) + rtol * difference.norm)


def estimate(source: Assembly, baseline: Assembly, variants: tuple[int, int], bounds: Bounds | None) -> Difference:
    sides = list(zip((source, baseline), variants))
    leaves = [side.leaves(variant)[0].leaf for side, variant in sides]
    # Whether one leaf stands against one leaf.
    is_direct = all(side.is_single and leaf.shape == side.shape for (side, _), leaf in zip(sides, leaves))
    a, b = (
        _of_values(*side, other.layout if is_direct else None) if _has_values(*side) else _of_index(*side)
        for side, other in zip(sides, leaves[::-1])
    )
    difference = Difference(size=math.prod(baseline.shape), unequal=1, nans=min(a.nans, b.nans), basis=Basis.NORM)
    difference.discrete = not all(dtypes.noise(leaf.dtype) or leaf.dtype == "float" for leaf in leaves)
    are_counts_exact = not (source.op or baseline.op or any(leaf.stats.rough for leaf in leaves))
    difference.nonfinite = _nonfinite_mismatches(a, b, are_counts_exact)
    difference.norm = b.norm if b.norm is not None else a.norm or 0.0
    if a.norm is not None and b.norm is not None:
        difference.distance = abs(a.norm - b.norm)
    if a.sketch is not None and b.sketch is not None:
        _add_sketches(difference, a, b)
    elif any(leaf.sketch is None and not _has_values(*side) for leaf, side in zip(leaves, sides)):
        difference.basis = Basis.STATS
        if is_direct:
            _add_statistics(difference, *leaves)
    elif a.norm is None or b.norm is None:
        raise NoValueError("the fingerprints of these shards cannot be added up")
    _apply_tolerances(difference, is_direct and _bits_differ(*leaves), bounds)
    return difference
