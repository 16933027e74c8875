"""What a difference looks like: a factor, an offset, a few slices, and a picture."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from easy_debug.analysis.findings.evidence import AllZeros, Evidence, Offset, OnlySlices, Picture
from easy_debug.analysis.measuring.patterns import roll, transposition
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.tensors.dense import blocks
from easy_debug.tensors.difference import Difference, Values
from easy_debug.tensors.fingerprint import rows_and_columns

_GRID = (32, 64)
_BINS = 40
_LONGEST_DIM = 1 << 22
_MOST_SAMPLES, _MOST_BORDERS = 200_000, 64


class Survey:
    """One pass over both sides, for everything that is said or drawn of their difference."""

    def __init__(self, source: Values, baseline: Values, difference: Difference):
        shape = baseline.shape
        self.shape, self.difference, self.source, self.baseline = shape, difference, source, baseline
        self.matrix = (math.prod(shape[:-1]), shape[-1] if shape else 1)
        self.grid = np.zeros([min(size, most) for size, most in zip(self.matrix, _GRID)])
        # The cells in which the sides disagree on a NaN or an infinity.
        self.broken = np.zeros(self.grid.shape, bool)
        self.slices = [np.zeros(size if size <= _LONGEST_DIM and len(shape) > 1 else 0) for size in shape]
        self.cross = self.source_squares = self.gap_sum = 0.0
        # Divided by this, squares neither overflow nor vanish.
        self.unit = (
            max(difference.peak, difference.largest if math.isfinite(difference.largest) else 0)
            or difference.rms
            or 1.0
        )
        self.samples: list[list[np.ndarray]] = [[], []]
        stride = difference.size // _MOST_SAMPLES + 1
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
        target = np.ix_(cells[0][starts[0]], cells[1][starts[1]])
        for grid, values in ((self.grid, np.where(broken, 0.0, squares)), (self.broken, broken)):
            values = values.reshape(len(cells[0]), len(cells[1]))
            reduced = np.maximum.reduceat(np.maximum.reduceat(values, starts[1], axis=1), starts[0], axis=0)
            grid[target] = np.maximum(grid[target], reduced)

    def factor(self, allowed: float) -> float | None:
        """Return the constant by which the source is the baseline scaled, if it is."""
        squares = (self.difference.norm / self.unit) ** 2
        if not squares or self.difference.nonfinite or self.difference.size < 2:
            return None
        factor = self.cross / squares
        left = math.sqrt(max(self.source_squares - factor * self.cross, 0)) * self.unit
        # The subtraction leaves about the root of float32's rounding.
        slack = max(allowed, 1e-3 * self.difference.norm) * abs(factor)
        # The error may be that of the values between a mask, or too small for that subtraction.
        is_the_error = 0.7 * self.difference.error < abs(factor - 1) < 1.3 * self.difference.error
        return factor if is_the_error and left <= slack and left < 0.3 * self.difference.distance else None

    def pattern(self, allowed: float) -> Evidence | None:
        """`allowed` is the distance that rounding explains."""
        difference = self.difference
        if difference.size < 2:
            return None
        if not self.source_squares and not difference.nonfinite:
            return AllZeros()
        if offset := self._offset(allowed):
            return offset
        return (self._rearrangement(allowed) or self._slices(allowed)) if difference.unequal > 1 else None

    def _offset(self, allowed: float) -> Offset | None:
        distance, size = self.difference.distance, self.difference.size
        if not 0 < distance < 1e150:  # Its square must not overflow.
            return None
        offset = self.gap_sum * self.unit / size
        left = math.sqrt(max(distance**2 - offset**2 * size, 0))
        return Offset(offset) if left <= max(allowed, 1e-3 * distance) and left < 0.3 * distance else None

    def _rearrangement(self, allowed: float) -> Evidence | None:
        difference = self.difference
        norm_gap = abs(math.sqrt(self.source_squares) * self.unit - difference.norm)
        if (
            norm_gap > allowed + 1e-6 * difference.norm
            or difference.nonfinite
            or difference.distance <= 10 * allowed
        ):
            return None
        return transposition(self.source, self.baseline, allowed) or roll(self.source, self.baseline, allowed)

    def _slices(self, allowed: float) -> OnlySlices | None:
        """Find the dim along which the fewest slices hold nearly all of the error."""
        best, best_share = None, math.inf
        for dim, sums in enumerate(self.slices):
            wrong = np.flatnonzero(sums > 4 * (allowed / self.unit) ** 2 / (len(sums) or 1))
            if not len(wrong) or sums[wrong].sum() < 0.9 * sums.sum():
                continue
            share = len(wrong) / len(sums)
            if share <= 0.5 and share < best_share / 2:
                best, best_share = OnlySlices(dim, wrong.tolist(), self.shape), share
        return best

    def _borders(self, source: Assembly, dim: int) -> list[float]:
        starts = {int(tile.region[dim][0]) for tile in source.tiles if len(tile.region[dim])} - {0}
        return [start / self.shape[dim] for start in sorted(starts)[:_MOST_BORDERS]]

    def _row_borders(self, source: Assembly) -> list[float]:
        """The rows are all dims but the last, so a cut along a later one of them comes again and again."""
        borders: list[float] = []
        for dim in range(len(self.shape) - 1):
            cuts, repeats = self._borders(source, dim), math.prod(self.shape[:dim])
            if len(cuts) * repeats <= len(self.grid) // 2 or not dim:
                borders += [(repeat + cut) / repeats for cut in cuts for repeat in range(repeats)]
        return sorted(borders)

    def picture(self, source: Assembly) -> Picture:
        samples = [np.concatenate(parts) * self.unit for parts in self.samples]
        both = np.concatenate(samples)
        low, high = (float(both.min()), float(both.max())) if both.size else (0.0, 0.0)
        edges = np.linspace(low, high if high > low else low + 1, _BINS + 1)
        ndim = len(self.shape) if len(source.tiles) > 1 else 0
        return Picture(
            self.shape,
            grid=[[float(f"{value:.3g}") for value in row] for row in np.sqrt(self.grid) * self.unit],
            broken=np.argwhere(self.broken).tolist(),
            borders=[self._row_borders(source), self._borders(source, ndim - 1)] if ndim else [[], []],
            ranks=source.ranks,
            is_by_token=bool(source.tiles[0].pick),
            range=(low, high),
            histograms=[
                np.bincount(np.searchsorted(edges[1:-1], side), minlength=_BINS).tolist() for side in samples
            ],
        )
