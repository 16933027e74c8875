from __future__ import annotations

from easy_debug.analysis.engine.compare_rule import Case, CompareRule
from easy_debug.analysis.findings.finding import Kind
from easy_debug.analysis.findings.position import Tier
from easy_debug.analysis.measuring import difference_evidence
from easy_debug.schema.roles import Role


class PayloadMismatch(CompareRule):
    code = "payload-mismatch"
    kind = Kind.VALUE
    roles = frozenset({Role.COLLECTIVE})
    summary = "What goes into or comes out of a small collective differs, though all before it was identical."
    causes = "A metric that counts a sampler's padding, a wrong count of tokens, or another reduction."
    ignore_if = "The job sends a timing or its use of memory, which no two runs share."
    headline = "{place} differs{where}"
    advice = "all before it was identical; if it is a timing, pass --ignore payload-mismatch"
    follows_from = ("payload-mismatch",)

    def visit(self, case: Case) -> None:
        if not (case.pair.is_incidental and case.rulings and case.rulings.wrong):
            return
        wrong = [judged.measured for judged in case.rulings.wrong]
        finding = self.finding(case, [rank for measured in wrong for rank in measured.fit[0].ranks])
        (source, _), difference, _ = max(wrong, key=lambda measured: measured.difference.error)
        finding.position = finding.position.demoted(Tier.INCIDENTAL)
        finding.type_name, finding.rel_error = source.leaf.type_name, difference.reported_error
        finding.evidence.append(difference_evidence.measured(difference, source))
        self.report(finding)
