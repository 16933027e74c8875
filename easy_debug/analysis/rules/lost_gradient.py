from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Step
from easy_debug.analysis.engine.law_rule import Breach, LedgerRule
from easy_debug.analysis.findings.training import LostPasses
from easy_debug.analysis.laws.ledger import Update
from easy_debug.schema.roles import Role


def _all_lost(update: Update) -> list[Breach]:
    """A job may withhold some parameters' gradients. Here the optimizer was given none at all."""
    if Role.GRAD not in (update.turns[0][0].index.facts.phases or ()):
        return []
    gradients = (record for _, turn in update.turns for record in turn.gradients.values())
    if any(
        not record.leaves or any(leaf.finite_norm != 0 or leaf.stats.nonfinite for leaf in record.leaves)
        for record in gradients
    ):
        return []
    if any(process.has_any(Role.GRAD) for process, _ in update.turns):
        return []
    breaches = []
    for entry in (entry for entries in update.entries.values() for entry in entries):
        # Older ones were another optimizer's to take.
        made = [term.record for term in entry.terms if term.round == entry.round]
        if any(leaf.stats.norm and not leaf.stats.nonfinite for record in made for leaf in record.leaves):
            breaches.append(Breach(entry.process.stored(made[0]), [LostPasses(range(len(made)), len(made))]))
    return breaches


class LostGradient(LedgerRule):
    code = "lost-gradient"
    summary = "What a backward pass made never reached the optimizer."
    gives = "a suspicion"
    causes = "zero_grad is called for each micro-batch, or between backward() and step()."
    ignore_if = "The job throws a bad batch away, or makes a backward pass only to measure something."
    advice = "is zero_grad called between a backward pass and optimizer.step()?"
    faulty = "for micro in batch:\n    optimizer.zero_grad()\n    loss_of(micro).backward()\noptimizer.step()"
    correct = "optimizer.zero_grad()\nfor micro in batch:\n    loss_of(micro).backward()\noptimizer.step()"

    def visit(self, step: Step) -> None:
        self.tell([self.breach(each, is_certain=False) for each in self.balances(LostPasses)], step)
        for update in self.ledger.updates:
            self.tell(_all_lost(update))
