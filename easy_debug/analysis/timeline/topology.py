"""How one run spread a step over its ranks: pipeline stages, shares of the batch, micro-batches."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.timeline.order import ByRank
from easy_debug.base.selection import unpack_numbers
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.layouts import Axis
from easy_debug.schema.leaf import Leaf, Signature
from easy_debug.schema.record import parent_of
from easy_debug.schema.roles import PASS_ROLES, Role


class Outline(NamedTuple):
    """What must be the same on a rank of two runs for their records to pair rank by rank."""

    stage: int
    micro_batches: int
    # Lengths may differ through the very fault that is looked for, so only the first dim of the input counts.
    batch: list[tuple[int, ...]]


@dataclass
class Topology:
    stages: dict[int, int]
    # Which share of the batch a rank has. Empty where nothing tells.
    shares: dict[int, int] = field(default_factory=dict)
    micro_batches: int = 1
    outlines: dict[int, Outline] = field(default_factory=dict)

    @property
    def share_count(self) -> int:
        return max(self.shares.values(), default=0) + 1


def _guessed_stages(by_rank: ByRank) -> dict[int, int]:
    """Ranks that have most of their names in common are one stage. So are those that begin alike, and hold other experts."""
    known: list[set[str]] = []
    stages: dict[int, int] = {}
    by_first_layer: dict[str | None, int] = {}
    for rank, sites in sorted(by_rank.items()):
        names = {
            site.name
            for site, stored in sites.items()
            if site.role in (Role.PARAM, Role.GRAD) and not stored.record.incidental
        }
        layers = set(map(parent_of, names)) - {""}
        first = next((site.name for site in sites if site.role is Role.OUTPUT and site.name in layers), None)
        names = names or {site.name for site in sites if site.role is Role.OUTPUT and site.name}
        alike = (
            stage for stage, other in enumerate(known) if 2 * len(names & other) > min(len(names), len(other))
        )
        stages[rank] = next(alike, by_first_layer.get(first, len(known))) if names else 0
        by_first_layer.update({first: stages[rank]} if first else {})
        if names and stages[rank] == len(known):
            known.append(names)
    return stages


def _declared_share(rank: int, facts: ModelFacts) -> int | None:
    group = unpack_numbers(facts.groups[Axis.DATA]) if Axis.DATA in facts.groups else ()
    return sorted(group).index(rank) if rank in group else None


def topology(by_rank: ByRank) -> Topology:
    facts = {
        rank: next(iter(records.values())).origin.facts for rank, records in sorted(by_rank.items()) if records
    }
    stages = {rank: known.stage for rank, known in facts.items() if known.stage is not None}
    result = Topology(stages if len(stages) == len(facts) else _guessed_stages(by_rank))
    # For each stage, the different batches that its ranks were given.
    batches: dict[int, list[list[Signature]]] = {}
    for rank in facts:
        stage = result.stages[rank]
        passes = [site for site in by_rank[rank] if site.role in PASS_ROLES and not site.lane]
        micro_batches = max((site.micro for site in passes), default=0) + 1
        inputs: list[Leaf] = [
            leaf
            for site in passes
            if site.role is Role.INPUT and not site.name
            for leaf in by_rank[rank][site].leaves
        ]
        if (share := _declared_share(rank, facts[rank])) is not None:
            result.shares[rank] = share
        elif inputs:
            known, batch = batches.setdefault(stage, []), [leaf.signature for leaf in inputs]
            if batch not in known:
                known.append(batch)
            result.shares[rank] = known.index(batch)
        result.micro_batches = max(result.micro_batches, micro_batches)
        result.outlines[rank] = Outline(stage, micro_batches, [leaf.shape[:1] for leaf in inputs[:1]])
    return result
