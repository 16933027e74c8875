"""What data-parallel ranks should not have in common: their batch, and their generator's state."""

from __future__ import annotations

import math
from typing import Any

from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.analysis.timeline.topology import watcher_facts
from easy_debug.base.selection import name_ranks
from easy_debug.store.runs.index import Index
from easy_debug.tensors.leaves import Entry, entry_type, is_constant, signature


def _is_telling(entry: Entry) -> bool:
    """A mask of ones, or a handful of labels, may well be equal by chance."""
    return math.prod(entry.get("shape", ())) >= 4 and not is_constant(entry) and entry["dtype"] != "bool"


class Sameness:
    def __init__(self, outcome: Outcome):
        self._outcome = outcome
        self._facts: dict[Index, dict[str, Any]] = {}
        self._seen: dict[Any, tuple[dict[str, Any], list[int]]] = {}
        self._sizes: dict[Any, int] = {}
        self._found: list[tuple[tuple[Any, ...], Finding]] = []
        self._warned = False

    def take(self, index: Index, lines: list[dict[str, Any]]) -> None:
        facts = self._facts.get(index) or self._facts.setdefault(index, watcher_facts(index))
        if "data" not in facts:
            return
        for line in lines:
            if line["phase"] == "rng" and facts.get("draws"):
                leaves = [entry for entry in line["leaves"] if entry["path"] == facts["draws"]]
            elif line["phase"] == "input" and line.get("root") == "train" and "layout" not in line:
                leaves = line["leaves"] if any(map(_is_telling, line["leaves"])) else []
            else:
                continue
            if leaves:
                slot = (line["phase"], line["name"], line.get("micro", 0), facts["data"])
                self._sizes[slot] = self._sizes.get(slot, 0) + 1
                self._seen.setdefault((slot, *map(signature, leaves)), (line, []))[1].append(index.rank)

    def end_step(self, step: int) -> None:
        self._outcome.compared += sum(size > 1 for size in self._sizes.values())
        for line, ranks in self._seen.values():
            if len(set(ranks)) > 1 and line["phase"] == "rng" and not self._warned:
                self._warned = True
                self._outcome.warn(
                    f"{name_ranks(ranks)} have the same generator state (rng) at step {step}, so they draw the same "
                    "dropout masks; seed each data-parallel rank differently"
                )
            elif len(set(ranks)) > 1 and line["phase"] == "input":
                self._duplicate(step, line, ranks)
        self._seen, self._sizes = {}, {}

    def _duplicate(self, step: int, line: dict[str, Any], ranks: list[int]) -> None:
        if len(self._found) >= 100:
            self._outcome.total_findings += 1
            return
        entry = next(filter(_is_telling, line["leaves"]))
        headline = f"{name_ranks(ranks)} see the same batch at step {step}"
        finding = Finding("duplicate", headline, line["name"], entry["path"], "input", step, sorted(ranks))
        finding.source, finding.tensor, finding.cause = line.get("source"), entry_type(entry), "data"
        finding.details = ["data-parallel ranks must each read their own data; check the sampler and its seed"]
        finding.consequence = bool(self._found)
        self._found.append(((step, -1), finding))

    def finish(self) -> list[tuple[tuple[Any, ...], Finding]]:
        return self._found
