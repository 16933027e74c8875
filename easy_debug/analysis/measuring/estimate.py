"""How far two tensors are apart when one of them was not stored whole."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.base.errors import NoValueError
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors import dtypes, fingerprint, masks
from easy_debug.tensors.dense import Dense, blocks, norm
from easy_debug.tensors.difference import Basis, Bounds, Difference
from easy_debug.tensors.fingerprint import WIDTH

# What two devices' float32 products leave between the fingerprints of one tensor.
PRECISION = 3e-6
# The parts of a sketch, the most telling first, each with one of its cells.
_PARTS = (
    (Basis.SKETCH, (0, 0), np.s_[:WIDTH, :WIDTH]),
    (Basis.SUMS, (WIDTH, 0), np.s_[WIDTH, :WIDTH]),
    (Basis.SUMS, (0, WIDTH), np.s_[:WIDTH, WIDTH]),
    (Basis.SUMS, (WIDTH, WIDTH), np.s_[WIDTH, WIDTH:]),
)


@dataclass
class _Summary:
    norm: float | None
    nonfinite: int = 0
    nans: int = 0
    # A cell is NaN where it is not known, as it would take the shards' offsets.
    sketch: np.ndarray | None = None
    # The same for where it is masked or not finite, and for the elements between those of a finite mask.
    places: np.ndarray | None = None
    rest: _Summary | None = None


def _of_values(assembly: Assembly, variant: int, layout: Layout | None) -> _Summary:
    """`layout` is that of the other side's only leaf, whose sketch used its shard's positions."""
    whole = Whole(assembly, variant)
    summary, length, lowest = _Summary(None), 0.0, 0.0

    def sketch(change: fingerprint.Change = np.asarray) -> np.ndarray:
        if layout is not None and assembly.is_single:
            return fingerprint.sketch(whole.dense(assembly.tiles[0]), layout, change)
        total = np.zeros(fingerprint.SHAPE)
        for box in blocks(assembly.shape):
            region = tuple(range(cut.start, cut.stop) for cut in box)
            total += fingerprint.sketch_part(Dense(np.asarray(whole.read(box))), region, assembly.shape, change)
        return total

    for box in blocks(assembly.shape):
        values = np.asarray(whole.read(box))
        finite = values[np.isfinite(values)]
        length, lowest = math.hypot(length, norm(finite)), min(lowest, finite.real.min(initial=0))
        summary.nonfinite += values.size - finite.size
        summary.nans += int(np.count_nonzero(values != values))
    summary.norm, summary.sketch = length, sketch()
    is_float = bool(dtypes.noise(assembly.leaf.dtype))
    length_of_rest = masks.norm_of_rest(whole, lowest) if is_float else None
    if length_of_rest is not None:
        summary.rest = _Summary(length_of_rest, sketch=sketch(masks.rest))
    if summary.rest or summary.nonfinite:
        summary.places = sketch(functools.partial(masks.marks, is_masked=summary.rest is not None))
    return summary


def _added(assembly: Assembly, sketches: Iterable[np.ndarray]) -> np.ndarray:
    """Keep the cells that do not depend on the positions along the dims in which the tiles were moved."""
    total, last = functools.reduce(np.add, sketches), len(assembly.shape) - 1
    if last in assembly.moved:
        total[:, :WIDTH] = np.nan
    if assembly.moved - {last}:
        total[:WIDTH] = np.nan
    return total


def _add_masks(summary: _Summary, assembly: Assembly, weighted: list[tuple[Leaf, float]]) -> None:
    decode = fingerprint.decode_scaled
    summary.places = _added(assembly, (decode(leaf.mask.places) for leaf, _ in weighted if leaf.mask))
    if any(leaf.mask and leaf.mask.rest for leaf, _ in weighted):
        rests = [
            (leaf.mask.rest, leaf.mask.norm, weight)
            if leaf.mask and leaf.mask.rest
            else (leaf.sketch, leaf.finite_norm or 0.0, weight)
            for leaf, weight in weighted
        ]
        sketch = _added(assembly, (decode(text) * (length or 1.0) * weight for text, length, weight in rests))
        summary.rest = _Summary(math.hypot(*(length * weight for _, length, weight in rests)), sketch=sketch)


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
    if assembly.op in (None, "sum") and all(leaf.sketch is not None for leaf, _ in weighted):
        summary.sketch = _added(assembly, (fingerprint.decode_sketch(leaf) * weight for leaf, weight in weighted))
        if not assembly.op and any(leaf.mask for leaf, _ in weighted):
            _add_masks(summary, assembly, weighted)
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


def _known_cells(gap: np.ndarray) -> tuple[Basis, Any]:
    """Return the most telling part of a sketch that both sides have."""
    for basis, corner, part in _PARTS:
        if not math.isnan(gap.item(corner)):
            return basis, part
    return Basis.NORM, None


def _between(a: _Summary, b: _Summary, shape: tuple[int, ...]) -> Difference:
    """Compare by the norms and the sketches."""
    difference = Difference(size=math.prod(shape), unequal=1, basis=Basis.NORM)
    difference.norm = b.norm if b.norm is not None else a.norm or 0.0
    if a.sketch is not None and b.sketch is not None:
        gap = a.sketch - b.sketch
        difference.basis, part = _known_cells(gap)
        if part is not None:
            _add_sketches(
                difference, gap[part].ravel(), b.sketch[part].ravel(), (a.norm is None) + (b.norm is None)
            )
    if a.norm is not None and b.norm is not None:
        difference.distance = max(difference.distance, abs(a.norm - b.norm))
        if b.norm:  # By the law of cosines.
            ratio = a.norm / b.norm
            difference.along = b.norm * ((ratio - 1) * (ratio + 1) - difference.error * difference.error) / 2
    return difference


def _add_sketches(difference: Difference, gap: np.ndarray, baseline: np.ndarray, unknown_norms: int) -> None:
    root, is_whole = math.sqrt(len(gap)), difference.basis is Basis.SKETCH
    length = norm(baseline) if unknown_norms or not is_whole else 0.0
    if unknown_norms == 2:
        difference.norm = length / root
    # Rounding that all rows share adds up in their sums, but so do the values that carry it.
    scale = root * difference.norm if is_whole else max(length, root * difference.norm)
    difference.distance = norm(gap) / scale * difference.norm if scale else norm(gap) / root
    if length and is_whole:
        difference.along = float(np.dot(gap / length, baseline / length)) * difference.norm
        difference.slope_samples = len(gap)


def _places_differ(a: _Summary, b: _Summary) -> bool:
    if a.places is None or b.places is None:
        return False
    # These are sums of small whole numbers.
    return bool((np.abs(a.places - b.places) > 0.5 + PRECISION * np.nanmax(np.abs(b.places))).any())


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
        difference.distance = difference.along = 0.0
    if difference.discrete:
        difference.outside = int(bits_differ or difference.error > 10 * PRECISION)
    elif bounds:
        rtol, atol = bounds
        difference.outside = int(difference.distance > atol * math.sqrt(difference.size) + rtol * difference.norm)


def estimate(source: Assembly, baseline: Assembly, variants: tuple[int, int], bounds: Bounds | None) -> Difference:
    sides = list(zip((source, baseline), variants))
    if any(side.tiles[0].pick and not _has_values(side, variant) for side, variant in sides):
        raise NoValueError("its tokens cannot be lined up without its values; record it with --level tensor")
    leaves = [side.leaves(variant)[0].leaf for side, variant in sides]
    # Whether one leaf stands against one leaf.
    is_direct = all(side.is_single and leaf.shape == side.shape for (side, _), leaf in zip(sides, leaves))
    a, b = (
        _of_values(*side, other.layout if is_direct else None) if _has_values(*side) else _of_index(*side)
        for side, other in zip(sides, leaves[::-1])
    )
    difference = _between(a, b, baseline.shape)
    if a.rest and b.rest:  # As with whole values, the worse of the mask and the rest counts.
        difference = max(difference, _between(a.rest, b.rest, baseline.shape), key=lambda part: part.error)
    bits_differ = is_direct and _bits_differ(*leaves)
    difference.nans = min(a.nans, b.nans)
    difference.discrete = not all(dtypes.noise(leaf.dtype) or leaf.dtype == "float" for leaf in leaves)
    are_counts_exact = not (source.op or baseline.op or any(leaf.stats.rough for leaf in leaves))
    # Where no places were recorded, other bits among nothing but zeros and infinities still show them.
    is_moved = _places_differ(a, b) or bool(
        bits_differ and a.nonfinite and a.norm == b.norm == 0 and (a.places is None or b.places is None)
    )
    difference.nonfinite = _nonfinite_mismatches(a, b, are_counts_exact) or int(is_moved)
    if any(leaf.sketch is None and not _has_values(*side) for leaf, side in zip(leaves, sides)):
        difference.basis = Basis.STATS
        if is_direct:
            _add_statistics(difference, *leaves)
    elif difference.basis is Basis.NORM and (a.norm is None or b.norm is None):
        raise NoValueError("the fingerprints of these shards cannot be added up")
    _apply_tolerances(difference, bits_differ, bounds)
    return difference
