from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Step
from easy_debug.analysis.engine.law_rule import Breach, LedgerRule
from easy_debug.analysis.findings.training import UnevenParameters, UnevenPasses, UnevenShards
from easy_debug.analysis.laws import factors
from easy_debug.analysis.laws.ledger import Update


class UnevenGradientScale(LedgerRule):
    code = "uneven-gradient-scale"
    summary = "Parts of one gradient were scaled unlike each other: shards, stages, experts or micro-batches."
    gives = "a finding for the shards of one tensor; a suspicion for stages, experts, parameters and micro-batches"
    causes = (
        "Clipping by the norm of one rank's shards or stage, experts' gradients that are not divided as the "
        "others are, or clipping or dividing after each micro-batch."
    )
    ignore_if = "The job scales some layers' gradients, or clips each micro-batch, on purpose."
    faulty = "squares = sum(shard.square().sum() for shard in shards)\nclip(shards, squares.sqrt())"
    correct = (
        "squares = sum(shard.square().sum() for shard in shards)\ndist.all_reduce(squares)\n"
        "clip(shards, squares.sqrt())"
    )

    def visit(self, step: Step) -> None:
        self.tell([self.breach(each, is_certain=True) for each in self.balances(UnevenShards)], step)
        self.tell([self.breach(each, is_certain=False) for each in self.balances(UnevenPasses)], step)
        for update in self.ledger.updates:
            self.tell(self._uneven_parameters(update), step)

    def _uneven_parameters(self, update: Update) -> list[Breach]:
        groups = update.clusters
        if len(groups) < 2:
            return []
        usual, others = groups[0], groups[1:]
        elsewhere = factors.ranks_of(usual)
        are_apart = all(elsewhere.isdisjoint(factors.ranks_of(group)) for group in others)
        # Some of a layer's gradients do not show where clipping would have left its norm. It never changes a sign.
        may_be_clipped = update.is_partial and all(factors.factor_of(group) > 0 for group in groups)
        if not are_apart and (may_be_clipped or factors.are_clipped_by_layer(groups)):
            return []
        beside = usual[0].account.name, factors.factor_of(usual), sorted(elsewhere) if are_apart else []
        evidence = [UnevenParameters(factors.factor_of(group), *beside) for group in others]
        return [self.breach(each, False, said) for group, said in zip(others, evidence) for each in group]
