"""A run's course as the page's script takes it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from easy_debug.analysis.findings.course import Course, Layers
from easy_debug.report.page.plain import changes, clean, stretches

# A layer's size is rounded to so many parts of a doubling.
_PARTS = 32


def _point(number: float) -> float | str | None:
    return float(f"{number:.4g}") if abs(number) < 1e308 else None if math.isnan(number) else "inf"


def _sizes(layers: Layers) -> list[list[int | str | None]]:
    sizes = layers.sizes
    is_plain = np.isfinite(sizes) & (sizes > 0)
    codes = np.round(_PARTS * np.log2(np.where(is_plain, sizes, 1.0))).astype(int).astype(object)
    codes[sizes == 0], codes[np.isinf(sizes)], codes[np.isnan(sizes)] = "0", "inf", None
    return codes.tolist()


def over_time(course: Course) -> dict[str, Any]:
    return {
        "steps": changes(course.steps[:: course.steps_each]),
        "steps_each": course.steps_each,
        "curves": {
            what: {which: list(map(_point, points.tolist())) for which, points in curves.items()}
            for what, curves in course.curves.items()
        },
        "parts": _PARTS,
        "layers": [
            {
                "phase": role.value,
                "names": list(map(clean, layers.rows)),
                "sizes": _sizes(layers),
                "has_more": layers.has_more,
                **stretches(course.steps, layers.steps_each),
            }
            for role, layers in course.layers.items()
        ],
    }
