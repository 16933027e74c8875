from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Step
from easy_debug.analysis.engine.law_rule import LedgerRule
from easy_debug.analysis.findings.training import Unexplained


class UnexplainedGradient(LedgerRule):
    code = "unexplained-gradient"
    summary = "The gradient that the optimizer gets is no multiple of what backward made, in no known way."
    gives = "a suspicion"
    causes = "Code between backward() and step() that edits .grad, or a reduction that mixes buffers up."
    ignore_if = "The job compresses gradients, or adds noise or decay to them."
    headline = "{place} is no multiple of what backward made{where}"
    advice = "look at what touches .grad between backward() and optimizer.step()"
    faulty = "flat = torch.cat([w.grad.flatten() for w in weights])\ndist.all_reduce(flat)\nunflatten(flat, reversed(weights))"
    correct = (
        "flat = torch.cat([w.grad.flatten() for w in weights])\ndist.all_reduce(flat)\nunflatten(flat, weights)"
    )

    def visit(self, step: Step) -> None:
        for update in self.ledger.updates:
            odd = [each for each in update.balances if each.evidence is not None]
            # A small tensor has too few samples to show what explains the others.
            if any(each.is_reweighted for each in update.balances):
                odd = [each for each in odd if each.account.can_tell(len(each.account.terms))]
            if all(isinstance(each.evidence, Unexplained) for each in odd):
                self.tell([self.breach(each, is_certain=False) for each in odd], step)
