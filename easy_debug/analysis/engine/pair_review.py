"""Takes each pair of a comparison past the judge and the rules."""

from __future__ import annotations

import itertools

from easy_debug.analysis.engine import registry
from easy_debug.analysis.engine.compare_rule import Case, CompareRule, Comparison
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.matching.pair import Pair
from easy_debug.tensors.difference import Difference


class PairReview:
    def __init__(self, comparison: Comparison):
        registry.refuse_unknown_codes(comparison.options)
        self._comparison = comparison
        self._rules = [rule(comparison) for rule in registry.all_rules().values() if issubclass(rule, CompareRule)]
        self._order = itertools.count()

    def take(self, pair: Pair, noise: Difference | None = None) -> None:
        """`noise` is the leaf's difference in a third, correct run."""
        tally = self._comparison.tally
        if pair.left_out:
            tally.leave_out(pair, pair.left_out)
            return
        if pair.skipped or pair.trouble:
            tally.remark(pair.skipped or pair.trouble, pair.place, unjudged=not pair.skipped)
            return
        case = Case(pair, Position.at(pair.step or 0, next(self._order)), tally.take(pair, noise))
        for rule in self._rules:
            if pair.role in rule.roles:
                rule.visit(case)

    def conclude(self) -> None:
        registry.conclude(self._rules, self._comparison.ranking, self._comparison.outcome)
