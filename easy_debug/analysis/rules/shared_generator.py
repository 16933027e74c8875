from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.matching.data_parallel import DataParallelTwins
from easy_debug.base.selection import name_ranks
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord


class SharedGenerator(CheckRule):
    code = "shared-generator"
    kind = None
    roles = frozenset({Role.RNG})
    across_ranks = needs_adapters = True
    summary = "Data-parallel ranks draw the same random numbers inside the model."
    causes = "One seed on all ranks, or a resumed job that restores one rank's generator everywhere."
    ignore_if = "Equal dropout masks on different samples do no harm that you care about."

    def __init__(self, check: Check):
        super().__init__(check)
        self._twins = DataParallelTwins(self.outcome)

    def take(self, index: Index, records: list[Record]) -> None:
        for record in records:
            if drawn := [leaf for leaf in record.leaves if leaf.path == index.facts.draws]:
                self._twins.add(StoredRecord(record, index), drawn)

    def visit(self, step: Step) -> None:
        twins = self._twins.end_step()
        if twins and not self.has_warned:
            self.warn(
                f"{name_ranks(twins[0][1])} have the same generator state (rng) at step {step.number}, so they draw "
                "the same dropout masks; seed each data-parallel rank differently"
            )

    def why_skipped(self) -> str | None:
        return super().why_skipped() or self._twins.why_none_compared()
