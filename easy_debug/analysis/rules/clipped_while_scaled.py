from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Step
from easy_debug.analysis.engine.law_rule import Breach, LedgerRule
from easy_debug.analysis.findings.training import ClippedTo, Factor
from easy_debug.analysis.laws import factors
from easy_debug.analysis.laws.ledger import Update
from easy_debug.analysis.laws.sampled import is_round
from easy_debug.schema.events import LossScale


class ClippedWhileScaled(LedgerRule):
    code = "clipped-while-scaled"
    summary = "Gradients were clipped before the loss scale came off, and so to a tiny size."
    gives = "a finding; a suspicion if that size times the scale is no number that a person would type"
    causes = "scaler.unscale_(optimizer) is not called before the clipping."
    ignore_if = "The threshold is meant to be so small."
    headline = "the gradients were clipped while they carried the loss scale, at step {step}"
    advice = "call scaler.unscale_(optimizer) before clipping"
    faulty = "scaler.scale(loss).backward()\nclip_grad_norm_(weights, 1.0)\nscaler.step(optimizer)"
    correct = (
        "scaler.scale(loss).backward()\nscaler.unscale_(optimizer)\nclip_grad_norm_(weights, 1.0)\n"
        "scaler.step(optimizer)"
    )

    def can_apply(self) -> bool:
        return any(index.events(LossScale) for index in self.check.run.indexes)

    def why_skipped(self) -> str | None:
        return super().why_skipped() or (None if self.can_apply() else "the loss is not scaled")

    def visit(self, step: Step) -> None:
        for update in self.ledger.updates:
            scale = update.turns[0][0].loss_scale or 1.0
            if scale > 1:
                self.tell(self._by_norm(update, scale) or self._by_value(update, scale), step)

    def _by_norm(self, update: Update, scale: float) -> list[Breach]:
        if len(update.clusters) != 1:
            return []
        parts, size = factors.parts_of(update.clusters[0], scale), factors.total_norm(update.balances)
        # Halfway, in orders of magnitude, between a clipping that takes the scale off too and one that does not.
        if max(parts.rest, size) >= scale**-0.5 or is_round(size):
            return []
        evidence = ClippedTo(size, scale, by_value=False), Factor(*parts)
        return [self.breach(each, is_round(size * scale), *evidence) for each in update.balances]

    def _by_value(self, update: Update, scale: float) -> list[Breach]:
        return [
            self.breach(each, True, ClippedTo(each.bound, scale, by_value=True))
            for each in update.balances
            if each.bound
            and each.bound < scale**-0.5
            and is_round(each.bound * scale, 1e-6) > is_round(each.bound)
        ]
