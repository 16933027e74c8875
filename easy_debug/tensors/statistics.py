"""Cheap statistics of a leaf, over its finite elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from easy_debug.schema.leaf import NO_STATS, Stats
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense, norm

# A block of smaller numbers cannot overflow a float32 sum.
_SAFE_IN_FLOAT32 = 1e30


class _Totals:
    """Sums over the blocks of a tensor."""

    def __init__(self) -> None:
        self.low: Any = None
        self.high: Any = None
        self.sum = self.norm = 0.0
        self.finite = self.nan = self.inf = self.neg_inf = 0

    def add(self, values: np.ndarray) -> None:
        # Faster than min() and max(), and both stop at a NaN.
        low, high = values.item(values.argmin()), values.item(values.argmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan += int(np.count_nonzero(values != values))
            self.inf += int(np.count_nonzero(np.isinf(values)))
            self.neg_inf += int(np.count_nonzero(values == -np.inf))
            values = values[np.isfinite(values)]
            if not values.size:
                return
            low, high = values.min().item(), values.max().item()
        self.low, self.high = (min(self.low, low), max(self.high, high)) if self.finite else (low, high)
        self.finite += values.size
        if low == high:
            self.sum += float(low) * values.size
            self.norm = math.hypot(self.norm, low * math.sqrt(values.size))
            return
        if values.dtype.kind != "f" or max(-low, high) > _SAFE_IN_FLOAT32:
            values = values.astype(np.float64)
        self.sum += float(np.einsum("i->", values))
        self.norm = math.hypot(self.norm, norm(values))

    def stats(self) -> Stats:
        counts = (self.nan, self.inf, self.neg_inf) if self.nan or self.inf else (None, None, None)
        if not self.finite:
            return Stats(None, None, None, None, *counts)
        # Adding 0 makes a number of a boolean.
        return Stats(self.low + 0, self.high + 0, finite(self.sum / self.finite), finite(self.norm), *counts)


def statistics(dense: Dense) -> Stats:
    if not dense.is_numeric:
        return NO_STATS
    totals = _Totals()
    for raw in dense.raw_chunks():
        values = dtypes.decode(raw, dense.dtype)
        if values.dtype.kind == "c" or values.itemsize > 8:
            with np.errstate(all="ignore"):
                values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
        totals.add(values)
    return totals.stats()


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
