"""How far two tensors are apart, measured a block at a time."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

import numpy as np

from easy_debug.tensors.dense import Box, blocks, dot, norm
from easy_debug.tensors.masks import MASKED, is_mask

# Between these norms, products neither overflow nor vanish in float32.
_SAFE_NORMS = (1e-12, 1e15)
Bounds = tuple[float, float]
Advance = Callable[[int], Any]


class Basis(Enum):
    """What a difference rests on, from the most telling to the least."""

    VALUES = "values"
    SKETCH = "sketch"
    # The norm, and the sums along the rows, the columns or both.
    SUMS = "sums"
    NORM = "norm"
    STATS = "stats"


class Values(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, box: Any) -> np.ndarray: ...


@dataclass(slots=True)
class Difference:
    size: int = 1
    unequal: int = 0
    # L2 norms, over the places where both sides are finite.
    distance: float = 0.0
    norm: float = 0.0
    # The length of the difference's projection on the baseline, with its sign.
    along: float = 0.0
    # How many numbers that was estimated from. 0 if it is exact.
    slope_samples: int = 0
    # The largest difference, where it is, both values there, and the baseline's largest magnitude.
    largest: float = 0.0
    worst: tuple[int, ...] = ()
    pair: tuple[Any, Any] | None = None
    peak: float = 0.0
    # Places where the sides disagree on a NaN or an infinity, and where both hold a NaN.
    nonfinite: int = 0
    nans: int = 0
    # Elements beyond the user's rtol and atol.
    outside: int = 0
    # The most by which an element is off beyond a given share of its own size.
    excess: float = 0.0
    # Integers, booleans and text, which know no rounding.
    discrete: bool = False
    basis: Basis = Basis.VALUES

    @property
    def is_estimate(self) -> bool:
        return self.basis is not Basis.VALUES

    @property
    def error(self) -> float:
        """The relative L2 error."""
        if self.nonfinite or (self.distance and not self.norm):
            return math.inf
        if self.norm == math.inf:  # The largest float64 numbers have no norm.
            return math.inf if self.distance == math.inf else self.largest / (self.peak or 1.0)
        return self.distance / self.norm if self.distance else 0.0

    @property
    def slope(self) -> float:
        """The source is nearest to the baseline times one plus this."""
        return self.along / self.norm if self.norm else 0.0

    @property
    def scatter(self) -> float:
        """The part of the relative error that no factor explains."""
        return math.sqrt(max((self.error - self.slope) * (self.error + self.slope), 0.0))

    @property
    def reported_error(self) -> float | None:
        """None where the values differ by no amount, as texts do."""
        return None if self.discrete and not self.distance else self.error

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.size or 1)

    def note_worst(self, size: float, box: Box, at: Any, a: np.ndarray, b: np.ndarray) -> None:
        if size > self.largest or self.pair is None:
            rest, worst = int(at), []
            for cut in reversed(box):
                rest, offset = divmod(rest, cut.stop - cut.start)
                worst.append(int(cut.start + offset))
            self.worst = tuple(worst[::-1])
            self.largest, self.pair = size, (_plain(a[at]), _plain(b[at]))


def _plain(element: Any) -> Any:
    if isinstance(element, (np.datetime64, np.timedelta64)):
        return str(element)
    return element.item() if isinstance(element, np.generic) else element


def _largest(values: np.ndarray) -> tuple[float, int]:
    if values.dtype.kind == "c":
        values = np.abs(values)
    high, low = int(values.argmax()), int(values.argmin())
    return max((float(values[high]), high), (-float(values[low]), low))


def _peak(values: np.ndarray) -> float:
    # `argmax` would first copy an array that is read-only.
    return float(np.abs(values).max() if values.dtype.kind == "c" else max(values.max(), -values.min()))


def _add_discrete(difference: Difference, box: Box, a: np.ndarray, b: np.ndarray) -> None:
    difference.discrete = True
    kinds = {a.dtype.kind, b.dtype.kind}
    if kinds <= set("biufc"):
        # Float64 would round integers above 2**53.
        mixed = len(kinds) > 1 and max(a.itemsize, b.itemsize) >= 8
        wide = np.clongdouble if "c" in kinds else np.longdouble
        unequal = a.astype(wide) != b.astype(wide) if mixed else a != b
        difference.norm = math.hypot(difference.norm, norm(b[np.isfinite(b)] if "f" in kinds else b))
        where = np.flatnonzero(unequal)
        gaps = np.nan_to_num(np.abs(a[where].astype(wide) - b[where].astype(wide)).astype(np.float64))
        difference.distance = math.hypot(difference.distance, norm(gaps))
    else:
        alike = len(kinds) == 1 or kinds <= set("UT")
        unequal = a != b if alike else np.ones(a.shape, bool)
        where = np.flatnonzero(unequal & ~(np.isnat(a) & np.isnat(b)) if alike and kinds <= set("mM") else unequal)
        gaps = np.zeros(len(where))
    if len(where):
        difference.unequal += len(where)
        difference.note_worst(float(gaps.max()), box, where[gaps.argmax()], a, b)


def _without_nonfinite(
    difference: Difference, box: Box, a: np.ndarray, b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    finite = np.isfinite(a) & np.isfinite(b)
    both_nan = (a != a) & (b != b)
    wrong = ~finite & ~both_nan & (a != b)
    difference.nans += int(np.count_nonzero(both_nan))
    if count := int(np.count_nonzero(wrong)):
        difference.nonfinite += count
        difference.unequal += count
        difference.note_worst(math.inf, box, wrong.argmax(), a, b)
    wide = np.result_type(a, b, np.float64)
    return np.where(finite, a, 0).astype(wide), np.where(finite, b, 0).astype(wide)


def _projection(gap: np.ndarray, distance: float, b: np.ndarray, length: float) -> float:
    low, high = _SAFE_NORMS
    if low < distance < high and low < length < high:
        return dot(b, gap) / length
    if not (0 < distance < math.inf and 0 < length < math.inf):
        return 0.0
    return float(np.vdot(b / np.float64(length), gap / np.float64(distance)).real) * distance


def _add_floats(
    difference: Difference, box: Box, a: np.ndarray, b: np.ndarray, bounds: Bounds | None, share: float = 0.0
) -> None:
    gap = a - b
    distance = norm(gap)
    if not math.isfinite(distance):
        a, b = _without_nonfinite(difference, box, a, b)
        gap = a - b
        distance = norm(gap)
    before, length = difference.norm, norm(b)
    difference.norm = math.hypot(before, length)
    if 0 < difference.norm < math.inf:
        along = _projection(gap, distance, b, length)
        difference.along = difference.along * (before / difference.norm) + along * (length / difference.norm)
    difference.peak = max(difference.peak, _peak(b))
    if unequal := int(np.count_nonzero(a != b)):
        difference.unequal += unequal
        difference.distance = math.hypot(difference.distance, distance)
        size, at = _largest(gap)
        difference.note_worst(size, box, at, a, b)
        if bounds:
            difference.outside += int(np.count_nonzero(np.abs(gap) > bounds[1] + bounds[0] * np.abs(b)))
        elif share:
            difference.excess = max(difference.excess, float((np.abs(gap) - share * np.abs(b)).max()))


def _joined(rest: Difference, masked: Difference) -> Difference:
    """A finite mask dwarfs the values between it, so each is judged by its own size and the worse one counts."""
    if is_mask(-masked.peak, rest.peak) and (rest.norm or rest.distance):
        difference = copy.copy(max(rest, masked, key=lambda part: part.error))
    else:
        difference = copy.copy(max(rest, masked, key=lambda part: (part.largest, part.unequal)))
        difference.distance, difference.norm = (
            math.hypot(rest.distance, masked.distance),
            math.hypot(rest.norm, masked.norm),
        )
        difference.peak = max(rest.peak, masked.peak)
        difference.along = sum(part.along * (part.norm / (difference.norm or 1)) for part in (rest, masked))
    difference.size, difference.nans = rest.size, rest.nans
    for count in ("unequal", "nonfinite", "outside"):
        setattr(difference, count, getattr(rest, count) + getattr(masked, count))
    return difference


def measure(
    source: Values,
    baseline: Values,
    bounds: Bounds | None = None,
    give_up: float = math.inf,
    advance: Advance | None = None,
    share: float = 0.0,
) -> Difference:
    """Compare two tensors of one shape, and stop once the distance passes `give_up`.

    `bounds` are rtol and atol. With a `share`, the difference gets its `excess`.
    """
    difference, masked = Difference(size=math.prod(baseline.shape)), Difference()
    with np.errstate(all="ignore"):
        for box in blocks(baseline.shape):
            a, b = source.read(box).ravel(), baseline.read(box).ravel()
            if a.dtype.kind in "fc" and b.dtype.kind in "fc":
                if a.dtype.kind == b.dtype.kind == "f" and not b.min() > MASKED:
                    low = (a <= MASKED) & (b <= MASKED)
                    _add_floats(masked, box, np.where(low, a, 0), np.where(low, b, 0), bounds)
                    a, b = np.where(low, 0, a), np.where(low, 0, b)
                _add_floats(difference, box, a, b, bounds, share)
            else:
                _add_discrete(difference, box, a, b)
            if advance:
                advance(a.size)
            if difference.distance > give_up:
                break
    return _joined(difference, masked) if masked.norm or masked.unequal else difference
