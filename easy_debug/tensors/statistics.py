"""Cheap statistics of a leaf, over its finite elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from easy_debug.base.text import number
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense, norm


def statistics(dense: Dense) -> dict[str, Any]:
    """Return min, max, mean and norm, and the counts `nan`, `inf` and `neg_inf` where not 0."""
    if dense.raw.dtype.kind not in "biufc":
        return {}
    low: Any = None
    high: Any = None
    total = length = 0.0
    finite = nan = inf = neg_inf = 0
    for raw in dense.raw_chunks():
        values = dtypes.decode(raw, dense.dtype)
        if values.dtype.kind == "c" or values.itemsize > 8:
            with np.errstate(all="ignore"):
                values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
        # Faster than min() and max(), and both stop at a NaN.
        least, most = values.item(values.argmin()), values.item(values.argmax())
        if not (math.isfinite(least) and math.isfinite(most)):
            nan += int(np.count_nonzero(values != values))
            inf += int(np.count_nonzero(np.isinf(values)))
            neg_inf += int(np.count_nonzero(values == -np.inf))
            values = values[np.isfinite(values)]
            if not values.size:
                continue
            least, most = values.min().item(), values.max().item()
        low, high = (least, most) if low is None else (min(low, least), max(high, most))
        finite += values.size
        if least == most:
            total += float(least) * values.size
            length = math.hypot(length, least * math.sqrt(values.size))
            continue
        if values.dtype.kind != "f" or max(-least, most) > 1e30:
            values = values.astype(np.float64)
        total += float(np.einsum("i->", values))
        length = math.hypot(length, norm(values))
    stats: dict[str, Any] = {}
    if finite:
        stats = {"min": low + 0, "max": high + 0, "mean": _finite(total / finite), "norm": _finite(length)}
    if nan or inf:
        stats.update(nan=nan, inf=inf, neg_inf=neg_inf)
    return stats


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def nonfinite(stats: dict[str, Any]) -> int:
    return stats.get("nan", 0) + stats.get("inf", 0)


def describe_stats(stats: dict[str, Any]) -> str:
    parts = [f"{key} {number(stats[key])}" for key in ("min", "max", "mean", "norm") if key in stats]
    return "  ".join([*parts, f"NaN {stats.get('nan', 0):,}", f"inf {stats.get('inf', 0):,}"])


class Stats(dict):
    """Statistics as users get them: by key or by attribute, with the counts always present."""

    def __init__(self, stats: dict[str, Any]):
        super().__init__(dict.fromkeys(("min", "max", "mean", "norm")), nan=0, inf=0, neg_inf=0)
        self.update(stats)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None
