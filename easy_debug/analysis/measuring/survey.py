"""Says what a difference looks like, in words and as the data of a picture."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.base.selection import name_numbers
from easy_debug.base.text import number, number_pair, shorten
from easy_debug.tensors.dense import blocks, norm
from easy_debug.tensors.difference import Difference, Values, measure
from easy_debug.tensors.fingerprint import rows_and_columns
from easy_debug.tensors.shards import placed_parts

_GRID = (32, 64)
_BINS = 40
_LONGEST_DIM = 1 << 22
_ESTIMATES = {
    "sketch": "estimated from fingerprints",
    "sums": "estimated from the norm and column sums, as the shards' offsets were not known when they were recorded",
    "norm": "a lower bound from the norm alone",
    "stats": "a lower bound from statistics, as the values were not kept",
}


def _global_index(found: Difference, whole: Assembly) -> tuple[int, ...]:
    """Translate an index in a shard to the whole tensor, where the shard says where it lies."""
    entry = whole.entry
    layout = entry.get("layout")
    if not whole.is_single or not layout or "shape" not in layout or list(whole.shape) == layout["shape"]:
        return found.worst
    if layout["kind"] == "flat":
        return tuple(map(int, np.unravel_index(layout["offset"] + found.worst[0], layout["shape"])))
    if "coordinate" not in layout:
        return found.worst
    return tuple(int(along[at]) for along, at in zip(placed_parts(layout, whole.shape)[1][0][0], found.worst))


def _texts(a: Any, b: Any) -> str:
    if isinstance(a, str) and isinstance(b, str) and max(len(a), len(b)) > 50:
        same = len(os.path.commonprefix([a, b]))
        start = max(a.rfind("\n", 0, same) + 1, same - 15)
        excerpts = [repr(shorten(text[start : start + 40].partition("\n")[0])) for text in (a, b)]
        return f"from line {a.count(chr(10), 0, same) + 1} on: {excerpts[0]} against {excerpts[1]}"
    return number_pair(a, b)


def describe(found: Difference, source: Assembly) -> str:
    """Return how many elements differ, and the worst of them."""
    if found.basis != "values":
        return (
            "NaNs or infinities are on one side only"
            if found.nonfinite
            else f"the error is {_ESTIMATES[found.basis]}"
        )
    if found.pair is None:
        return (
            "the bits differ"
            if found.unequal
            else "the values are equal, and differ in the bits of a zero or a NaN"
        )
    if not source.shape:
        return _texts(*found.pair)
    amount = f"{found.unequal:,} of {found.size:,} elements differ{'s' if found.unequal == 1 else ''}"
    which = f"{found.nonfinite:,} by a NaN or infinity, the first" if found.nonfinite else "the largest is"
    return f"{amount}; {which} at {list(_global_index(found, source))}: {_texts(*found.pair)}"


class _Rearranged:
    """The baseline with two dims swapped, or rolled along one."""

    def __init__(self, values: Values, swap: tuple[int, int] | None = None, roll: tuple[int, int] | None = None):
        self._values, self._roll = values, roll
        self._dims = list(range(len(values.shape)))
        if swap:
            self._dims[swap[0]], self._dims[swap[1]] = swap[1], swap[0]
        self.shape = tuple(values.shape[dim] for dim in self._dims)

    def read(self, box: Any) -> np.ndarray:
        cuts = [box[dim] for dim in self._dims]
        if self._roll:
            dim, shift = self._roll
            cuts[dim] = (np.arange(cuts[dim].start, cuts[dim].stop) - shift) % self.shape[dim]
        return self._values.read(tuple(cuts)).transpose(self._dims)


def _fits(source: Values, candidate: Values, allowed: float) -> bool:
    if candidate.shape != source.shape:
        return False
    found = measure(source, candidate, give_up=allowed)
    return not found.nonfinite and found.distance <= allowed and bool(found.distance or not found.unequal)


def transposition(source: Values, baseline: Values, allowed: float) -> str | None:
    dims = len(baseline.shape)
    for first, second in ((a, b) for a in reversed(range(dims)) for b in range(a + 1, dims)):
        if _fits(source, _Rearranged(baseline, swap=(first, second)), allowed):
            return "the source is the baseline transposed" + (f" in dims {first} and {second}" if dims > 2 else "")
    return None


def _roll(source: Values, baseline: Values, allowed: float) -> str | None:
    for dim, size in enumerate(baseline.shape):
        for shift in (s for s in (1, -1, 2, -2, 3, -3, 4, -4, size // 2) if 0 < 2 * abs(s) <= size):
            if _fits(source, _Rearranged(baseline, roll=(dim, shift)), allowed):
                return f"the source is the baseline shifted by {shift} along dim {dim}"
    return None


class Survey:
    """One pass over both sides, for everything that is said or drawn of their difference."""

    def __init__(self, source: Values, baseline: Values, found: Difference):
        shape = baseline.shape
        self.shape, self.found, self.source, self.baseline = shape, found, source, baseline
        self.matrix = (math.prod(shape[:-1]), shape[-1] if shape else 1)
        self.grid = np.zeros([min(size, most) for size, most in zip(self.matrix, _GRID)])
        self.slices = [np.zeros(size if size <= _LONGEST_DIM and len(shape) > 1 else 0) for size in shape]
        self.cross = self.source_squares = self.gap_sum = 0.0
        # Divided by this, squares neither overflow nor vanish.
        self.unit = max(found.peak, found.largest if math.isfinite(found.largest) else 0) or found.rms or 1.0
        self.range = [math.inf, -math.inf]
        self.samples: list[list[np.ndarray]] = [[], []]
        stride = found.size // 200_000 + 1
        with np.errstate(all="ignore"):
            for box in blocks(shape):
                self._add(box, stride)

    def _add(self, box: Any, stride: int) -> None:
        a, b = (np.asarray(side.read(box)) for side in (self.source, self.baseline))
        a, b = ((x.real + x.imag if x.dtype.kind == "c" else x).astype(np.float64) / self.unit for x in (a, b))
        finite = np.isfinite(a) & np.isfinite(b)
        broken = ~finite & (a != b) & ((a == a) | (b == b))
        for samples, values in zip(self.samples, (a, b)):
            samples.append(values[finite][::stride].copy())
        a, b = np.where(finite, a, 0), np.where(finite, b, 0)
        self.cross += float(np.vdot(a, b))
        self.source_squares += float(np.vdot(a, a))
        self.gap_sum += float((a - b).sum())
        squares = np.where(broken, 1.0, (a - b) ** 2)
        for dim, sums in enumerate(self.slices):
            if len(sums):
                sums[box[dim]] += squares.sum(axis=tuple(d for d in range(len(box)) if d != dim))
        positions = rows_and_columns(tuple(range(cut.start, cut.stop) for cut in box), self.shape)
        cells = [along * bins // size for along, bins, size in zip(positions, self.grid.shape, self.matrix)]
        starts = [np.flatnonzero(np.diff(along, prepend=-1)) for along in cells]
        squares = squares.reshape(len(cells[0]), len(cells[1]))
        reduced = np.maximum.reduceat(np.maximum.reduceat(squares, starts[1], axis=1), starts[0], axis=0)
        target = np.ix_(cells[0][starts[0]], cells[1][starts[1]])
        self.grid[target] = np.maximum(self.grid[target], reduced)

    def factor(self, allowed: float) -> float | None:
        """Return the constant by which the source is the baseline scaled, if it is."""
        squares = (self.found.norm / self.unit) ** 2
        if not squares or self.found.nonfinite or self.found.size < 2:
            return None
        factor = self.cross / squares
        left = math.sqrt(max(self.source_squares - factor * self.cross, 0)) * self.unit
        # The subtraction leaves about the root of float32's rounding.
        slack = max(allowed, 1e-3 * self.found.norm) * abs(factor)
        return factor if left <= slack and left < 0.3 * self.found.distance else None

    def pattern(self, allowed: float) -> str | None:
        """`allowed` is the distance that rounding explains."""
        found = self.found
        if found.size < 2:
            return None
        if not self.source_squares and not found.nonfinite:
            return "the source is all zeros"
        offset = self.gap_sum * self.unit / found.size
        left = (
            math.sqrt(max(found.distance**2 - offset**2 * found.size, 0)) if found.distance < 1e150 else math.inf
        )
        if found.distance and left <= max(allowed, 1e-3 * found.distance) and left < 0.3 * found.distance:
            return f"the source is the baseline shifted by a constant, {offset:+.4g}"
        same_norm = abs(math.sqrt(self.source_squares) * self.unit - found.norm) <= allowed + 1e-6 * found.norm
        if same_norm and found.unequal > 1 and not found.nonfinite and found.distance > 10 * allowed:
            moved = transposition(self.source, self.baseline, allowed) or _roll(
                self.source, self.baseline, allowed
            )
            if moved:
                return moved
        return self._slices(allowed) if found.unequal > 1 else None

    def _slices(self, allowed: float) -> str | None:
        best = None
        for dim, sums in enumerate(self.slices):
            wrong = np.flatnonzero(sums > 4 * (allowed / self.unit) ** 2 / (len(sums) or 1))
            explained = len(wrong) and sums[wrong].sum() >= 0.9 * sums.sum()
            if (
                explained
                and 2 * len(wrong) <= len(sums)
                and (best is None or len(wrong) / len(sums) < best[0] / 2)
            ):
                best = (len(wrong) / len(sums), dim, wrong)
        if best is None:
            return None
        _, dim, wrong = best
        noun = "row" if dim == 0 else "column" if len(self.shape) == 2 else "position"
        along = f" along dim {dim}" if noun == "position" else ""
        return f"wrong only in {name_numbers(noun, wrong.tolist())} of {self.shape[dim]:,}{along}"

    def picture(self, source: Assembly) -> dict[str, Any]:
        samples = [np.concatenate(parts) * self.unit for parts in self.samples]
        both = np.concatenate(samples)
        low, high = (float(both.min()), float(both.max())) if both.size else (0.0, 0.0)
        edges = np.linspace(low, high if high > low else low + 1, _BINS + 1)
        borders: list[set[float]] = [set(), set()]
        for tile in source.tiles if len(source.tiles) > 1 and self.shape else ():
            for side, dim in enumerate((0, len(self.shape) - 1)):
                if len(tile.index[dim]) and tile.index[dim][0] and (side or len(self.shape) > 1):
                    borders[side].add(int(tile.index[dim][0]) / self.shape[dim])
        return {
            "shape": list(self.shape),
            "grid": [[float(f"{value:.3g}") for value in row] for row in np.sqrt(self.grid) * self.unit],
            "borders": [sorted(side)[:64] for side in borders],
            "range": [number(low), number(high)],
            "histograms": [
                np.bincount(np.searchsorted(edges[1:-1], side), minlength=_BINS).tolist() for side in samples
            ],
        }


def describe_factor(factor: float, known: dict[int, str]) -> str:
    """`known` names numbers of the job, such as its world size."""
    for whole, text in ((factor, "{}x"), (1 / factor if factor else 0, "1/{} of")):
        if abs(whole) > 0.9 and abs(whole - round(whole)) < 5e-3 * abs(whole) and round(whole) != 1:
            meaning = known.get(round(whole))
            which = (
                ""
                if not meaning
                else f", which is {meaning}"
                if text == "{}x"
                else f", and {round(whole)} is {meaning}"
            )
            return f"the source is scaled: exactly {text.format(round(whole))} the baseline{which}".replace(
                "x the", "× the"
            )
    digits = next(d for d in range(4, 18) if f"{factor:.{d}g}" != "1" or d == 17)
    return f"the source is scaled: {factor:.{digits}g}× the baseline"


def wrong_ranks(source: Assembly, baseline: Values, allowed: float) -> list[int]:
    """Return the ranks whose own tiles are further from the baseline than their share of `allowed`."""
    if source.op:
        return source.ranks
    distances = []
    for tile in source.tiles:
        for variant, copy in enumerate(tile.copies):
            dense, distance = Whole(source, variant).dense(tile), 0.0
            for box in blocks(dense.shape):
                cuts = [along[cut] for along, cut in zip(tile.index, box)]
                there = baseline.read(tuple(slice(c.start, c.stop) if isinstance(c, range) else c for c in cuts))
                with np.errstate(all="ignore"):
                    here = dense.read(box) * float(tile.weight)
                    gap = np.where((here == there) | ((here != here) & (there != there)), 0, here - there)
                distance = math.hypot(
                    distance, norm(np.nan_to_num(gap, nan=1e30, posinf=1e30, neginf=1e30).ravel())
                )
            distances.append((distance / math.sqrt(dense.size or 1), copy.ranks))
    worst = max(distance for distance, _ in distances)
    limit = min(allowed / math.sqrt(math.prod(source.shape) or 1), 0.5 * worst)
    return sorted({rank for distance, ranks in distances if distance > limit for rank in ranks}) or source.ranks
