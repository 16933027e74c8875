"""One step of one run, and how its records are renumbered and gathered to pair with another's."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.by_value.translation import Translation
from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.resharding.recipes import BatchOrder, Cell, CommonOrder
from easy_debug.analysis.timeline.order import ByRank, match_calls, order_of
from easy_debug.analysis.timeline.topology import Topology, topology
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site
from easy_debug.schema.roles import PASS_ROLES, Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors.dense import Dense

# The records of one site, each with its micro-batch.
Gathered = list[tuple[int, StoredRecord]]


class PlacedLeaf(NamedTuple):
    micro: int
    stored: StoredRecord
    leaf: Leaf

    @property
    def rank(self) -> int:
        return self.stored.rank

    def derived(self, leaf: Leaf, compute: Callable[[], Dense]) -> PlacedLeaf:
        """Return a leaf in this one's place that is computed when it is read."""
        return PlacedLeaf(self.micro, self.stored.with_leaves([StoredLeaf(leaf, None, value=compute)]), leaf)


BothLeaves = tuple[list[PlacedLeaf], list[PlacedLeaf]]


def leaves_by_path(both: Sequence[Gathered], rename: Callable[[str], str]) -> dict[str, BothLeaves]:
    """`rename` gives the source's paths their names in the baseline, whose order they come in."""
    by_path: dict[str, BothLeaves] = {}
    for which in (Which.BASELINE, Which.SOURCE):
        for micro, stored in both[which]:
            for leaf in stored.leaves:
                path = rename(leaf.path) if which is Which.SOURCE else leaf.path
                by_path.setdefault(path, ([], []))[which].append(PlacedLeaf(micro, stored, leaf))
    return by_path


class Origin(NamedTuple):
    """A leaf that others name as their producer, and the site at which it is compared."""

    site: Site
    leaf: Leaf


# Of one process, by the leaves' ids.
Origins = dict[int, Origin]


@dataclass
class Side:
    by_rank: ByRank
    # Whether some of the job's ranks are not here.
    is_partial: bool
    world_size: int
    # Of the whole run: what its watchers found out, and the classes of its optimizers.
    facts: ModelFacts = field(default_factory=ModelFacts)
    optimizers: set[str] = field(default_factory=set)
    # Whether a loss scaler skipped this step's update.
    is_skipped: bool = False
    # Whether it has only forward passes, and the other side trains.
    only_infers: bool = False
    # Under --by-value, what has given the baseline the source's names.
    translation: Translation | None = None
    topology: Topology = field(init=False)
    # The batch size of each cell, and how the cells' rows make the whole batch.
    rows: dict[Cell, int] = field(default_factory=dict)
    order: BatchOrder = CommonOrder.BY_RANK
    # The records of each site, once they are gathered.
    gathered: dict[Site, Gathered] = field(default_factory=dict)
    # By a role and the name of a list of blocks, the layers in each. Filled in when it is asked for.
    blocks: dict[tuple[Role, str], dict[str, set[tuple[str, str]]]] = field(default_factory=dict)
    _origins: dict[Index, Origins] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.topology = topology(self.by_rank)

    @functools.cached_property
    def _gathered_sites(self) -> dict[int, Site]:
        return {id(stored.record): site for site, records in self.gathered.items() for _, stored in records}

    @functools.cached_property
    def models(self) -> set[str]:
        """The names of the whole models that were called."""
        records = (item for of_rank in self.by_rank.values() for item in of_rank.items())
        return {site.name for site, stored in records if stored.record.is_model_input}

    def origins(self, index: Index) -> Origins:
        """Ask once the step's records have been paired."""
        if index not in self._origins:
            self._origins[index] = {
                leaf.id: Origin(self._gathered_sites.get(id(record), site), leaf)
                for site, (record, origin) in self.by_rank.get(index.rank, {}).items()
                if origin is index
                for leaf in record.leaves
            }
        return self._origins[index]

    def cell(self, rank: int, micro: int) -> Cell:
        return Cell(self.topology.shares.get(rank, 0), micro)

    def stage(self, rank: int) -> int:
        return self.topology.stages.get(rank, 0)

    def one_record_a_rank(self) -> list[StoredRecord]:
        return [next(iter(records.values())) for records in self.by_rank.values() if records]


Sides = tuple[Side, Side]


def _norm(stored: StoredRecord) -> float:
    return math.hypot(*(leaf.stats.norm or 0 for leaf in stored.leaves))


def _call_cost(fewer: list[StoredRecord], more: list[StoredRecord], own: int, other: int) -> float:
    """Return how unlikely it is that two records are the same call."""
    a, b = fewer[own], more[other]
    if [leaf.signature for leaf in a.leaves] == [leaf.signature for leaf in b.leaves]:
        return 0.0
    cost = 1 + abs(_norm(a) - _norm(b)) / (max(_norm(a), _norm(b)) or 1)
    if (a.record.source, a.record.callers) != (b.record.source, b.record.callers):
        cost += 1
    if [leaf.shape for leaf in a.leaves] != [leaf.shape for leaf in b.leaves]:
        cost += 2
    return cost


def _calls(records: dict[Site, StoredRecord]) -> dict[Site, list[StoredRecord]]:
    """Return the records that only their order numbers, by their first site."""
    calls: dict[Site, list[StoredRecord]] = {}
    for site, stored in records.items():
        if site.role not in PASS_ROLES:
            calls.setdefault(site._replace(call=0), []).append(stored)
    return calls


def renumber_skips(sides: Sides) -> None:
    """Number the calls of a name as on the side that has more of them."""
    for rank in sides[0].by_rank.keys() & sides[1].by_rank.keys():
        if sides[0].by_rank[rank].keys() == sides[1].by_rank[rank].keys():
            continue
        calls = [_calls(side.by_rank[rank]) for side in sides]
        for side, own, other in zip(sides, calls, calls[::-1]):
            moved: dict[Site, Site] = {}
            for site, fewer in own.items():
                if len(more := other.get(site, [])) > len(fewer):
                    numbers = match_calls(len(fewer), len(more), functools.partial(_call_cost, fewer, more))
                    moved |= {site._replace(call=old): site._replace(call=new) for old, new in enumerate(numbers)}
            side.by_rank[rank] = {moved.get(site, site): stored for site, stored in side.by_rank[rank].items()}


def _is_split(a: list[StoredRecord], b: list[StoredRecord]) -> bool:
    """Whether one side has more calls, of fewer elements each."""
    size_a, size_b = (sum(leaf.size for leaf in calls[0].leaves) for calls in (a, b))
    return bool(size_a and size_b) and (len(a) - len(b)) * (size_a - size_b) < 0


def dumps_as_micro_batches(sides: Sides) -> bool:
    """Where one side dumps a name more often and in smaller pieces, take the calls for micro-batches."""
    a, b = (_calls(next(iter(side.by_rank.values()), {})) for side in sides)
    counts = {site: (len(a[site]), len(b[site])) for site in a if site in b and site.role is Role.DUMP}
    # A loss has the same size in a micro-batch, and shows only by being dumped as often as the activations.
    split_counts = {count for site, count in counts.items() if _is_split(a[site], b[site])}
    split = {site for site, count in counts.items() if count in split_counts}
    if not split:
        return False
    for side in sides:
        for rank, records in side.by_rank.items():
            side.by_rank[rank] = {
                site._replace(micro=site.call, call=0) if site._replace(call=0) in split else site: stored
                for site, stored in records.items()
            }
    return True


def tied_names(sides: Sides) -> dict[str, str]:
    """Return the first name of each tied parameter, by its other names."""
    tied = [stored.origin.facts.aliases for side in sides for stored in side.one_record_a_rank()]
    return {other: name for aliases in tied for name, others in aliases.items() for other in others}


def gather(side: Side, aliases: dict[str, str]) -> tuple[dict[Site, Gathered], list[Site]]:
    """Return the records of each site over all ranks and micro-batches, and the sites in order."""

    def whole(site: Site) -> Site:
        traits = site.role.traits
        name = aliases.get(site.name, site.name) if traits.of_parameter else site.name
        # Each of a rank's pipeline parts records what they have in common.
        is_merged = traits.is_term or (side.facts.stage is not None and traits.reduced)
        return site._replace(micro=0, name=name, call=0 if is_merged else site.call)

    gathered: dict[Site, Gathered] = {}
    for _, records in sorted(side.by_rank.items()):
        terms: Counter[str] = Counter()
        for site, stored in records.items():
            micro = site.micro
            if site.role.traits.is_term:  # One pass may make several, and all are added up.
                micro, terms[site.name] = terms[site.name], terms[site.name] + 1
            gathered.setdefault(whole(site), []).append((micro, stored))
    side.gathered = gathered
    return gathered, list(dict.fromkeys(whole(site) for _, site in order_of(side.by_rank, side.topology.stages)))


def _is_placeholder(calls: dict[int, Gathered]) -> bool:
    """A stage often keeps an Identity in the place of a module that another stage has."""
    _, stored = next(iter(calls.values()))[0]
    return stored.record.owner_type == "Identity"


def fold_stages(gathered: dict[Site, Gathered], side: Side, other: dict[Site, Gathered]) -> None:
    """A module that several pipeline stages run is entered in the first and left in the last."""
    # By site, stage and call.
    shared: dict[Site, dict[int, dict[int, Gathered]]] = {}
    for site, records in gathered.items():
        for micro, stored in records if site.role in PASS_ROLES else ():
            stage = side.stage(stored.rank) if stored.record.stage is None else stored.record.stage
            by_call = shared.setdefault(site._replace(call=0), {}).setdefault(stage, {})
            by_call.setdefault(site.call, []).append((micro, stored))
    for site, by_stage in shared.items():
        if len(by_stage) < 2:
            continue
        stages = [calls for _, calls in sorted(by_stage.items())]
        stages = [calls for calls in stages if not _is_placeholder(calls)] or stages
        in_a_row = [records for calls in stages for _, records in sorted(calls.items())]
        if site._replace(call=len(in_a_row) - 1) not in other:
            in_a_row = [records for _, records in sorted(stages[0 if site.role is Role.INPUT else -1].items())]
        for call in {call for calls in by_stage.values() for call in calls}:
            del gathered[site._replace(call=call)]
        gathered.update({site._replace(call=call): records for call, records in enumerate(in_a_row)})
