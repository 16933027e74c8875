"""One step of one run, and how its records are renumbered and gathered to pair with another's."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field

from easy_debug.analysis.resharding.assembly import entry_shape
from easy_debug.analysis.resharding.recipes import BATCH_ORDERS, BatchOrder, Cell
from easy_debug.analysis.timeline.order import PASSES, Key, execution_order, match_calls
from easy_debug.analysis.timeline.topology import Topology, topology, watcher_facts
from easy_debug.store.runs.recorded import Record
from easy_debug.tensors.leaves import Entry, signature

ByRank = dict[int, dict[Key, Record]]
# The records of one key, each with its micro-batch.
Held = list[tuple[int, Record]]


@dataclass
class Side:
    by_rank: ByRank
    # Whether some of the job's ranks are not here.
    partial: bool
    world_size: int
    topology: Topology = field(init=False)
    rows: dict[Cell, int] = field(default_factory=dict)
    order: BatchOrder = BATCH_ORDERS[0]

    def __post_init__(self) -> None:
        self.topology = topology(self.by_rank)

    def cell(self, rank: int, micro: int) -> Cell:
        return self.topology.shares.get(rank, 0), micro

    def in_order(self, stages: dict[int, int] | None = None) -> list[tuple[int, Key]]:
        return execution_order(
            {rank: list(keys) for rank, keys in self.by_rank.items()}, stages or self.topology.stages
        )


def _call_cost(fewer: list[Record], more: list[Record], own: int, other: int) -> float:
    a, b = fewer[own], more[other]
    if list(map(signature, a.leaves)) == list(map(signature, b.leaves)):
        return 0.0
    x, y = (math.hypot(*(entry.get("stats", {}).get("norm") or 0 for entry in r.leaves)) for r in (a, b))
    shapes = list(map(entry_shape, a.leaves)) != list(map(entry_shape, b.leaves))
    return 1 + (a.source != b.source) + 2 * shapes + abs(x - y) / (max(x, y) or 1)


def _calls(records: dict[Key, Record]) -> dict[Key, list[Record]]:
    calls: dict[Key, list[Record]] = {}
    for key, record in records.items():
        if key.phase not in PASSES:
            calls.setdefault(key._replace(call=0), []).append(record)
    return calls


def renumber_skips(sides: tuple[Side, Side]) -> None:
    """Number the calls of a name as on the side that has more of them."""
    for rank in sides[0].by_rank.keys() & sides[1].by_rank.keys():
        if sides[0].by_rank[rank].keys() == sides[1].by_rank[rank].keys():
            continue
        calls = [_calls(side.by_rank[rank]) for side in sides]
        for side, own, other in zip(sides, calls, calls[::-1]):
            moved: dict[Key, Key] = {}
            for key, fewer in own.items():
                if len(more := other.get(key, [])) > len(fewer):
                    numbers = match_calls(len(fewer), len(more), functools.partial(_call_cost, fewer, more))
                    moved |= {key._replace(call=old): key._replace(call=new) for old, new in enumerate(numbers)}
            side.by_rank[rank] = {moved.get(key, key): record for key, record in side.by_rank[rank].items()}


def dumps_as_micro_batches(sides: tuple[Side, Side]) -> bool:
    """Where one side dumps a name more often and in smaller pieces, take the calls for micro-batches."""
    calls = [_calls(next(iter(side.by_rank.values()), {})) for side in sides]
    counts = {key: (len(calls[0][key]), len(calls[1][key])) for key in calls[0] if key in calls[1]}
    sizes = {key: [sum(map(_size, its[key][0].leaves)) for its in calls] for key in counts}
    split = {
        counts[key]
        for key, (a, b) in sizes.items()
        if key.phase == "dump" and (counts[key][0] - counts[key][1]) * (a - b) < 0 and a and b
    }
    names = {key for key, its in counts.items() if its in split and key.phase == "dump"}
    for side in sides if names else ():
        for rank, records in side.by_rank.items():
            side.by_rank[rank] = {
                key._replace(micro=key.call, call=0) if key._replace(call=0) in names else key: record
                for key, record in records.items()
            }
    return bool(names)


def _size(entry: Entry) -> int:
    return math.prod(entry_shape(entry))


def tied_names(sides: tuple[Side, Side]) -> dict[str, str]:
    """Return the first name of each tied parameter, by its other names."""
    indexes = {
        record.index
        for side in sides
        for records in side.by_rank.values()
        for record in itertools.islice(records.values(), 1)
    }
    tied = [watcher_facts(index).get("aliases", {}) for index in indexes]
    return {other: name for its in tied for name, others in its.items() for other in others}


def gather(side: Side, aliases: dict[str, str]) -> tuple[dict[Key, Held], list[Key]]:
    """Return the records of each key over all ranks and micro-batches, and the keys in order."""

    def whole(key: Key) -> Key:
        return key._replace(
            micro=0, name=aliases.get(key.name, key.name) if key.phase in ("param", "grad") else key.name
        )

    held: dict[Key, Held] = {}
    for _, records in sorted(side.by_rank.items()):
        for key, record in records.items():
            held.setdefault(whole(key), []).append((key.micro, record))
    return held, list(dict.fromkeys(whole(key) for _, key in side.in_order()))


def fold_stages(held: dict[Key, Held], stages: dict[int, int], other: dict[Key, Held]) -> None:
    """A module that several pipeline stages run is entered in the first and left in the last."""
    shared: dict[Key, dict[int, dict[int, Held]]] = {}
    for key, found in held.items():
        for micro, record in found if key.phase in PASSES else ():
            by_stage = shared.setdefault(key._replace(call=0), {})
            by_stage.setdefault(stages.get(record.rank, 0), {}).setdefault(key.call, []).append((micro, record))
    for key, by_stage in shared.items():
        if len(by_stage) < 2:
            continue
        ordered = [calls for _, calls in sorted(by_stage.items())]
        ordered = [
            calls for calls in ordered if next(iter(calls.values()))[0][1].line.get("type") != "Identity"
        ] or ordered
        every = [found for calls in ordered for _, found in sorted(calls.items())]
        if key._replace(call=len(every) - 1) not in other:
            every = [found for _, found in sorted(ordered[0 if key.phase == "input" else -1].items())]
        for call in {call for calls in by_stage.values() for call in calls}:
            del held[key._replace(call=call)]
        held.update({key._replace(call=call): found for call, found in enumerate(every)})
