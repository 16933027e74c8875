"""Pairs the records of one step of two runs, whatever their layouts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from easy_debug.analysis.matching.fitter import Fitter, declared_layout
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.side import (
    Held,
    Side,
    dumps_as_micro_batches,
    fold_stages,
    gather,
    renumber_skips,
    tied_names,
)
from easy_debug.analysis.measuring.tasks import Task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import entry_shape
from easy_debug.analysis.timeline.order import Key, merge_orders
from easy_debug.store.runs.recorded import Record
from easy_debug.tensors.leaves import Entry, entry_type, signature


class Aligner:
    """Pairs rank with rank where the layouts are alike, and whole with whole where they are not."""

    def __init__(self, options: Options):
        self.options = options
        self.alike = True
        self.fitter = Fitter(options)

    def pairs(self, step: int, source: Side, baseline: Side) -> list[Pair]:
        sides = (source, baseline)
        both = source.by_rank.keys() & baseline.by_rank.keys()
        outlines = [[side.topology.outline.get(rank) for rank in sorted(both)] for side in sides]
        stopped = any(side.partial for side in sides) and source.world_size == baseline.world_size
        split = dumps_as_micro_batches(sides)
        if source.by_rank and baseline.by_rank:
            self.alike = (
                source.world_size == baseline.world_size and not split and (outlines[0] == outlines[1] or stopped)
            )
        if not split:
            renumber_skips(sides)
        self.fitter.start_step()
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
        # Each side may see other stages, if it lacks ranks.
        for stage, key in merge_orders(side.in_order(stages) for side in sides[::-1]):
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
            pair = self.fitter.pair(step, key, path, sides, leaves)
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
        aliases = tied_names(sides)
        (a, a_order), (b, b_order) = (gather(side, aliases) for side in sides)
        fold_stages(a, sides[0].topology.stages, b)
        fold_stages(b, sides[1].topology.stages, a)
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
                self.fitter.notes[
                    "generator states were not compared: that takes the same layout on both sides"
                ] = None
            elif any(helds) and self._wants(key, helds):
                if pair := self._is_whole_record(step, key, helds):
                    yield pair
                    continue
                for path, leaves in self._leaves(key, helds):
                    if all(leaves):
                        yield self.fitter.pair(step, key, path, sides, leaves)
                    else:
                        found = leaves[0] or leaves[1]
                        ranks = [record.rank for _, record, _ in found]
                        yield Pair.of(step, key, path, found[0][1], lacking=int(not leaves[1]), ranks=ranks)


def _form(record: Record, entry: Entry) -> tuple[Any, ...]:
    layout = declared_layout(record, entry) or {}
    known = layout.get("kind") in ("dtensor", "flat", "shard", "partial")
    return entry_shape(entry), known and [layout.get(key) for key in ("placements", "mesh", "offset", "dim", "op")]
