from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.findings.evidence import NotContiguous, WrongResult
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.findings.position import Moment
from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.judging.standalone import rule_on_reduction
from easy_debug.analysis.matching.collective_results import Expectation, Operands, expectations
from easy_debug.analysis.measuring import difference_evidence
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.analysis.resharding import assembly
from easy_debug.base.errors import EasyDebugError
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors.difference import Difference


class _Call(NamedTuple):
    records: dict[int, StoredRecord]
    operands: Operands


def _call_key(record: Record, rank: int) -> Hashable:
    """Return what the members' records of one call have in common."""
    if record.tag is None:
        return record.group, record.members, record.number
    route = (rank, record.peer) if record.name == "send" else (record.peer, rank)
    return record.group, record.members, record.number, route, record.tag


class WrongCollectiveResult(CheckRule):
    code = "wrong-collective-result"
    kind = Kind.COLLECTIVE
    roles = frozenset({Role.COLLECTIVE})
    summary = "What came out of a collective is not what its inputs give. It needs watch_collectives(level=...)."
    causes = "A tensor that is not contiguous, a buffer that was changed while the call ran, or a faulty link or device."
    ignore_if = "The backend compresses what it sends."
    headline = "{name} gave {ranks} a wrong result at step {step}"

    def __init__(self, check: Check):
        super().__init__(check)
        self._calls: dict[Hashable, _Call] = {}

    def take(self, index: Index, records: list[Record]) -> None:
        for record in records:
            stored, rank = StoredRecord(record, index), index.rank
            call = self._calls.setdefault(_call_key(record, rank), _Call({}, {}))
            call.records.setdefault(rank, stored)
            operands = call.operands.setdefault(rank, {})
            operands.update({leaf.path: assembly.single(stored.stored(leaf), rank) for leaf in record.leaves})

    def _wrong_outputs(self, stored: StoredRecord, operands: Operands) -> Iterator[tuple[Expectation, Difference]]:
        try:
            for expected in expectations(stored.record, operands, stored.rank):
                fit = expected.output, expected.value
                difference = run_task(Task([fit])).difference
                if difference is not None:
                    self.outcome.compared += 1
                    if rule_on_reduction(Measurement(fit, difference), expected.terms).wrong:
                        yield expected, difference
        except (KeyError, ValueError, EasyDebugError):
            return  # A rank's part was not recorded, or the calls do not match, which the logs show.

    def visit(self, step: Step) -> None:
        calls, self._calls = self._calls, {}
        for records, operands in calls.values():
            made = {
                (record.name, record.reduce, record.root, record.leaves[0].dtype)
                for record, _ in records.values()
                if record.tag is None and record.leaves
            }
            if len(made) > 1:  # The log shows that the calls do not match.
                continue
            outputs = {rank: next(self._wrong_outputs(stored, operands), None) for rank, stored in records.items()}
            wrong = {rank: output for rank, output in outputs.items() if output}
            if not wrong:
                continue
            stored, (expected, difference) = records[min(wrong)], wrong[min(wrong)]
            finding = self.finding_in(step, stored, expected.output.leaf, list(wrong))
            # The call is to blame and not one leaf of it, ahead of any record that its result reached.
            finding.leaf, finding.position = "", finding.position._replace(moment=Moment.BEFORE_RECORDS)
            finding.cause, finding.rel_error = Cause.WRONG_RESULT, difference.error
            reduction = stored.record.reduce if expected.terms else None
            finding.evidence.append(
                WrongResult(reduction, difference_evidence.measured(difference, expected.output))
            )
            if stored.record.strided:
                finding.evidence.append(NotContiguous())
            self.report(finding)
