"""Rules that look at pairs from two runs or two files, and what they are shown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from easy_debug.analysis.engine.rule import Rule
from easy_debug.analysis.findings.evidence import JobNumber
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.rank_and_ignore import Ranking
from easy_debug.analysis.findings.values import Value
from easy_debug.analysis.judging.tally import Rulings, Tally
from easy_debug.analysis.matching.compared_run import ComparedRun
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.options import Options
from easy_debug.schema.roles import Role

# After a finding of one of these, what comes later may differ through it.
CAUSES = ("value-mismatch", "shape-mismatch", "token-mismatch")


class Comparison:
    """Two runs or two files that are being compared."""

    def __init__(self, options: Options, outcome: Outcome, runs: tuple[ComparedRun, ComparedRun] | None = None):
        self.options, self.outcome, self.runs = options, outcome, runs
        self.ranking = Ranking(options, outcome)
        self.tally = Tally(options, outcome)
        # Whether this step pairs rank with rank.
        self.is_alike = True
        # Numbers that a constant factor may turn out to be.
        self.job_numbers: dict[int, JobNumber] = {}

    @property
    def has_differed(self) -> bool:
        return self.ranking.earliest(*CAUSES) is not None


@dataclass
class Case:
    """One pair. Pairs come in the order of execution, as far as the filters admit them."""

    pair: Pair
    position: Position
    # What the page shows of it.
    value: Value
    # None if it has no values to judge, or they could not be judged.
    rulings: Rulings | None = None


class CompareRule(Rule):
    follows_from: ClassVar[tuple[str, ...]] = CAUSES

    def __init__(self, comparison: Comparison):
        super().__init__(comparison.options, comparison.outcome, comparison.ranking)
        self.comparison = comparison

    def visit(self, case: Case) -> None:
        raise NotImplementedError

    def can_apply(self) -> bool:
        runs = self.comparison.runs
        if runs is None:
            return Role.FILE in self.roles
        return self.roles != {Role.COLLECTIVE} or all(compared.run.world_size > 1 for compared in runs)

    def why_skipped(self) -> str | None:
        has_seen = not self.roles.isdisjoint(self.comparison.tally.roles)
        return super().why_skipped() if has_seen else "nothing that it looks at was compared"

    def finding(self, case: Case, ranks: Iterable[int] | None = None) -> Finding:
        assert self.kind is not None
        pair = case.pair
        finding = Finding(self.code, self.kind, case.position, pair.site, pair.leaf, pair.step, value=case.value)
        if pair.stored:
            finding.ranks = sorted(set(pair.ranks if ranks is None else ranks))
            finding.source, finding.source_text = pair.stored.record.source, pair.stored.source_text
        return finding
