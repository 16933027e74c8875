from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Step
from easy_debug.analysis.engine.law_rule import AuditRule, Breach
from easy_debug.schema.roles import Role


class WrongUpdate(AuditRule):
    code = "wrong-update"
    roles = frozenset({Role.GRAD, Role.OPTIMIZER_STATE})
    summary = "What torch's SGD, Adam or AdamW did is not what its formula gives. Other optimizers are skipped."
    gives = "a finding; a suspicion for a subclass, an optimizer with hooks, and moments"
    causes = "A parameter that is listed twice or shares its memory, a patched optimizer, or a kernel's bug."
    ignore_if = "A subclass or a hook is meant to change the update."
    faulty = "AdamW([*model.embed.parameters(), *model.head.parameters()])  # tied"
    correct = "AdamW(model.parameters())"

    def visit(self, step: Step) -> None:
        self.tell([Breach(stored, [evidence], sure) for stored, evidence, sure in self.audit.deviations])
