"""Which steps of two runs are compared, and with which."""

from __future__ import annotations

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching.compared_run import ComparedRun
from easy_debug.analysis.matching.folded_steps import folding
from easy_debug.analysis.matching.step_of_one_run import Sides
from easy_debug.analysis.matching.step_offset import step_offset
from easy_debug.analysis.matching.two_code_bases import translation
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness
from easy_debug.base.selection import name_numbers, selects
from easy_debug.store.runs.run import Run


def _why_filters_match_nothing(source: Run, baseline: Run, steps: list[int], options: Options) -> str | None:
    # Against many ranks, a single process stays whole.
    runs = [run for run in (source, baseline) if run.largest_world_size > 1] or [source]
    no_rank = next(filter(None, (completeness.why_no_rank_matches(run, options.ranks) for run in runs)), None)
    return no_rank or completeness.why_no_step_matches(steps, options.steps)


class ComparedSteps:
    """All numbers are the baseline's. `shown` leaves out the steps that hold only a validation."""

    def __init__(self, source: Run, baseline: Run, options: Options, outcome: Outcome, may_fold: bool):
        self._runs, self._options = (source, baseline), options
        self._offset, reason = step_offset(source, baseline, options)
        every = self._joined(source.steps_with_extras, baseline.steps_with_extras)
        self.numbers, self.shown = (
            self._selected(every),
            self._selected(self._joined(source.steps, baseline.steps)),
        )
        if message := _why_filters_match_nothing(source, baseline, every, options):
            outcome.cannot_judge(message)
            self.numbers = self.shown = []
        if reason:
            outcome.notes.append(
                f"{reason}, the source's step 0 is the baseline's step {self._offset}; see --step-offset"
            )
        if before := list(filter(self._is_before_resuming, every)):
            outcome.notes.append(f"not compared: {name_numbers('step', before)}, from before a run was resumed")
        self.source, self.baseline = self._opened()
        if options.by_value and self.numbers:
            self.baseline.translation = translation(self._opened(), self.numbers, outcome)
        self._folding = folding(self._opened, self.numbers) if may_fold else None
        if self._folding:
            self.numbers, self.shown = self.numbers[:1], sorted({*self._folding.steps[0], *self._folding.steps[1]})
            outcome.notes += self._folding.notes()

    def _joined(self, of_source: list[int], of_baseline: list[int]) -> list[int]:
        return sorted({*(step + self._offset for step in of_source), *of_baseline})

    def _is_before_resuming(self, step: int) -> bool:
        """Nothing is missing from a resumed run before it began, unless --steps asks for it."""
        return bool(self._offset) and not self._options.steps and step < max(self._offset, 0)

    def _selected(self, steps: list[int]) -> list[int]:
        return [
            step for step in steps if selects(self._options.steps, step) and not self._is_before_resuming(step)
        ]

    def _opened(self) -> tuple[ComparedRun, ComparedRun]:
        source, baseline = self._runs
        renamed = ComparedRun(source, self.numbers, self._options, is_renamed=True, offset=self._offset)
        return renamed, ComparedRun(baseline, self.numbers, self._options)

    @property
    def is_forward_only(self) -> bool:
        return self._folding is not None and self._folding.trainer is not None

    def sides(self, step: int) -> Sides:
        """Steps must be asked for in rising order."""
        runs = zip(Which, (self.source, self.baseline))
        source, baseline = (
            self._folding.side(which, run) if self._folding else run.side(step) for which, run in runs
        )
        return source, baseline
