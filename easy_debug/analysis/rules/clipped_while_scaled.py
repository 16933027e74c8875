from __future__ import annotations

import math

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LedgerRule
from easy_debug.analysis.findings.training import ClippedTo, Factor
from easy_debug.analysis.laws import factors
from easy_debug.analysis.laws.ledger import Update
from easy_debug.analysis.laws.sampled import is_round
from easy_debug.schema.events import LossScale

# Norms within this share of each other are one threshold.
_SAME = 5e-3


class ClippedWhileScaled(LedgerRule):
    code = "clipped-while-scaled"
    beside_verify = True
    summary = "Gradients were clipped before the loss scale came off, and so to a tiny size."
    gives = "a finding; a suspicion after one step, or if the threshold is no number that a person would type"
    causes = "scaler.unscale_(optimizer) is not called before the clipping."
    ignore_if = "The threshold is meant to be so small."
    headline = "the gradients were clipped while they carried the loss scale, at step {step}"
    advice = "call scaler.unscale_(optimizer) before clipping"
    faulty = "scaler.scale(loss).backward()\nclip_grad_norm_(weights, 1.0)\nscaler.step(optimizer)"
    correct = (
        "scaler.scale(loss).backward()\nscaler.unscale_(optimizer)\nclip_grad_norm_(weights, 1.0)\n"
        "scaler.step(optimizer)"
    )

    def __init__(self, check: Check):
        super().__init__(check)
        # Of each optimizer whose last update looked clipped: its norm times its scale, and what is yet to be told.
        self._last: dict[int, tuple[float, list[Breach]]] = {}
        # Clipping pins the norm. These optimizers' gradients are only divided by a large number.
        self._divided: set[int] = set()

    def can_apply(self) -> bool:
        return any(index.events(LossScale) for index in self.check.run.indexes)

    def why_skipped(self) -> str | None:
        return super().why_skipped() or (None if self.can_apply() else "the loss is not scaled")

    def visit(self, step: Step) -> None:
        for update in self.ledger.updates:
            if update.loss_scale > 1:
                self.tell(self._by_value(update, update.loss_scale), step)
                self._by_norm(update, update.loss_scale, step)

    def _by_norm(self, update: Update, scale: float, step: Step) -> None:
        if len(update.clusters) != 1 or update.is_partial:
            return
        optimizer = update.turns[0][1].optimizer
        parts, size = factors.parts_of(update.clusters[0], scale), factors.total_norm(update.balances)
        last = self._last.pop(optimizer, None)
        # Halfway, in orders of magnitude, between a clipping that takes the scale off too and one that does not.
        if max(parts.rest, size) >= scale**-0.5 or is_round(size) or optimizer in self._divided:
            return
        evidence = ClippedTo(size, scale, by_value=False), Factor(*parts)
        breaches = [self.breach(each, is_round(size * scale), *evidence) for each in update.balances]
        if last is None:
            self._last[optimizer] = (
                size * scale,
                [each._replace(position=step.position_of(each.stored)) for each in breaches],
            )
        elif math.isclose(last[0], size * scale, rel_tol=_SAME):
            self.tell(last[1])
            self.tell(breaches, step)
            self._last[optimizer] = last[0], []
        else:
            self._divided.add(optimizer)

    def _by_value(self, update: Update, scale: float) -> list[Breach]:
        bounds = ((each, each.bound) for each in update.balances if each.bound and each.bound < scale**-0.5)
        return [
            self.breach(each, True, ClippedTo(bound, scale, by_value=True))
            for each, bound in bounds
            if is_round(bound * scale, 1e-6) and not is_round(bound)
        ]

    def finish(self) -> None:
        super().finish()
        for _, breaches in self._last.values():
            self.tell([each._replace(is_certain=False) for each in breaches])
