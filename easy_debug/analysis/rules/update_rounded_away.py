from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause, Finding
from easy_debug.analysis.findings.training import RoundedAway
from easy_debug.analysis.laws.audit import Applied, Audit
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

_LEAST_SHARE = 0.7


class UpdateRoundedAway(LawRule):
    code = "update-rounded-away"
    roles = frozenset({Role.GRAD})
    cause = Cause.UPDATE
    summary = "The weights' dtype swallows much of what the optimizer adds to them."
    gives = "a suspicion"
    causes = "Weights in bfloat16 with a small rate, and no float32 masters."
    ignore_if = "The run is only the first steps of a warm-up."
    advice = "keep the weights in float32 and compute under autocast, or use master weights"
    faulty = "model = model.bfloat16()\noptimizer = AdamW(model.parameters(), lr=1e-5)"
    correct = 'optimizer = AdamW(model.parameters(), lr=1e-5)\nwith torch.autocast("cuda", torch.bfloat16): ...'

    def __init__(self, check: Check):
        super().__init__(check)
        self._audit = check.study(Audit)
        # Over the whole run, so that the small rates at the ends of a schedule weigh as little as they matter.
        self._totals: dict[tuple[int, str], Applied] = {}

    def visit(self, step: Step) -> None:
        for each in self._audit.applied:
            if total := self._totals.get((each.optimizer, each.dtype)):
                is_worse = (
                    total.worst.record.step == step.number and each.meant - each.made > total.meant - total.made
                )
                each = (each if is_worse else total)._replace(
                    rate=max(each.rate, total.rate), made=each.made + total.made, meant=each.meant + total.meant
                )
            self._totals[each.optimizer, each.dtype] = each

    def finish(self) -> None:
        for each in self._totals.values():
            if each.made < _LEAST_SHARE * each.meant:
                evidence = RoundedAway(each.dtype, each.made / each.meant, each.rate)
                self.tell([Breach(each.worst, [evidence], ranks=sorted(self.check.ranks))])

    def finding_of(self, breach: Breach, ranks: list[int], step: Step | None) -> Finding:
        finding = super().finding_of(breach, ranks, step)
        finding.site = Site(Role.UPDATE, finding.site.name)
        return finding

    def why_skipped(self) -> str | None:
        self.has_judged = bool(self._audit.judged)
        unknown = self._audit.unknown
        return f"no formula for {', '.join(unknown)}" if unknown else super().why_skipped()
