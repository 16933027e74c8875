"""`check --follow`: looks at a live job's new steps until there is a finding, or the job has ended."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace

from easy_debug.analysis.commands.check_run import check_run
from easy_debug.analysis.engine.registry import rule_named
from easy_debug.analysis.findings.finding import Cause, Finding
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.laws.history import WINDOW
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import endings
from easy_debug.base.selection import Selection
from easy_debug.store.runs.run import Run

_PAUSE = 0.3
# A job that records nothing may hang, which its log of collectives shows.
_IDLE_PAUSE = 2.0
# The laws hold a step to those before it, so each look goes back by so many.
_OVERLAP = 2


class _Follower:
    """A look at the newest steps is cheap, and can only raise an alarm. A check of all steps has the last word."""

    def __init__(self, run: Run, options: Options, patience: float, on_wait: Callable[[Outcome], None]):
        self._run, self._options, self._patience, self._on_wait = run, options, patience, on_wait
        self._overlap = WINDOW + 1 if options.strict else _OVERLAP
        self._judged_steps = self._checked_steps = 0
        self._last_record, self._last_look = time.monotonic(), -math.inf
        self._has_told = False

    def _is_final(self, finding: Finding) -> bool:
        if finding.cause is Cause.ABSENT:
            # The rank may be saving a checkpoint.
            return time.monotonic() - self._last_record >= self._patience
        return len(self._run.steps) > rule_named(finding.code).settles_after

    def _ends_it(self, outcome: Outcome) -> bool:
        if outcome.findings and outcome.findings[0].cause is Cause.ABSENT and not self._has_told:
            self._has_told = True
            self._on_wait(outcome)
        return any(map(self._is_final, outcome.findings))

    def _newest_steps(self) -> Options:
        steps = self._run.steps
        first = steps[max(self._judged_steps - self._overlap, 0)] if steps else 0
        # The last of them is not yet whole.
        self._judged_steps = max(len(steps) - 1, 0)
        return replace(self._options, steps=(self._options.steps or Selection.parse("*")).starting_at(first))

    def _is_alarmed(self) -> bool:
        outcome = check_run(self._run, self._newest_steps(), everything=True)
        # What needs many steps cannot be told from a few.
        outcome.findings = [each for each in outcome.findings if not rule_named(each.code).settles_after]
        return self._ends_it(outcome)

    def look(self) -> Outcome | None:
        is_new = self._run.update() > 0
        if is_new:
            self._last_record, self._has_told = time.monotonic(), False
        if endings.has_ended(self._run, self._patience):
            self._run.update()
            return check_run(self._run, self._options, everything=True)
        if not is_new and time.monotonic() - self._last_look < _IDLE_PAUSE:
            return None
        self._last_look, steps = time.monotonic(), len(self._run.steps)
        # All steps are checked each time that they have doubled, which at most doubles the work.
        if not self._is_alarmed() and steps < 2 * self._checked_steps:
            return None
        self._checked_steps = max(steps, 1)
        outcome = check_run(self._run, self._options, everything=True)
        return outcome if self._ends_it(outcome) else None


def follow_run(run: Run, options: Options, patience: float, on_wait: Callable[[Outcome], None]) -> Outcome:
    """A rank that others wait for gets `patience` seconds. `on_wait` is told when such a wait begins."""
    follower = _Follower(run, options, patience, on_wait)
    while True:
        began = time.monotonic()
        if (outcome := follower.look()) is not None:
            return outcome
        # Leave the job at least half of the core.
        time.sleep(max(_PAUSE, time.monotonic() - began))
