from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from easy_debug.analysis.engine.compare_rule import Case, CompareRule, Comparison
from easy_debug.analysis.findings.finding import Kind
from easy_debug.analysis.findings.position import Tier
from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring import difference_evidence
from easy_debug.schema.roles import Role


def _counts_differ(measured: Measurement) -> bool:
    """Whether a whole number became another, or a number none. A clock does neither."""
    if measured.difference.is_estimate or measured.difference.nonfinite:
        return True
    box = tuple(slice(0, size) for size in measured.fit[0].shape)
    a, b = (np.asarray(side.read(box), np.float64) for side in measured.values())
    return bool(((a != b) & (a % 1 == 0) & (b % 1 == 0)).any())


class PayloadMismatch(CompareRule):
    code = "payload-mismatch"
    kind = Kind.VALUE
    roles = frozenset({Role.COLLECTIVE})
    summary = "What goes into or comes out of a small collective differs, though all before it was identical."
    causes = "A metric that counts a sampler's padding, a wrong count of tokens, or another reduction."
    ignore_if = "The job sends its use of memory or a fresh seed. Fractions that differ on all ranks, as timings do, only warn."
    headline = "{place} differs{where}"
    advice = "all before it was identical; if no two runs share this value, pass --ignore payload-mismatch"
    follows_from = ("payload-mismatch",)

    def __init__(self, comparison: Comparison):
        super().__init__(comparison)
        # The calls whose inputs may be timings, by group and number, and where the first was.
        self._timings: set[Hashable] = set()
        self._first_timing: Pair | None = None

    def finish(self) -> None:
        if (pair := self._first_timing) and pair.stored and not self.comparison.has_differed:
            self.outcome.note_inexact(pair.place, pair.step)
            self.warn(
                f"{pair.place} at {pair.stored.record.source} differs on every rank from step {pair.step} on, "
                "as a timing would; if it is a metric, it is wrong"
            )

    def visit(self, case: Case) -> None:
        pair = case.pair
        if not (pair.stored and pair.is_incidental and case.rulings and case.rulings.wrong):
            return
        wrong = [judged.measured for judged in case.rulings.wrong]
        ranks = {rank for measured in wrong for rank in measured.fit[0].ranks}
        call = pair.stored.record.group, pair.stored.record.number
        if pair.leaf.startswith("in") and ranks == set(pair.ranks) and not any(map(_counts_differ, wrong)):
            self._timings.add(call)
            self._first_timing = self._first_timing or pair
        if call in self._timings:
            return
        finding = self.finding(case, ranks)
        (source, _), difference, _ = max(wrong, key=lambda measured: measured.difference.error)
        finding.position = finding.position.demoted(Tier.INCIDENTAL)
        finding.type_name, finding.rel_error = source.leaf.type_name, difference.reported_error
        finding.evidence.append(difference_evidence.measured(difference, source))
        self.report(finding)
