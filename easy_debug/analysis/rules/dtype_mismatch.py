from __future__ import annotations

from easy_debug.analysis.engine.compare_rule import Case, CompareRule
from easy_debug.analysis.findings.evidence import TypesDiffer
from easy_debug.analysis.findings.finding import Kind


class DtypeMismatch(CompareRule):
    code = "dtype-mismatch"
    kind = Kind.VALUE
    summary = "Under --exact, a value equals the baseline's but has another dtype."
    causes = "A cast when saving or loading, or autocast on one side only. Without --exact it is a warning."
    ignore_if = "Only the numbers have to be the same."
    headline = "{place} has another dtype{where}"

    def visit(self, case: Case) -> None:
        for judged in case.rulings.retyped if case.rulings else ():
            source, baseline = judged.measured.fit
            finding = self.finding(case, source.ranks)
            finding.evidence.append(TypesDiffer(source.leaf.dtype, baseline.leaf.dtype, only_if_exact=True))
            self.report(finding)
