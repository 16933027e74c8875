"""Asks the rules on replicas of each of two compared runs. Two runs may agree with each other and both be broken."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from easy_debug.analysis.engine import registry
from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.engine.compare_rule import Comparison
from easy_debug.analysis.findings.evidence import RanksApart, Which, WithinRun
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.outcome import Checked, Outcome, Status
from easy_debug.analysis.findings.position import Moment, Position
from easy_debug.analysis.matching.compared_run import ComparedRun
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.ranks import RankMatcher
from easy_debug.analysis.matching.replica_suspects import ReplicaSuspects
from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.analysis.options import Options
from easy_debug.schema.record import Record, Site
from easy_debug.store.runs.index import Index

# By a site without its numbers, and a leaf: where each of its calls stands in the comparison's order.
_Places = dict[tuple[Site, str], dict[Site, int]]


def _rule_types() -> list[type[CheckRule]]:
    rules = registry.all_rules().values()
    return [rule for rule in rules if issubclass(rule, CheckRule) and rule.in_compared_runs]


class _OneRun:
    """Checks a run in its own steps and names, and only where a quick look has found suspects."""

    def __init__(self, compared: ComparedRun, options: Options, adapter_failure: str | None):
        self.compared, self.suspects = compared, ReplicaSuspects(options)
        # A tolerance is for the two runs. Replicas hold the same bits.
        own = replace(
            options,
            steps=None,
            ranks=compared.ranks,
            attempt=compared.attempt,
            bounds=None,
            tolerances=(),
            renames_first=compared.is_renamed,
        )
        self.check = Check(compared.run, own, Outcome(adapter_failure=adapter_failure))
        self._matcher = RankMatcher(self.check.ranks, own, self.check.witnesses, only_declared=True)
        self._rules = [rule(self.check) for rule in _rule_types()]
        self._codes = [rule.code for rule in self._rules]

    def examine(self, step: int, side: Side) -> set[str]:
        """Return the suspects. Once replicas have come apart, later steps show only the consequences."""
        if len(self.check.ranks) < 2 or self.check.ranking.count(*self._codes):
            return set()
        suspects = self.suspects.names(side)
        if suspects:
            self._visit(Step(self.check, step - self.compared.offset), side, suspects)
        return suspects

    def _visit(self, step: Step, side: Side, suspects: set[str]) -> None:
        by_writer: dict[Index, list[Record]] = {}
        for records in side.by_rank.values():
            for site, (record, index) in records.items():
                if site.name in suspects:
                    by_writer.setdefault(index, []).append(record)
        for index, own in by_writer.items():
            step.order.take(index, own)
            self._matcher.take(index, self.check.select(own))
        step.matched = self._matcher.end_step(step.number, self.check.run.attempt_at(step.number).ranks)
        for rule in self._rules:
            rule.visit(step)

    def conclude(self) -> Outcome:
        registry.conclude(self._rules, self.check.ranking, self.check.outcome)
        return self.check.outcome


class ReplicaReview:
    def __init__(self, comparison: Comparison):
        assert comparison.runs is not None
        self._comparison = comparison
        options, failure = comparison.options, comparison.outcome.adapter_failure
        self._runs = [_OneRun(compared, options, failure) for compared in comparison.runs]
        self._suspects: set[str] = set()
        self.has_suspects = False
        # Of each step that had suspects: their places, and that of its last pair.
        self._places: dict[int, _Places] = {}
        self._ends: dict[int, int] = {}
        self._reported: dict[Hashable, WithinRun] = {}

    def begin_step(self, step: int, sides: Sides) -> None:
        """Call it before the sides are aligned, which renumbers their records."""
        self._suspects = {name for run, side in zip(self._runs, sides) for name in run.examine(step, side)}
        self.has_suspects = bool(self._suspects)

    def place(self, pair: Pair, order: int) -> None:
        assert pair.step is not None
        self._ends[pair.step] = order
        if pair.site.name in self._suspects:
            places = self._places.setdefault(pair.step, {})
            for leaf in {pair.leaf, ""}:
                places.setdefault((Site(*pair.site[:3]), leaf), {})[pair.site] = order

    def _position(self, finding: Finding, step: int) -> Position:
        """That of the last pair on the same value, so that a difference between the runs there comes first."""
        places = self._places.get(step, {})
        calls = list((places.get((finding.site, finding.leaf)) or places.get((finding.site, ""), {})).values())
        call = next((max(fact.calls) for fact in finding.evidence if isinstance(fact, RanksApart)), 0)
        order = calls[min(call, len(calls) - 1)] if calls else self._ends.get(step, 0)
        moment = finding.position.moment if calls else Moment.AFTER_RECORDS
        return Position(finding.position.tier, step, moment, order)

    def _report(self, finding: Finding, which: Which) -> None:
        compared, comparison = self._runs[which].compared, self._comparison
        if compared.is_renamed:
            finding.site = finding.site._replace(name=comparison.options.renamed(finding.site.name))
            finding.leaf = comparison.options.renamed(finding.leaf)
        finding.step = finding.position.step + compared.offset
        finding.position = self._position(finding, finding.step)
        # The steps in which the replicas agreed were not shown to the rule.
        finding.last_equal = None
        key = finding.code, finding.position, finding.site, finding.leaf, tuple(finding.ranks)
        within = self._reported.setdefault(key, WithinRun(which))
        if within.which is not which:
            within.is_in_both = True
            return
        finding.evidence.insert(0, within)
        comparison.ranking.adopt(finding)

    def warn_of_baseline(self) -> None:
        """A difference between the runs blames the source, which misleads if the baseline is broken."""
        for finding in self._comparison.outcome.findings:
            within = next(iter(finding.evidence), None)
            if isinstance(within, WithinRun) and (within.which is Which.BASELINE or within.is_in_both):
                if finding is not self._comparison.outcome.findings[0]:
                    self._comparison.outcome.warn(
                        f"the baseline's own replicas differ, in {finding.place} at step {finding.step}; run check on it"
                    )
                return

    def conclude(self) -> list[Checked]:
        """Add the findings to the comparison's, and return what became of the rules."""
        outcome = self._comparison.outcome
        for which, run in zip(Which, self._runs):
            found = run.conclude()
            outcome.ignored += found.ignored
            for finding in found.findings:
                self._report(finding, which)
        has_replicas = any(run.compared.run.largest_world_size > 1 for run in self._runs)
        return [self._checked(rule.code) for rule in _rule_types()] if has_replicas else []

    def _checked(self, code: str) -> Checked:
        comparison = self._comparison
        if comparison.ranking.count(code):
            return Checked(code, Status.FAILED)
        reason = "--ignore silenced it" if comparison.options.ignores(code) else comparison.outcome.adapter_failure
        if not (reason or any(run.suspects.has_compared for run in self._runs)):
            reason = "no value is declared replicated"
        return Checked(code, Status.SKIPPED if reason else Status.PASSED, reason)
