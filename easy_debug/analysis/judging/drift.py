"""The ceiling on growth. Once errors are so large that a fault could hide behind them, no later value is judged."""

from __future__ import annotations

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging.facts import COMPUTED, FORWARD, Facts, Nature
from easy_debug.analysis.judging.ruling import Ruling
from easy_debug.analysis.judging.step_context import StepContext
from easy_debug.analysis.matching.pair import Pair

# Past these errors of a forward pass a fault would pass as their consequence: outright, and in units of the
# coarsest noise, where compared weights account for the growth and where nothing does.
_DRIFT, _DRIFT_WITH_WEIGHTS, _DRIFT_WITHOUT, _LEAST_DRIFT = 0.1, 1000, 30, 1e-6
# An error like that of a forgotten factor of 2 is never called close, whatever came in.
HALVED = 0.45
_STATE = (Nature.WEIGHT, Nature.BUFFER, Nature.MOMENT)


def _ceiling(facts: Facts, ruling: Ruling, step: StepContext) -> float:
    if facts.nature not in FORWARD:
        return HALVED
    if ruling.by_user:
        return _DRIFT
    growth = _DRIFT_WITH_WEIGHTS if step.has_weights else _DRIFT_WITHOUT
    return max(min(_DRIFT, growth * max(facts.arithmetic, step.coarsest)), _LEAST_DRIFT)


class Drift:
    def __init__(self) -> None:
        self.has_begun = False
        self.since: int | None = None
        # Whether steps went by that showed no weights, in runs that already differed by rounding.
        self.is_unfollowed = False

    def watch(self, pair: Pair, facts: Facts, ruling: Ruling, step: StepContext) -> None:
        # A few outlying channels hide no fault in the others, and a rough estimate may be far too large.
        error = ruling.error if ruling.without_outliers is None else ruling.without_outliers
        error /= ruling.budget.margin
        is_too_far = facts.nature in COMPUTED and not ruling.failed and error > _ceiling(facts, ruling, step)
        # Nothing then says how far rounding may have taken the state, short of the gross errors.
        is_too_far |= self.is_unfollowed and bool(ruling.failed) and facts.nature in _STATE and error < HALVED
        if (ruling.drifted or is_too_far) and not self.has_begun:
            self.has_begun, self.since = True, pair.step
        # A side's gradient and update are recomputed from its own records, however far those are from the other's.
        stands = facts.nature in (Nature.SETTING, Nature.STORED) or ruling.failed in (Test.TERMS, Test.UPDATE)
        if self.has_begun and not stands:
            ruling.failed, ruling.drifted = None, True
