from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause, Finding
from easy_debug.analysis.laws.audit import Audit
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role


class WrongUpdate(LawRule):
    code = "wrong-update"
    roles = frozenset({Role.GRAD, Role.OPTIMIZER_STATE})
    cause = Cause.UPDATE
    summary = "What torch's SGD, Adam or AdamW did is not what its formula gives. Other optimizers are skipped."
    gives = "a finding; a suspicion for a subclass, an optimizer with hooks, and moments"
    causes = "A parameter that is listed twice or shares its memory, a patched optimizer, or a kernel's bug."
    ignore_if = "A subclass or a hook is meant to change the update."
    faulty = "AdamW([*model.embed.parameters(), *model.head.parameters()])  # tied"
    correct = "AdamW(model.parameters())"

    def __init__(self, check: Check):
        super().__init__(check)
        self._audit = check.study(Audit)

    def visit(self, step: Step) -> None:
        self.tell([Breach(stored, [evidence], sure) for stored, evidence, sure in self._audit.deviations])

    def finding_of(self, breach: Breach, ranks: list[int], step: Step | None) -> Finding:
        finding = super().finding_of(breach, ranks, step)
        if finding.site.role is Role.GRAD:
            finding.site = Site(Role.UPDATE, finding.site.name)
        return finding

    def why_skipped(self) -> str | None:
        self.has_judged = bool(self._audit.judged)
        unknown = self._audit.unknown
        return f"no formula for {', '.join(unknown)}" if unknown else super().why_skipped()
