"""Finds an output that activation checkpointing did not reproduce."""

from __future__ import annotations

from typing import Any

from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.analysis.judging.judge import JUMP
from easy_debug.analysis.measuring import survey as explain
from easy_debug.analysis.measuring.tasks import Task, run_task
from easy_debug.analysis.resharding import assembly
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.recorded import Record
from easy_debug.tensors import dtypes
from easy_debug.tensors.leaves import Entry, entry_type, signature


class Recompute:
    def __init__(self, outcome: Outcome):
        self._outcome = outcome
        self._found: dict[Any, tuple[tuple[Any, ...], Finding]] = {}

    def take(self, index: Index, lines: list[dict[str, Any]]) -> None:
        if not any(line["phase"] == "recompute" for line in lines):
            return
        outputs: dict[tuple[str, str], list[tuple[Record, Entry]]] = {}
        floor = 0.0
        for line in lines:
            for entry in line["leaves"] if line["phase"] in ("output", "recompute") else ():
                floor = max(floor, dtypes.noise(entry["dtype"]), dtypes.noise(line.get("arithmetic")))
                firsts = outputs.setdefault((line["name"], entry["path"]), [])
                if line["phase"] == "output":
                    firsts.append((Record(line, index), entry))
                elif firsts:
                    self._outcome.compared += 1
                    if not any(signature(entry) == signature(first) for _, first in firsts):
                        self._compare(Record(line, index), entry, firsts, JUMP * floor)

    def _compare(self, record: Record, entry: Entry, firsts: list[tuple[Record, Entry]], limit: float) -> None:
        """The first pass may have run without gradients, and so with other kernels."""
        again = assembly.single(record.stored(entry), record.rank)
        fits = [
            (again, assembly.single(r.stored(e), r.rank))
            for r, e in firsts
            if e.get("shape") == entry.get("shape")
        ]
        found = run_task(Task(fits)).difference
        if fits and (found is None or (found.error <= limit and not found.discrete)):
            if found is None or found.basis == "stats":
                self._outcome.cannot_judge(
                    f"the recomputed output of {record.name} has other bits, and no values to show how far"
                )
            return
        key = (record.step, record.name, entry["path"])
        if key in self._found:
            self._found[key][1].ranks += [record.rank] * (record.rank not in self._found[key][1].ranks)
        elif len(self._found) < 100:
            headline = f"the recomputed output of {record.name} differs from the first at step {record.step}"
            finding = Finding(
                "value", headline, record.name, entry["path"], "recompute", record.step, [record.rank]
            )
            finding.source, finding.tensor, finding.cause = record.source, entry_type(entry), "recompute"
            finding.rel_error = found.error if found else None
            finding.details = [
                explain.describe(found, again) if found else f"it was {entry_type(firsts[0][1])}",
                "its gradients are wrong; look for state or random numbers that checkpointing does not restore",
            ]
            finding.consequence = bool(self._found)
            self._found[key] = ((record.step, -0.5), finding)

    def end_step(self, step: int) -> None:
        return

    def finish(self) -> list[tuple[tuple[Any, ...], Finding]]:
        return list(self._found.values())
