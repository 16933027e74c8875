"""Takes each pair of a comparison past the judge and the rules."""

from __future__ import annotations

from easy_debug.analysis.engine import registry
from easy_debug.analysis.engine.compare_rule import Case, CompareRule, Comparison
from easy_debug.analysis.engine.held_cases import HeldCases
from easy_debug.analysis.findings.outcome import SharedNonfinite
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.values import Value
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.timeline.harm import is_spoilt, nan_matters
from easy_debug.tensors.difference import Difference


class PairReview:
    def __init__(self, comparison: Comparison):
        registry.refuse_unknown_codes(comparison.options)
        self._comparison = comparison
        self._rules = [rule(comparison) for rule in registry.all_rules().values() if issubclass(rule, CompareRule)]
        # The place of the last pair that was judged, in the order of execution.
        self.order = -1
        self._held = HeldCases(comparison.tally)

    def take(self, pair: Pair, noise: Difference | None = None) -> None:
        """`noise` is the leaf's difference in a third, correct run."""
        log = self._comparison.tally.log
        self._review(pair, noise, log.begin(pair))
        log.end()

    def _review(self, pair: Pair, noise: Difference | None, value: Value) -> None:
        tally = self._comparison.tally
        if pair.left_out:
            tally.leave_out(pair, pair.left_out)
            return
        if pair.skipped or pair.trouble:
            tally.remark(pair.skipped or pair.trouble, pair.place, unjudged=not pair.skipped)
            return
        self.order += 1
        case = Case(pair, Position.at(pair.step or 0, self.order), value, tally.take(pair, noise))
        if self._comparison.outcome.shared_nonfinite is None:
            self._note_nonfinite(pair)
        self._show(self._held.take(case))

    def _show(self, cases: list[Case]) -> None:
        for case in cases:
            for rule in self._rules:
                if case.pair.role in rule.roles:
                    rule.visit(case)

    def end_step(self) -> None:
        self._show(self._held.end_step())

    def _note_nonfinite(self, pair: Pair) -> None:
        """If only one side has it, that is a finding, which the report puts in its place."""
        for task, result in zip(pair.tasks, pair.results):
            is_nan = bool(result.difference and result.difference.nans)
            leaf = task.fits[0][0].leaf
            may_be_infinite = leaf.stats.inf_count or leaf.value
            if (is_nan and nan_matters(pair.role)) or (may_be_infinite and is_spoilt(pair.role, leaf)):
                self._comparison.outcome.shared_nonfinite = SharedNonfinite(pair.place, pair.step, is_nan)
                return

    def conclude(self) -> None:
        comparison = self._comparison
        registry.conclude(self._rules, comparison.ranking, comparison.outcome)
        registry.report_filters(comparison.options, comparison.outcome)
