"""Goes back to the records of two ranks that disagree, and says how they do."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from easy_debug.analysis.commands.tally import EXPLAINED, explain_into
from easy_debug.analysis.findings.finding import Finding, place
from easy_debug.analysis.measuring import survey as explain
from easy_debug.analysis.measuring.tasks import Result, Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.timeline.completeness import code_at
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import Selection
from easy_debug.store.runs.recorded import Record
from easy_debug.store.runs.run import Run, StepReader
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import Entry, entry_type, is_constant

_CAUSES = {
    "param": (
        "weights",
        "a parameter came apart first: the ranks did not make the same update, or something changed it",
    ),
    "buffer": ("weights", "a buffer came apart first"),
    "grad": (
        "gradient",
        "a gradient came apart first: it was not reduced, or was changed afterwards on some ranks",
    ),
    "optimizer": ("learning_rate", "the learning rate, or another setting of the optimizer, came apart first"),
}


class Spot(NamedTuple):
    """Where a leaf is in the run."""

    step: int
    name: tuple[str, str, str | None]
    leaf: str
    # Which of the name's calls in the step it is, by rank. Ranks not listed are as the first.
    numbers: dict[int, int]
    source: str | None

    @property
    def place(self) -> str:
        return place(self.name[0], self.name[1], self.leaf)

    def finding(self, kind: str, headline: str, ranks: list[int]) -> Finding:
        return Finding(kind, headline, self.name[1], self.leaf, self.name[0], self.step, ranks, source=self.source)


def _sum_of_bits(dense: Dense) -> int:
    """Exact, and the same in any order of the elements."""
    unsigned = f"u{min(dense.raw.itemsize, 8)}"
    return sum(int(chunk.view(unsigned).sum(dtype="u8")) for chunk in dense.raw_chunks()) % 2**64


class Disagreement:
    def __init__(self, run: Run, options: Options):
        self._run, self._options = run, options
        self._promised: dict[int, tuple[Finding, Spot, tuple[int, int]]] = {}
        self._records = functools.lru_cache(maxsize=8)(self._read)

    def _read(self, step: int, rank: int) -> dict[Any, list[Record]]:
        found: dict[Any, list[Record]] = {}
        for index, lines in StepReader(self._run, [step], Selection.of(rank), self._options.attempt).read(step):
            for line in lines:
                if "skipped" not in line:
                    found.setdefault(
                        (line["phase"], line["name"], "eval" if "eval" in line else index.worker), []
                    ).append(Record(line, index))
        return found

    def _leaf(self, spot: Spot, rank: int) -> tuple[Record, Entry]:
        record = self._records(spot.step, rank)[spot.name][
            spot.numbers.get(rank, next(iter(spot.numbers.values())))
        ]
        return record, next(entry for entry in record.leaves if entry["path"] == spot.leaf)

    def _measure(self, spot: Spot, ranks: tuple[int, int]) -> tuple[Task, Result]:
        found = [(rank, *self._leaf(spot, rank)) for rank in ranks]
        a, b = (assembly.single(record.stored(entry), rank) for rank, record, entry in found)
        task = Task([(a, b)], self._options.bounds)
        return task, run_task(task) if a.shape == b.shape else Result()

    def is_constant(self, spot: Spot, rank: int) -> bool:
        return is_constant(self._leaf(spot, rank)[1])

    def is_rearranged(self, spot: Spot, marks: dict[int, Any]) -> bool:
        """Whether two ranks hold the same numbers in another order, as shards do not by chance."""
        ranks = list({mark: rank for rank, mark in marks.items()}.values())[:2]
        found = [self._leaf(spot, rank) for rank in ranks]
        a, b = (entry.get("stats", {}) for _, entry in found)
        entry = found[0][1]
        if entry_type(entry) != entry_type(found[1][1]) or not a.get("norm") or not dtypes.noise(entry["dtype"]):
            return False
        if (a.get("min"), a.get("max")) != (b.get("min"), b.get("max")):
            return False
        try:
            values = [assembly.load_dense(record.stored(its)) for record, its in found]
            return _sum_of_bits(values[0]) == _sum_of_bits(values[1])
        except EasyDebugError:
            slack = 1e-6 * a["norm"] / math.sqrt(math.prod(entry["shape"]))
            means = abs((a.get("mean") or 0) - (b.get("mean") or 0)) <= slack
            return means and math.isclose(a["norm"], b.get("norm") or 0, rel_tol=2e-6)

    def within_tolerance(self, spot: Spot, marks: dict[int, Any]) -> dict[int, Any]:
        """Give the commonest digest to the ranks that are within the user's tolerance of it."""
        owners = {mark: rank for rank, mark in marks.items()}
        common = max(owners, key=list(marks.values()).count)
        limit, close = self._options.tolerance(spot.name[1], spot.leaf), set()
        for mark, rank in owners.items():
            found = self._measure(spot, (rank, owners[common]))[1].difference
            if found and not (found.nonfinite or found.discrete or found.basis == "stats"):
                within = found.error <= limit if limit is not None else self._options.bounds and not found.outside
                close.update([mark] if within else [])
        return {rank: common if mark in close else mark for rank, mark in marks.items()}

    def promise(self, finding: Finding, spot: Spot, ranks: tuple[int, int]) -> None:
        """Note what it takes to explain a finding, should it turn out to be among the first."""
        if len(self._promised) < 20_000 or not finding.never_agreed and len(self._promised) < 40_000:
            self._promised[id(finding)] = (finding, spot, ranks)

    def explain(self, findings: list[Finding]) -> None:
        for number, finding in enumerate(findings[:EXPLAINED]):
            if id(finding) in self._promised:
                self._explain(*self._promised[id(finding)])
                if not number and finding.phase in _CAUSES:
                    finding.cause, sentence = _CAUSES[finding.phase]
                    finding.details.append(sentence)

    def _explain(self, finding: Finding, spot: Spot, ranks: tuple[int, int]) -> None:
        (record, a), (_, b) = (self._leaf(spot, rank) for rank in ranks)
        finding.tensor, finding.source = entry_type(a), record.source
        finding.code = code_at(record.index, record.source)
        if entry_type(a) != entry_type(b):
            finding.details.append(
                f"{entry_type(a)} on rank {ranks[0]} against {entry_type(b)} on rank {ranks[1]}"
            )
        task, result = self._measure(spot, ranks)
        if (found := result.difference) is not None:
            finding.rel_error = found.reported_error
            finding.estimated = found.basis != "values"
            text = explain.describe(found, task.fits[0][0])
            finding.details.append(
                f"the digests differ; relative error {found.error:.2g}: {text}" if finding.estimated else text
            )
            start = len(finding.details)
            explain_into(
                finding,
                task.fits[0],
                result,
                min(1e-5 * found.norm, 0.1 * found.distance),
                {self._run.world_size: "the world size"},
            )
            for at in range(start, len(finding.details)):
                renamed = finding.details[at].replace("the source", f"rank {ranks[0]}'s value")
                finding.details[at] = renamed.replace("the baseline", f"rank {ranks[1]}'s")
        elif result.trouble:
            finding.details.append(f"the digests differ, and the values cannot be read: {result.trouble}")
