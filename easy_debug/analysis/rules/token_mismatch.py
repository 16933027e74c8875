from __future__ import annotations

from easy_debug.analysis.engine.compare_rule import Case, CompareRule
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.findings.tokens import DrawsRandomly, Lone
from easy_debug.schema.roles import Role


class TokenMismatch(CompareRule):
    code = "token-mismatch"
    kind = Kind.VALUE
    roles = frozenset({Role.INPUT, Role.TOKENS})
    summary = "Only one side has some tokens: a sequence, the end of one, or a token that the model chose."
    causes = (
        "Another sampler, tokenizer or truncation, a dropped or repeated batch, or sampling. "
        "The tokens before it are compared, and those after it are not."
    )
    ignore_if = "The runs are meant to have only some of their text in common."

    def visit(self, case: Case) -> None:
        lone = case.pair.lone
        if lone is None:
            return
        finding = self.finding(case)
        finding.evidence.append(lone)
        if not self.comparison.has_differed:
            finding.cause = Cause.SAMPLING if lone.kind is Lone.SAMPLED else Cause.DATA
            finding.evidence += [DrawsRandomly()] * lone.was_drawn
        if self.report(finding):
            self.outcome.compared += 1
