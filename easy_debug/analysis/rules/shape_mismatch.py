from __future__ import annotations

from easy_debug.analysis.engine.compare_rule import Case, CompareRule
from easy_debug.analysis.findings.evidence import Evidence, SameElements
from easy_debug.analysis.findings.finding import Kind
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.measuring.difference_evidence import INSPECTED
from easy_debug.analysis.measuring.patterns import transposition
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.difference import measure


def _rearrangement(source: Dense, baseline: Dense) -> Evidence | None:
    if source.size != baseline.size or not source.size:
        return None
    allowed = (
        JUMP * max(dtypes.noise(source.dtype), dtypes.noise(baseline.dtype)) * measure(baseline, baseline).norm
    )
    if transposed := transposition(source, baseline, allowed):
        return transposed
    if not source.raw.flags.c_contiguous:
        return None
    reshaped = source.like(source.raw.reshape(baseline.shape))
    return None if measure(reshaped, baseline, give_up=0).unequal else SameElements()


class ShapeMismatch(CompareRule):
    code = "shape-mismatch"
    kind = Kind.SHAPE
    needs_adapters = True
    summary = "A value has another shape than the baseline's."
    causes = "Another batch size, sequence length or vocabulary, a transposed weight, or a layout that was declared wrongly."
    ignore_if = "The shapes are meant to differ, as with a resized head. The values are then not compared."
    headline = "{place} has another shape{where}"

    def visit(self, case: Case) -> None:
        pair = case.pair
        if pair.shapes is None:
            return
        finding = self.finding(case)
        finding.evidence.append(pair.shapes)
        if pair.tensors and self.ranking.count(*self.follows_from) < INSPECTED:
            finding.evidence += filter(None, [_rearrangement(*pair.tensors)])
        if self.report(finding):
            self.outcome.compared += 1
