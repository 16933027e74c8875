from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.findings.training import SameSamples
from easy_debug.analysis.matching.data_parallel import DataParallelTwins
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import WITH_GRADIENTS, Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord

_FEWEST_ELEMENTS = 4


def _is_telling(leaf: Leaf) -> bool:
    """A mask of ones, or a handful of labels, may well be equal by chance."""
    return leaf.size >= _FEWEST_ELEMENTS and not leaf.is_constant and leaf.dtype != "bool"


class DuplicateBatch(CheckRule):
    code = "duplicate-batch"
    kind = Kind.DUPLICATE
    roles = frozenset({Role.INPUT, Role.RNG, Role.TOKENS})
    across_ranks = needs_adapters = True
    summary = "Data-parallel ranks train on the same batch, or draw the same samples in generate()."
    causes = "No DistributedSampler, an iterable dataset that is not split by rank, or the same seed for random batches."
    ignore_if = "Ranks are meant to see the same data, as in a test that overfits one batch."
    gives = "a finding; a suspicion for samples that nothing trains on"
    headline = "{ranks} see the same batch at step {step}"
    advice = "data-parallel ranks must each read their own data; check the sampler and its seed"
    follows_from = ("duplicate-batch",)

    def __init__(self, check: Check):
        super().__init__(check)
        self._twins, self._samples = DataParallelTwins(self.outcome), DataParallelTwins(self.outcome)

    def take(self, index: Index, records: list[Record]) -> None:
        generators: list[Leaf] = []
        for record in records:
            if record.role is Role.RNG:
                generators = record.leaves
            elif record.sampled:
                # A model that is sure of its answer gives the same one from any seed.
                self._samples.add(StoredRecord(record, index), [*record.leaves, *generators])
            elif record.root == WITH_GRADIENTS and record.layout is None and any(map(_is_telling, record.leaves)):
                self._twins.add(StoredRecord(record, index), record.leaves)

    def visit(self, step: Step) -> None:
        batches = self._twins.end_step()
        for stored, ranks in batches:
            finding = self.finding_in(step, stored, next(filter(_is_telling, stored.leaves)), ranks)
            finding.cause = Cause.DATA
            self.report(finding)
        for stored, ranks in self._samples.end_step():
            finding = self.finding_in(step, stored, stored.leaves[0], ranks)
            finding.cause, finding.evidence = Cause.SAMPLING, [SameSamples()]
            # A job that trains on other data may sample only to log some text.
            if batches or not stored.origin.events(OptimizerFacts):
                self.report(finding)
            elif not self.ranking.suspects(self.code):
                self.suspect(finding)

    def why_skipped(self) -> str | None:
        return super().why_skipped() or (self._samples.why_none_compared() and self._twins.why_none_compared())
