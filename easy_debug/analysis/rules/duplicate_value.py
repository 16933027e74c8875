from __future__ import annotations

from easy_debug.analysis.engine.check_rule import CheckRule, Step
from easy_debug.analysis.findings.evidence import SameValue
from easy_debug.analysis.findings.finding import Kind
from easy_debug.analysis.matching.ranks import Relation


class DuplicateValue(CheckRule):
    code = "duplicate-value"
    kind = Kind.DUPLICATE
    across_ranks = True
    summary = 'Ranks hold the same bits in a value that was declared with layout="distinct".'
    causes = "The same seed or the same data on several ranks."
    ignore_if = "The value has so few states that ranks meet by chance."
    advice = "it was declared distinct"
    follows_from = ("replica-mismatch", "duplicate-value", "missing-on-rank")

    def visit(self, step: Step) -> None:
        for spot, relation, _, by_signature in step.matched.groups:
            if relation is Relation.DISTINCT and (
                same := [ranks for ranks in by_signature.values() if len(ranks) > 1]
            ):
                position = step.position_at(spot, same[0][0])
                finding = self.finding_at(position, spot, [rank for ranks in same for rank in ranks])
                finding.evidence.append(SameValue(same[0]))
                self.report(finding)
