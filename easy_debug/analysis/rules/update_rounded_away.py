from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import AuditRule, Breach
from easy_debug.analysis.findings.training import RoundedAway
from easy_debug.analysis.laws.audit import Applied
from easy_debug.analysis.laws.roster import SETTLED_AFTER
from easy_debug.schema.roles import Role

_LEAST_SHARE = 0.7


class UpdateRoundedAway(AuditRule):
    code = "update-rounded-away"
    beside_verify = True
    settles_after = SETTLED_AFTER
    roles = frozenset({Role.GRAD})
    summary = "The weights' dtype swallows more than 30% of what the optimizer adds to them."
    gives = "a suspicion"
    causes = "Weights in bfloat16 with a small rate, and no float32 masters."
    ignore_if = "The run is only the first steps of a warm-up."
    advice = "keep the weights in float32 and compute under autocast, or use master weights"
    faulty = "model = model.bfloat16()\noptimizer = AdamW(model.parameters(), lr=1e-5)"
    correct = 'optimizer = AdamW(model.parameters(), lr=1e-5)\nwith torch.autocast("cuda", torch.bfloat16): ...'

    def __init__(self, check: Check):
        super().__init__(check)
        # Over the whole run, so that the small rates at the ends of a schedule weigh as little as they matter.
        self._totals: dict[tuple[int, str], Applied] = {}

    def visit(self, step: Step) -> None:
        for each in self.audit.applied:
            if total := self._totals.get((each.optimizer, each.dtype)):
                is_worse = each.worst.record.step == total.worst.record.step and each.lost > total.lost
                each = (each if is_worse else total)._replace(
                    rate=max(each.rate, total.rate), made=each.made + total.made, meant=each.meant + total.meant
                )
            self._totals[each.optimizer, each.dtype] = each

    def finish(self) -> None:
        super().finish()
        for each in self._totals.values():
            if each.made < _LEAST_SHARE * each.meant:
                evidence = RoundedAway(each.dtype, each.made / each.meant, each.rate)
                self.tell([Breach(each.worst, [evidence], ranks=sorted(self.check.ranks))])
