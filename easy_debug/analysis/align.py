"""Pairs the records of one step of two runs, whatever their layouts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from easy_debug.analysis import assembly
from easy_debug.analysis.assembly import Assembly, entry_shape
from easy_debug.analysis.inference import BATCH_ORDERS, BatchOrder, Cell, Piece, Recipe, recipes
from easy_debug.analysis.options import Options
from easy_debug.analysis.order import PASSES, Key, execution_order, match_calls, merge_orders
from easy_debug.analysis.pairs import Pair
from easy_debug.analysis.tasks import Task, run_task
from easy_debug.analysis.topology import Topology, topology, watcher_facts
from easy_debug.core import dtypes
from easy_debug.core.errors import EasyDebugError
from easy_debug.core.leaves import Entry, entry_type, signature
from easy_debug.core.text import tensor_type
from easy_debug.store.record import Record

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

    def in_order(self) -> list[tuple[int, Key]]:
        return execution_order({rank: list(keys) for rank, keys in self.by_rank.items()}, self.topology.stages)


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


def _renumber_skips(sides: tuple[Side, Side]) -> None:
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


def _dumps_as_micro_batches(sides: tuple[Side, Side]) -> bool:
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


def _aliases(sides: tuple[Side, Side]) -> dict[str, str]:
    """Return the first name of each tied parameter, by its other names."""
    indexes = {
        record.index
        for side in sides
        for records in side.by_rank.values()
        for record in itertools.islice(records.values(), 1)
    }
    tied = [watcher_facts(index).get("aliases", {}) for index in indexes]
    return {other: name for its in tied for name, others in its.items() for other in others}


def _gather(side: Side, aliases: dict[str, str]) -> tuple[dict[Key, Held], list[Key]]:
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


def _fold_stages(held: dict[Key, Held], stages: dict[int, int], other: dict[Key, Held]) -> None:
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


def _row_marks(whole: Assembly) -> list[bytes]:
    values = assembly.load_dense(whole.leaves()[0]).values()
    return [row.tobytes() for row in values.reshape(len(values), -1)]


def _matched_rows(source: Recipe, baseline: Recipe) -> dict[Cell, np.ndarray] | None:
    """Find each row of the source's batch in the baseline's."""
    if (
        source.outer.dim
        or max(len(group) for recipe in (source, baseline) for group in recipe.groups) > 1
        and source.inner.kind != "same"
    ):
        return None
    try:
        where: dict[bytes, list[int]] = {}
        for position, mark in enumerate(mark for group in baseline.groups for mark in _row_marks(group[0])):
            where.setdefault(mark, []).append(position)
        return {
            cell: np.array([where[mark].pop(0) for mark in _row_marks(group[0])], np.int64)
            for cell, group in zip(source.cells, source.groups)
        }
    except (EasyDebugError, KeyError, IndexError, ValueError, TypeError):
        return None


class Aligner:
    """Keeps what earlier steps showed of the layouts, so that a later fault cannot pass as another layout."""

    def __init__(self, options: Options):
        self.options = options
        self.alike = True
        self.notes: dict[str, None] = {}
        self._chosen: dict[Any, Any] = {}
        self._replicas: set[Any] = set()
        # Parameters whose shards differ from each other, and so show how they fit.
        self._telling: set[str] = set()
        self._scale: float | None = None
        self._ordered = False

    def pairs(self, step: int, source: Side, baseline: Side) -> list[Pair]:
        sides = (source, baseline)
        both = source.by_rank.keys() & baseline.by_rank.keys()
        outlines = [[side.topology.outline.get(rank) for rank in sorted(both)] for side in sides]
        stopped = any(side.partial for side in sides) and source.world_size == baseline.world_size
        split = _dumps_as_micro_batches(sides)
        if source.by_rank and baseline.by_rank:
            self.alike = (
                source.world_size == baseline.world_size and not split and (outlines[0] == outlines[1] or stopped)
            )
        if not split:
            _renumber_skips(sides)
        self._scale, self._ordered = None, False
        return list(self._rank_by_rank(step, sides) if self.alike else self._whole_by_whole(step, sides))

    def _leaves(
        self, key: Key, helds: tuple[Held, Held]
    ) -> Iterator[tuple[str, list[list[tuple[int, Record, Entry]]]]]:
        by_path: dict[str, list[list[tuple[int, Record, Entry]]]] = {}
        for which in (1, 0):
            for micro, record in helds[which]:
                for entry in record.leaves:
                    path = entry["path"] if which else self.options.renamed(entry["path"])
                    by_path.setdefault(path, [[], []])[which].append((micro, record, entry))
        return ((path, found) for path, found in by_path.items() if self.options.wants(key.name, path))

    def _is_whole_record(self, step: int, key: Key, helds: tuple[Held, Held]) -> Pair | None:
        """Return the pair that stands for a record which one side lacks, or could not record."""
        records = [record for held in helds for _, record in held]
        if gaps := [record for record in records if "gap" in record.line]:
            return Pair.of(step, key, "", gaps[0], trouble=f"not recorded: {gaps[0].line['gap']}")
        if all(helds):
            return None
        pair = Pair.of(step, key, "", records[0], lacking=int(not helds[1]), ranks=[r.rank for r in records])
        pair.is_zero = all(e.get("stats", {}).get("norm") == 0 for record in records for e in record.leaves)
        return pair

    def _wants(self, key: Key, helds: tuple[Held, Held]) -> bool:
        if key.phase == "recompute" and not all(helds):
            return False
        if self.options.include is None and self.options.exclude is None:
            return True
        paths = [entry["path"] for held in helds for _, record in held for entry in record.leaves]
        return any(self.options.wants(key.name, path) for path in paths or [""])

    def _rank_by_rank(self, step: int, sides: tuple[Side, Side]) -> Iterator[Pair]:
        stages = sides[0].topology.stages | sides[1].topology.stages
        ranks_of: dict[int, list[int]] = {}
        for rank in sorted(sides[0].by_rank.keys() | sides[1].by_rank.keys()):
            ranks_of.setdefault(stages.get(rank, 0), []).append(rank)
        orders = [
            [(stages.get(rank, 0), key) for rank, keys in side.by_rank.items() for key in keys] for side in sides
        ]
        ordered = (
            merge_orders([sides[1].in_order(), sides[0].in_order()])
            if sides[0].topology.stages == sides[1].topology.stages
            else merge_orders([sides[1].in_order(), *orders])
        )
        for stage, key in ordered:
            found = [
                {
                    rank: side.by_rank[rank][key]
                    for rank in ranks_of.get(stage, ())
                    if key in side.by_rank.get(rank, ())
                }
                for side in sides
            ]
            shared = found[0].keys() & found[1].keys()
            for which in (1, 0):
                alone: Held = [(0, record) for rank, record in found[which].items() if rank not in shared]
                helds = ([], alone) if which else (alone, [])
                if alone and self._wants(key, helds) and (pair := self._is_whole_record(step, key, helds)):
                    yield pair
            helds = (
                [(0, found[0][rank]) for rank in sorted(shared)],
                [(0, found[1][rank]) for rank in sorted(shared)],
            )
            if not shared or not self._wants(key, helds):
                continue
            if pair := self._is_whole_record(step, key, helds):
                yield pair
                continue
            for path, leaves in self._leaves(key, helds):
                yield from self._direct(step, key, path, sides, leaves)

    def _direct(
        self, step: int, key: Key, path: str, sides: tuple[Side, Side], leaves: list[Any]
    ) -> Iterator[Pair]:
        a, b = ({record.rank: (record, entry) for _, record, entry in found} for found in leaves)
        for which, own, other in ((0, a, b), (1, b, a)):
            if alone := sorted(other.keys() - own.keys()):
                yield Pair.of(step, key, path, other[alone[0]][0], lacking=which, ranks=alone)
        ranks = sorted(a.keys() & b.keys())
        odd = [rank for rank in ranks if _form(*a[rank]) != _form(*b[rank])]
        if odd and len(ranks) > 1:
            pair = self._assembled(step, key, path, sides, leaves)
            if pair.tasks and len(odd) == len(ranks):
                yield pair
                return
        if odd := [rank for rank in odd if entry_shape(a[rank][1]) != entry_shape(b[rank][1])]:
            shapes = entry_type(a[odd[0]][1]), entry_type(b[odd[0]][1])
            yield Pair.of(step, key, path, a[odd[0]][0], shapes=shapes, ranks=odd)
        tasks: dict[Any, Task] = {}
        for rank in (rank for rank in ranks if rank not in odd):
            marks = (
                signature(a[rank][1]),
                signature(b[rank][1]),
                a[rank][1].get("layout", {}).get("coordinate") and rank,
            )
            if marks in tasks and marks[0][1] is not None:
                tasks[marks].fits[0][0].tiles[0].copies[0].ranks.append(rank)
            else:
                source, baseline = (
                    assembly.single(record.stored(entry), rank) for record, entry in (a[rank], b[rank])
                )
                tasks[marks if marks[0][1] is not None else rank] = Task([(source, baseline)], self.options.bounds)
        if tasks:
            pair = Pair.of(
                step, key, path, a[ranks[0]][0], b[ranks[0]][0], ranks=[r for r in ranks if r not in odd]
            )
            pair.tasks = list(tasks.values())
            yield pair

    def _whole_by_whole(self, step: int, sides: tuple[Side, Side]) -> Iterator[Pair]:
        aliases = _aliases(sides)
        (a, a_order), (b, b_order) = (_gather(side, aliases) for side in sides)
        _fold_stages(a, sides[0].topology.stages, b)
        _fold_stages(b, sides[1].topology.stages, a)
        for side, held in zip(sides, (a, b)):
            for micro, record in held.get(Key("input", "", "", 0, 0), ()):
                if sizes := [entry["shape"][0] for entry in record.leaves if entry.get("shape")]:
                    side.rows[side.cell(record.rank, micro)] = sizes[0]
        # The side with fewer stages knows best how they follow each other.
        orders = sorted(
            zip(sides[::-1], (b_order, a_order)), key=lambda item: len(set(item[0].topology.stages.values()))
        )
        for key in merge_orders([*(order for _, order in orders), b, a]):
            helds = (a.get(key, []), b.get(key, []))
            if key.phase == "rng":
                self.notes["generator states were not compared: that takes the same layout on both sides"] = None
            elif any(helds) and self._wants(key, helds):
                if pair := self._is_whole_record(step, key, helds):
                    yield pair
                    continue
                for path, leaves in self._leaves(key, helds):
                    if all(leaves):
                        yield self._assembled(step, key, path, sides, leaves)
                    else:
                        found = leaves[0] or leaves[1]
                        ranks = [record.rank for _, record, _ in found]
                        yield Pair.of(step, key, path, found[0][1], lacking=int(not leaves[1]), ranks=ranks)

    def _recipes(self, key: Key, path: str, side: Side, which: int, found: list[Any]) -> list[Recipe]:
        forced = self.options.layout(key.name, path)
        several = len({record.rank for _, record, _ in found}) > 1
        pieces = [
            Piece(
                record.stored(entry),
                record.rank,
                side.cell(record.rank, micro),
                side.topology.stages.get(record.rank, 0),
                _within(forced, side, record.rank) if forced and several else _declared(record, entry),
            )
            for micro, record, entry in found
        ]
        slot = (which, key, path)
        options = recipes(pieces, key.phase, f"{key.name}.{path}", slot in self._replicas)
        if several and found[0][2].get("stats", {}).get("norm") and len({signature(e) for *_, e in found}) == 1:
            self._replicas.update([slot] if key.phase == "dump" and self._chosen.get((key, path)) else [])
        return options

    def _assembled(self, step: int, key: Key, path: str, sides: tuple[Side, Side], leaves: list[Any]) -> Pair:
        pair = Pair.of(step, key, path, leaves[0][0][1], leaves[1][0][1], ranks=[r.rank for _, r, _ in leaves[0]])
        own = [
            self.options.layout(key.name, path),
            *(_declared(*found[0][1:]) for found in leaves if key.phase == "buffer"),
        ]
        if any(layout and layout["kind"] == "local" for layout in own):
            pair.skipped = "local to each rank, so not compared across layouts"
            return pair
        a, b = (self._recipes(key, path, side, which, leaves[which]) for which, side in enumerate(sides))
        fits = [(x, y) for x in a for y in b if x.shape == y.shape]
        if key.phase == "grad":  # It has the layout of its parameter.
            layout = self._chosen.get((key._replace(phase="param", call=0), path))
            fits = [(x, y) for x, y in fits if (x.name, y.name) == layout and key.name in self._telling] or fits
        elif key.phase == "param" and len({signature(entry) for found in leaves for *_, entry in found}) > 2:
            self._telling.add(key.name)
        if not fits:
            return _unaligned(pair, sides, leaves, a, b)
        # The smallest claim first: replicas on both sides are not two concatenations.
        fits.sort(
            key=lambda fit: (
                (fit[0].name, fit[1].name) != self._chosen.get((key, path)),
                bool(fit[0].inferred) + bool(fit[1].inferred),
            )
        )
        if any(x.outer.kind == "batch" or y.outer.kind == "batch" for x, y in fits):
            fits = [fit for fit in fits if not (fit[0].outer.dim and fit[0].outer == fit[1].outer)] or fits
        noise = max(dtypes.noise(entry["dtype"]) for found in leaves for *_, entry in found[:1])
        varied = len({signature(entry) for found in leaves for *_, entry in found}) > 2
        if not self._ordered and varied and any(recipe.outer.kind == "batch" for recipe in fits[0]):
            self._settle_order(sides, fits, noise)
        scales = self._scales(sides, fits, noise) if key.phase == "grad_output" else [1.0]
        built = [
            (x.build(sides[0].order, sides[0].rows, scale), y.build(sides[1].order, sides[1].rows))
            for x, y in fits
            for scale in scales
        ]
        pair.tasks = [Task(built, self.options.bounds, noise)]
        pair.recipes = [fit for fit in fits for _ in scales]
        if any(side.partial for side in sides) and key.phase in (*PASSES, "dump"):
            pair.uncertain = "ranks that may hold parts of it are absent"
        return pair

    def remember(self, pair: Pair, fit: int) -> str:
        """Note the fit that held, and return what it assumed."""
        source, baseline = pair.recipes[fit]
        self._chosen[pair.key, pair.leaf] = (source.name, baseline.name)
        return "; ".join(
            filter(None, (source.inferred, baseline.inferred and f"in the baseline, {baseline.inferred}"))
        )

    def _settle_order(self, sides: tuple[Side, Side], fits: list[tuple[Recipe, Recipe]], noise: float) -> None:
        """Decide once a step how the batch was split, by the first tensor that can show it."""
        self._ordered = True
        trials: list[Any] = [
            (fit, orders)
            for fit in fits
            for orders in itertools.product(*(BATCH_ORDERS[: 3 if x.outer.kind == "batch" else 1] for x in fit))
        ]
        source, baseline = fits[0]
        if source.outer.kind == "batch" and (rows := _matched_rows(source, baseline)):
            trials.append((fits[0], (rows, BATCH_ORDERS[0])))
        elif baseline.outer.kind == "batch" and (rows := _matched_rows(baseline, source)):
            trials.append((fits[0], (BATCH_ORDERS[0], rows)))
        built = [(x.build(a, sides[0].rows), y.build(b, sides[1].rows)) for (x, y), (a, b) in trials]
        result = run_task(Task(built, None, noise))
        found = result.difference
        # Data that differs fits no order, and the least bad one would only mislead.
        fitted = found is not None and not (
            found.outside if found.basis != "values" else found.discrete and found.unequal
        )
        fit, orders = trials[result.fit if fitted else 0]
        for side, recipe, order, who in zip(sides, fit, orders, ("source", "baseline")):
            side.order = order
            if recipe.outer.kind == "batch":
                how = order if isinstance(order, str) else "with its rows in another order"
                self.notes[f"inferred: the {who}'s batch is split along dim {recipe.outer.dim}, {how}"] = None

    def _scales(self, sides: tuple[Side, Side], fits: list[tuple[Recipe, Recipe]], noise: float) -> list[float]:
        """Return the factors that a mean loss on each part of the batch and a loss scaler may have brought in."""
        if self._scale is not None:
            return [self._scale]
        factors = []
        for side in sides:
            shares, micros = (
                side.topology.share_count if side.topology.shares else side.world_size,
                side.topology.micros,
            )
            scalers = {
                _loss_scale(record) for records in side.by_rank.values() for record in list(records.values())[:1]
            }
            factors.append({n * scaler for n in (shares, shares * micros, 1, micros) for scaler in scalers})
        scales = sorted({b / a for a in factors[0] for b in factors[1]}, key=lambda scale: abs(math.log(scale)))
        if math.prod(fits[0][0].shape) <= 1:
            return scales
        trials = [(x, y, scale) for x, y in fits for scale in scales]
        built = [
            (x.build(sides[0].order, sides[0].rows, s), y.build(sides[1].order, sides[1].rows))
            for x, y, s in trials
        ]
        result = run_task(Task(built, None, noise))
        if result.difference is None or not result.difference.norm:
            return scales
        self._scale = trials[result.fit][2]
        if self._scale != 1:
            self.notes[
                f"inferred: the source's grad_output is {1 / self._scale:g}x the baseline's, as its loss is scaled"
            ] = None
        return [self._scale]


def _loss_scale(record: Record) -> float:
    scales = (e["scale"] for e in record.index.events if e["event"] == "scaler" and e["step"] <= record.step)
    return [1.0, *scales][-1] or 1.0


def _declared(record: Record, entry: Entry) -> Any:
    return entry.get("layout") or record.line.get("layout")


def _within(layout: dict[str, Any], side: Side, rank: int) -> dict[str, Any]:
    """A layout from the command line holds among the ranks that share a stage and a part of the batch."""
    place = (side.topology.stages.get(rank, 0), side.topology.shares.get(rank, 0))
    peers = [
        r
        for r in sorted(side.by_rank)
        if (side.topology.stages.get(r, 0), side.topology.shares.get(r, 0)) == place
    ]
    return layout | {"group": ",".join(map(str, peers))} if len(peers) > 1 else layout


def _form(record: Record, entry: Entry) -> tuple[Any, ...]:
    layout = _declared(record, entry) or {}
    known = layout.get("kind") in ("dtensor", "flat", "shard", "partial")
    return entry_shape(entry), known and [layout.get(key) for key in ("placements", "mesh", "offset", "dim", "op")]


def _unaligned(pair: Pair, sides: tuple[Side, Side], leaves: list[Any], a: list[Recipe], b: list[Recipe]) -> Pair:
    known = [
        found[0]
        if found and all(len(r.groups) == 1 and (r.declared or len(r.groups[0]) == 1) for r in found)
        else None
        for found in (a, b)
    ]
    if known[0] and known[1] and not any(side.partial for side in sides):
        pair.shapes = (
            tensor_type(leaves[0][0][2]["dtype"], known[0].shape),
            tensor_type(leaves[1][0][2]["dtype"], known[1].shape),
        )
    else:
        pieces = [f"{len(found)} x {entry_type(found[0][2])}" for found in leaves]
        remedy = (
            "ranks are absent" if any(side.partial for side in sides) else "say how with --layout, or --exclude it"
        )
        pair.trouble = f"cannot be aligned ({pieces[0]} against {pieces[1]}); {remedy}"
    return pair
