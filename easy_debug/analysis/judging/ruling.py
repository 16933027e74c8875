"""What the judge is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.resharding.assembly import Fit, Whole
from easy_debug.tensors.difference import Difference

# Correct outputs were measured to jump by up to 2x over all errors before them, and faulty ones by 4.4x or more.
JUMP = 3.0
# The largest error of a single element may be this many tolerances of the largest element.
PEAK = 8.0


class Measurement(NamedTuple):
    fit: Fit
    difference: Difference
    # The replicas of source and baseline that were measured.
    variants: tuple[int, int] = (0, 0)

    def values(self) -> tuple[Whole, Whole]:
        return Whole(self.fit[0], self.variants[0]), Whole(self.fit[1], self.variants[1])

    @property
    def dims(self) -> int:
        return len(self.fit[1].shape)


@dataclass(slots=True)
class Ruling:
    wrong: bool = False
    # The relative error as it was judged, and the most that would have passed.
    error: float = 0.0
    limit: float = 0.0
    test: Test = Test.ERROR
    drifted: bool = False
    # Whether it was judged against its update, and not against its own size.
    by_update: bool = False
