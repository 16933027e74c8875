"""The factor between what backward made and what an optimizer was given: whether it is one, and its parts."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.laws.explanations import Balance
from easy_debug.analysis.laws.sampled import is_round

# A tensor with fewer elements that are not zero is a multiple of almost anything.
_FEWEST_SAMPLES = 4
# A factor that is less sure than this is that of a gradient which cancels to nearly nothing.
_MOST_UNCERTAINTY = 0.1


def measured(balances: Sequence[Balance]) -> list[Balance]:
    """Return the gradients whose factor is known, unless a fault in any says that it means nothing."""
    if any(each.evidence is not None for each in balances):
        return []
    return [
        each
        for each in balances
        if each.factor
        and each.uncertainty < _MOST_UNCERTAINTY
        and np.count_nonzero(each.account.gradient) >= _FEWEST_SAMPLES
    ]


def _agree(a: Balance, b: Balance) -> bool:
    assert a.factor and b.factor
    ratio, tolerance = a.factor / b.factor, a.uncertainty + b.uncertainty
    if abs(ratio - 1) <= tolerance:
        return True
    # Ranks that make the same term count as one.
    mine, theirs = a.account.copies, b.account.copies
    return any(abs(ratio * each - 1) <= tolerance for each in (mine, 1 / theirs, mine / theirs))


def clusters(balances: Sequence[Balance]) -> list[list[Balance]]:
    """Group by factor. Those that were reduced over the most ranks go first, and then the largest group."""
    surest: list[Balance] = []
    for each in sorted(balances, key=lambda each: each.uncertainty):
        if not any(_agree(each, other) for other in surest):
            surest.append(each)
    if len(surest) < 2:
        return [list(balances)] if balances else []
    groups: list[list[Balance]] = [[] for _ in surest]
    for each in balances:
        groups[next(at for at, other in enumerate(surest) if _agree(each, other))].append(each)
    return sorted(groups, key=lambda group: (-max(len(each.account.entries) for each in group), -len(group)))


def ranks_of(balances: Sequence[Balance]) -> set[int]:
    return {entry.rank for each in balances for entry in each.account.entries}


def factor_of(balances: Sequence[Balance]) -> float:
    ordered = sorted(balances, key=lambda each: each.uncertainty)
    # Counting copies is slow, and none has fewer than one.
    single = (each for each in ordered if each.account.copies == 1)
    surest = next(single, None) or min(ordered, key=lambda each: each.account.copies)
    return (surest.factor or 0.0) * surest.account.copies


def total_norm(balances: Sequence[Balance]) -> float:
    return math.hypot(*(each.account.whole_norm for each in balances))


def are_clipped_by_layer(groups: list[list[Balance]]) -> bool:
    """Whether all that was scaled down ended at one norm, or at round ones, by tensor, module or group."""
    largest = max(groups, key=factor_of)
    lowered = [(number, each) for number, group in enumerate(groups) if group is not largest for each in group]
    tolerance = max(min(each.uncertainty for _, each in lowered), 3e-4)
    # At a coarse precision, every number is near one of two digits.
    digits = 2 if tolerance < 1e-3 else 1
    depths = range(1, max(each.account.name.count(".") for _, each in lowered) + 2)
    for depth in (None, *depths):
        parts: dict[Hashable, list[Balance]] = {}
        for number, each in lowered:
            name = tuple(each.account.name.split(".")[:depth])
            parts.setdefault(number if depth is None else (name, each.account.entries[0].rank), []).append(each)
        norms = [total_norm(part) for part in parts.values()]
        are_equal = len(norms) > 1 and max(norms) <= min(norms) * (1 + 2 * tolerance)
        if are_equal or all(is_round(each, tolerance, digits) for each in norms):
            return True
    return False


class Parts(NamedTuple):
    """The factor is `rest / (ranks * scale)`."""

    # Over how many ranks the terms were averaged, or 1 for a sum.
    ranks: int
    scale: float
    # Clipping, or what else the job multiplies by.
    rest: float


class Range:
    """The least and the most of each part, over a run."""

    def __init__(self) -> None:
        self.count = self._ranks = 0
        # The rest is kept for one rank, since a large factor hides whether the ranks were averaged.
        self._ends: list[tuple[float, float]] = []

    def add(self, parts: Parts) -> None:
        self.count += 1
        self._ranks = max(self._ranks, parts.ranks)
        scales, rests = zip(*self._ends, (parts.scale, parts.rest / parts.ranks))
        self._ends = [(min(scales), min(rests)), (max(scales), max(rests))]

    def ends(self) -> list[Parts]:
        return [Parts(self._ranks, scale, rest * self._ranks) for scale, rest in self._ends]


def parts_of(balances: Sequence[Balance], scale: float) -> Parts:
    widest = max(balances, key=lambda each: (len(each.account.entries), -each.uncertainty))
    factor = factor_of(balances) * scale
    # The ranks that each make a term of the same elements.
    account = widest.account
    column = np.abs(account.gradient).argmax()
    ranks = max(len(set(account.term_ranks[account.terms[:, column] != 0].tolist())) // account.copies, 1)
    ranks = ranks if factor * ranks <= 1 + widest.uncertainty else 1
    return Parts(ranks, scale, factor * ranks)
