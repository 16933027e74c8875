from __future__ import annotations

from typing import NamedTuple

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.findings.evidence import EarlierType, Evidence
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.judging.lineage import Carried
from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.judging.standalone import rule_on_repeat
from easy_debug.analysis.measuring import difference_evidence
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.analysis.resharding import assembly
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Basis


class _Mismatch(NamedTuple):
    stored: StoredRecord
    leaf: Leaf
    evidence: Evidence
    error: float | None
    ranks: set[int]


class RecomputeMismatch(CheckRule):
    code = "recompute-mismatch"
    kind = Kind.VALUE
    roles = frozenset({Role.OUTPUT, Role.RECOMPUTE})
    summary = "Activation checkpointing computed an output again, and got another one."
    causes = "preserve_rng_state=False, a generator of the module's own, or state that the first pass changed, such as a cache."
    ignore_if = "The output is a statistic that no gradient flows through."
    headline = "the recomputed output of {name} differs from the first at step {step}"
    advice = "its gradients are wrong; look for state or random numbers that checkpointing does not restore"
    follows_from = ("recompute-mismatch",)

    def __init__(self, check: Check):
        super().__init__(check)
        self._mismatches: dict[tuple[str, str], _Mismatch] = {}

    def take(self, index: Index, records: list[Record]) -> None:
        if not any(record.role is Role.RECOMPUTE for record in records):
            return
        outputs: dict[tuple[str, str], list[StoredLeaf]] = {}
        # What the second passes have handed on so far. They record no producers.
        got = Carried()
        for record in records:
            stored = StoredRecord(record, index)
            for leaf in record.leaves:
                if record.role is Role.RECOMPUTE:
                    got.noise = max(got.noise, dtypes.noise(leaf.dtype))
                firsts = outputs.setdefault((record.name, leaf.path), [])
                if record.role is Role.OUTPUT:
                    firsts.append(stored.stored(leaf))
                elif firsts:
                    self.outcome.compared += 1
                    if not any(leaf.signature == first.leaf.signature for first in firsts):
                        self._compare(stored, leaf, firsts, got)

    def _compare(self, stored: StoredRecord, leaf: Leaf, firsts: list[StoredLeaf], got: Carried) -> None:
        """Hold it against the nearest of the module's outputs. They may have run without gradients, and so with other kernels."""
        again, name = assembly.single(stored.stored(leaf), stored.rank), stored.record.name
        fits = [(again, assembly.single(first, stored.rank)) for first in firsts if first.leaf.shape == leaf.shape]
        result, arithmetic = run_task(Task(fits)), dtypes.noise(stored.record.arithmetic)
        difference = result.difference
        ruling = difference and rule_on_repeat(Measurement(fits[result.fit], difference), arithmetic, got)
        if fits and not (ruling and ruling.wrong):
            got.inputs = max(got.inputs, ruling.error if ruling else 0.0)
            if difference is None or difference.basis is Basis.STATS:
                self.cannot_judge(f"the recomputed output of {name} has other bits, and no values to show how far")
            return
        if difference is None:
            mismatch = _Mismatch(stored, leaf, EarlierType(firsts[0].leaf.type_name), None, set())
        else:
            mismatch = _Mismatch(
                stored, leaf, difference_evidence.measured(difference, again), difference.error, set()
            )
        self._mismatches.setdefault((name, leaf.path), mismatch).ranks.add(stored.rank)

    def visit(self, step: Step) -> None:
        for stored, leaf, evidence, error, ranks in self._mismatches.values():
            finding = self.finding_in(step, stored, leaf, list(ranks))
            finding.cause, finding.rel_error, finding.evidence = Cause.RECOMPUTE, error, [evidence]
            self.report(finding)
        self._mismatches = {}
