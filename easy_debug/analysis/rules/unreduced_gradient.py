from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Step
from easy_debug.analysis.engine.law_rule import LedgerRule
from easy_debug.analysis.findings.training import SomeRanks


class UnreducedGradient(LedgerRule):
    code = "unreduced-gradient"
    summary = "The gradient that the optimizer gets holds only some ranks' share."
    gives = "a finding"
    causes = (
        "The last micro-batch runs under no_sync(), the script calls the model inside DDP's wrapper, "
        "or a broadcast stands where an all-reduce should."
    )
    ignore_if = "Ranks are meant to take steps of their own, as in local SGD."
    advice = "is the last backward pass of a step outside no_sync(), and is the reduction over the whole group?"
    faulty = "loss.backward()\ndist.broadcast(weight.grad, 0)"
    correct = "loss.backward()\ndist.all_reduce(weight.grad)"

    def can_apply(self) -> bool:
        return super().can_apply() and self.check.run.world_size > 1

    def why_skipped(self) -> str | None:
        return "there is one rank only" if len(self.check.ranks) < 2 else super().why_skipped()

    def visit(self, step: Step) -> None:
        self.tell([self.breach(each, is_certain=True) for each in self.balances(SomeRanks)], step)
