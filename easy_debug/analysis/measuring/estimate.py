"""How far two tensors are apart when one of them was not stored whole."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from easy_debug.analysis.resharding.assembly import Assembly, Whole, entry_shape
from easy_debug.base.errors import NoValueError
from easy_debug.tensors import dtypes, fingerprint
from easy_debug.tensors.dense import Dense, blocks, norm
from easy_debug.tensors.difference import Bounds, Difference
from easy_debug.tensors.fingerprint import WIDTH
from easy_debug.tensors.leaves import Entry, is_exact, signature
from easy_debug.tensors.statistics import nonfinite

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


def _of_values(assembly: Assembly, variant: int, layout: Any) -> _Summary:
    """`layout` is that of the other side's only leaf, whose sketch used its shard's positions."""
    whole, summary = Whole(assembly, variant), _Summary(0.0, 0, 0, np.zeros((WIDTH + 1, WIDTH)), True)
    if layout and assembly.is_single:
        summary.sketch = fingerprint.sketch(whole.dense(assembly.tiles[0]), layout)
    for box in blocks(assembly.shape):
        values = np.asarray(whole.read(box))
        finite = np.isfinite(values)
        summary.norm = math.hypot(summary.norm or 0, norm(values[finite].ravel()))
        summary.nonfinite += values.size - int(np.count_nonzero(finite))
        summary.nans += int(np.count_nonzero(values != values))
        if not (layout and assembly.is_single):
            index = tuple(range(cut.start, cut.stop) for cut in box)
            summary.sketch = summary.sketch + fingerprint.sketch_part(Dense(values), index, assembly.shape)
    return summary


def _of_entries(assembly: Assembly, variant: int) -> _Summary:
    # A flat shard is one leaf in several tiles.
    weighted = {
        id(leaf): (leaf.entry, tile.weight) for tile, leaf in zip(assembly.tiles, assembly.leaves(variant))
    }
    stats = [(entry.get("stats", {}), weight) for entry, weight in weighted.values()]
    summary = _Summary(None, sum(nonfinite(s) for s, _ in stats), sum(s.get("nan", 0) for s, _ in stats))
    if not assembly.op and all(s.get("norm", 0) is not None for s, _ in stats):
        summary.norm = math.hypot(*(s.get("norm", 0.0) * weight for s, weight in stats))
    last = len(assembly.shape) - 1
    if (
        assembly.op in (None, "sum")
        and last not in assembly.moved
        and all("sketch" in e for e, _ in weighted.values())
    ):
        summary.sketch = np.sum(
            [fingerprint.decode_sketch(entry) * weight for entry, weight in weighted.values()], axis=0
        )
        summary.has_rows = not assembly.moved
    return summary


def _has_values(assembly: Assembly, variant: int) -> bool:
    return all(leaf.has_value and not (leaf.file and leaf.file.excuse) for leaf in assembly.leaves(variant))


def _bits_differ(a: Entry, b: Entry) -> bool:
    same_kind = len(a.get("digest", "")) == len(b.get("digest", "")) and a["dtype"] == b["dtype"]
    return same_kind and is_exact(a) and is_exact(b) and signature(a) != signature(b)


def _from_stats(found: Difference, a: Entry, b: Entry) -> None:
    """Each statistic gives a distance that the true one cannot be below."""
    for key, scale in (("min", 1.0), ("max", 1.0), ("mean", math.sqrt(found.size))):
        x, y = a.get("stats", {}).get(key), b.get("stats", {}).get(key)
        if x is not None and y is not None:
            found.distance = max(found.distance, abs(x - y) * scale)


def estimate(source: Assembly, baseline: Assembly, variants: tuple[int, int], bounds: Bounds | None) -> Difference:
    sides = list(zip((source, baseline), variants))
    entries = [side.leaves(variant)[0].entry for side, variant in sides]
    direct = all(side.is_single and entry_shape(entry) == side.shape for (side, _), entry in zip(sides, entries))
    layouts = [entry.get("layout") if direct else None for entry in entries]
    a, b = (
        _of_values(side, variant, layout) if _has_values(side, variant) else _of_entries(side, variant)
        for (side, variant), layout in zip(sides, layouts[::-1])
    )
    found = Difference(size=math.prod(baseline.shape), unequal=1, nans=min(a.nans, b.nans), basis="norm")
    found.discrete = not all(dtypes.noise(entry["dtype"]) or entry["dtype"] == "float" for entry in entries)
    overlapping = source.op or baseline.op or any(e.get("stats", {}).get("rough") for e in entries)
    found.nonfinite = (
        int(bool(a.nonfinite) != bool(b.nonfinite)) if overlapping else abs(a.nonfinite - b.nonfinite)
    )
    found.nonfinite = found.nonfinite or int(bool(a.nans) != bool(b.nans))
    if a.norm is not None and b.norm is not None:
        found.distance = abs(a.norm - b.norm)
    found.norm = b.norm if b.norm is not None else a.norm or 0.0
    if a.sketch is not None and b.sketch is not None:
        if a.norm is None and b.norm is None:
            found.norm = norm(b.sketch[:WIDTH].ravel()) / WIDTH
        gap = a.sketch - b.sketch
        if a.has_rows and b.has_rows:
            found.basis, found.distance = "sketch", max(found.distance, norm(gap[:WIDTH].ravel()) / WIDTH)
        else:
            # Rounding that all rows share adds up in the column sums, but so do the values that carry it.
            scale = max(norm(b.sketch[WIDTH]), math.sqrt(WIDTH) * found.norm)
            share = norm(gap[WIDTH]) / scale if scale else 0.0
            found.basis, found.distance = "sums", max(found.distance, share * found.norm)
    elif not all("sketch" in entry or _has_values(*side) for entry, side in zip(entries, sides)):
        found.basis = "stats"
        if direct:
            _from_stats(found, *entries)
    elif a.norm is None or b.norm is None:
        raise NoValueError("the fingerprints of these shards cannot be added up")
    if direct and _bits_differ(*entries):
        found.outside = int(found.discrete)
    elif found.basis == "sketch" and found.error <= PRECISION:
        found.distance = 0.0
    if found.discrete and found.error > 10 * PRECISION:
        found.outside = 1
    elif bounds and not found.discrete:
        found.outside = int(found.distance > bounds[1] * math.sqrt(found.size) + bounds[0] * found.norm)
    return found
