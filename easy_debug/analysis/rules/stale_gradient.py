from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Step
from easy_debug.analysis.engine.law_rule import LedgerRule
from easy_debug.analysis.findings.training import HoldsEarlier


class StaleGradient(LedgerRule):
    code = "stale-gradient"
    summary = "The gradient that the optimizer gets still holds an earlier step's."
    gives = "a finding; a suspicion if only a part of the earlier gradient is there"
    causes = "zero_grad is never called, is called on another optimizer, or clears the masters and not the model."
    ignore_if = "The job mixes earlier gradients in on purpose."
    faulty = "loss.backward()\noptimizer.step()"
    correct = "loss.backward()\noptimizer.step()\noptimizer.zero_grad()"

    def why_skipped(self) -> str | None:
        return super().why_skipped() or (None if self.ledger.has_seen_two else "no two steps in a row")

    def visit(self, step: Step) -> None:
        stale = self.balances(HoldsEarlier)
        is_certain = any(isinstance(each.evidence, HoldsEarlier) and each.evidence.is_whole for each in stale)
        self.tell([self.breach(each, is_certain) for each in stale], step)
