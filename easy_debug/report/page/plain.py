"""Texts and numbers as the page's script takes them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from easy_debug.base.text import escape, shorten

_LONGEST_LINE = 500


def clean(line: str | None) -> str:
    return escape(shorten(line or "", _LONGEST_LINE))


def size(number: float | None, digits: int = 2) -> float | None:
    """JSON has no infinity, so a negative size stands for what is not finite."""
    if not number:
        return number
    rounded = float(f"{number:.{digits}g}")
    return rounded if math.isfinite(rounded) else -1


def changes(numbers: Sequence[int]) -> list[int]:
    """Rising numbers compress far better as their differences."""
    return [number - before for number, before in zip(numbers, [0, *numbers])]


def stretches(steps: Sequence[int], each: int) -> dict[str, Sequence[int]]:
    """Return the first and the last step of each column."""
    return {
        "steps": steps[::each],
        "last_steps": [steps[min(at + each, len(steps)) - 1] for at in range(0, len(steps), each)],
    }
