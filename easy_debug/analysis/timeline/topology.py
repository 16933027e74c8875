"""How one run spread a step over its ranks: pipeline stages, shares of the batch, micro-batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from easy_debug.analysis.timeline.order import PASSES, Key
from easy_debug.base.selection import unpack_numbers
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.recorded import Record
from easy_debug.tensors.leaves import signature


def watcher_facts(index: Index) -> dict[str, Any]:
    """Return what the watchers of a process found out: `data`, `stage`, `draws`, `aliases`."""
    facts: dict[str, Any] = {}
    for event in index.events:
        if event["event"] == "watch":
            facts |= event
    return facts


@dataclass
class Topology:
    stages: dict[int, int]
    # Which share of the batch a rank has. Empty where nothing tells.
    shares: dict[int, int]
    micros: int
    # What must be the same in two runs for their records to pair rank by rank.
    outline: dict[int, Any]

    @property
    def share_count(self) -> int:
        return max(self.shares.values(), default=0) + 1


def _stages(by_rank: dict[int, dict[Key, Record]], facts: dict[int, dict[str, Any]]) -> dict[int, int]:
    if all("stage" in its for its in facts.values()):
        return {rank: its["stage"] for rank, its in facts.items()}
    known: list[set[str]] = []
    stages = {}
    for rank, records in sorted(by_rank.items()):
        names = {key.name for key in records if key.phase in ("param", "grad")}
        names = names or {key.name for key in records if key.phase == "output" and key.name}
        alike = (n for n, other in enumerate(known) if 2 * len(names & other) > min(len(names), len(other)))
        stages[rank] = next(alike, len(known)) if names else 0
        if names and stages[rank] == len(known):
            known.append(names)
    return stages


def topology(by_rank: dict[int, dict[Key, Record]]) -> Topology:
    firsts = {rank: next(iter(records.values())) for rank, records in by_rank.items() if records}
    facts = {rank: watcher_facts(record.index) for rank, record in firsts.items()}
    stages = _stages(by_rank, facts) if facts else {}
    shares: dict[int, int] = {}
    seen: dict[int, list[Any]] = {}
    outline, micros = {}, 1
    for rank in sorted(firsts):
        passes = [key for key in by_rank[rank] if key.phase in PASSES and not key.lane]
        count = max((key.micro for key in passes), default=0) + 1
        micros = max(micros, count)
        inputs = [entry for key in passes if key[:2] == ("input", "") for entry in by_rank[rank][key].leaves]
        group = unpack_numbers(facts[rank].get("data") or str(rank))
        if "data" in facts[rank] and rank in group:
            shares[rank] = sorted(group).index(rank)
        elif inputs:
            marks, mark = seen.setdefault(stages[rank], []), list(map(signature, inputs))
            marks += [] if mark in marks else [mark]
            shares[rank] = marks.index(mark)
        # Lengths may differ through the very fault that is looked for, so only the batch size counts.
        outline[rank] = (stages[rank], count, [entry.get("shape", [])[:1] for entry in inputs[:1]])
    return Topology(stages, shares, micros, outline)
