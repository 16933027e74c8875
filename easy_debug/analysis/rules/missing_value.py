from __future__ import annotations

from easy_debug.analysis.engine.compare_rule import Case, CompareRule
from easy_debug.analysis.findings.evidence import OneSideLacks
from easy_debug.analysis.findings.finding import Kind
from easy_debug.analysis.findings.position import Tier
from easy_debug.analysis.matching.compared_run import ComparedRun
from easy_debug.analysis.matching.pair import Pair
from easy_debug.schema.roles import Role


class MissingValue(CompareRule):
    code = "missing-value"
    kind = Kind.MISSING
    needs_adapters = True
    summary = "Only one side has a record, a leaf or a key."
    causes = (
        "A branch that one side skipped, a renamed or frozen parameter, fewer steps, or other filters when the runs "
        "were recorded."
    )
    ignore_if = "One side is meant to have more, such as an extra head. For other names, use --rename instead."

    def visit(self, case: Case) -> None:
        pair, runs = case.pair, self.comparison.runs
        if pair.lacking is None:
            return
        evidence = OneSideLacks(pair.lacking)
        if runs is not None:
            if self._is_excused(pair, runs[pair.lacking]):
                return
            self._add_likely_reason(evidence, pair, runs[pair.lacking])
        finding = self.finding(case)
        finding.evidence.append(evidence)
        if evidence.first_step is not None:  # Most likely a resumed job. What goes wrong after that is the news.
            finding.position = finding.position.demoted(Tier.EXPECTED_ABSENCE)
        self.report(finding)

    def _is_excused(self, pair: Pair, lacking: ComparedRun) -> bool:
        """Whether the absence is harmless, or proves nothing. Either is said."""
        assert pair.step is not None
        remark, is_alike = self.comparison.tally.remark, self.comparison.is_alike
        if pair.is_zero and pair.role.traits.gradient:
            remark("zero on one side, and no gradient on the other", pair.place)
        elif not is_alike and pair.role is Role.OPTIMIZER:
            remark("the optimizers have different groups", pair.place)
        elif lacking.may_have_lost(pair.step, pair.ranks if is_alike else None):
            text = f"not judged: {lacking.run.path} stops before it, or is damaged"
            remark(text, f"step {pair.step}", unjudged=True)
            self.comparison.tally.log.say(text, pair.place, is_unjudged=True)
        elif lacking.lacks_ranks(pair.step) and (
            not is_alike or lacking.present_at(pair.step).isdisjoint(pair.ranks)
        ):
            remark("not judged: ranks that may hold it are absent", pair.place, unjudged=True)
        else:
            return False
        return True

    def _add_likely_reason(self, evidence: OneSideLacks, pair: Pair, lacking: ComparedRun) -> None:
        filters = lacking.run.indexes[0].header.filters
        if pair.step is not None and pair.step < lacking.first_step:
            evidence.first_step = lacking.first_step
        elif filters.given():
            evidence.filters = filters
