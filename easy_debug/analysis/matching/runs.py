"""Pairs the records of one step of two runs, whatever their layouts."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator

from easy_debug.analysis.findings.evidence import TypesDiffer, Which
from easy_debug.analysis.matching.beyond_shapes import BeyondShapes
from easy_debug.analysis.matching.experts import Mixture, find_mixtures, number_globally, routers_differ
from easy_debug.analysis.matching.layout_choice import Fitter
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import (
    BothLeaves,
    Gathered,
    PlacedLeaf,
    Side,
    Sides,
    dumps_as_micro_batches,
    fold_stages,
    gather,
    leaves_by_path,
    renumber_skips,
    tied_names,
)
from easy_debug.analysis.matching.step_tokens import StepTokens
from easy_debug.analysis.matching.supplements import Supplements
from easy_debug.analysis.measuring.measure_pair import Task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.timeline.order import merge_orders, order_of
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.layouts import FlatShard, MeshShard, Partial, Replicated, Shard
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord

BothRecords = tuple[Gathered, Gathered]
_MODEL_INPUT = Site(Role.INPUT, "")


def _form(placed: PlacedLeaf) -> tuple[tuple[int, ...], Hashable]:
    """Return a leaf's shape, and how it is cut from the whole."""
    layout = placed.stored.record.layout_of(placed.leaf)
    cut: Hashable = None
    if isinstance(layout, MeshShard):
        cut = layout.placements, layout.mesh
    elif isinstance(layout, FlatShard):
        cut = FlatShard, layout.offset
    elif isinstance(layout, Shard):
        cut = Shard, layout.dim
    elif isinstance(layout, Partial):
        cut = Partial, layout.op
    return placed.leaf.shape, cut


def _one_sided(step: int, site: Site, path: str, lacking: Which, present: list[PlacedLeaf]) -> Pair:
    pair = Pair.of(step, site, path, present[0].stored, ranks=[placed.rank for placed in present])
    pair.lacking = lacking
    return pair


def _whole_record_pair(step: int, site: Site, both: BothRecords) -> Pair | None:
    """Return the pair that stands for a record which one side lacks, or could not record."""
    records = [stored for side in both for _, stored in side]
    if gaps := [stored for stored in records if stored.record.gap is not None]:
        pair = Pair.of(step, site, "", gaps[0], ranks=[stored.rank for _, stored in both[Which.SOURCE]])
        pair.trouble = f"not recorded: {gaps[0].record.gap}"
        return pair
    if all(both):
        return None
    pair = Pair.of(step, site, "", records[0], ranks=[stored.rank for stored in records])
    pair.lacking = Which.SOURCE if both[Which.BASELINE] else Which.BASELINE
    pair.is_zero = all(leaf.stats.norm == 0 for stored in records for leaf in stored.leaves)
    return pair


def _holds(side: Side, rank: int, name: str) -> bool:
    """Whether an optimizer of that rank holds the parameter."""
    indexes = [stored.origin for stored in itertools.islice(side.by_rank.get(rank, {}).values(), 1)]
    return any(
        name in group for index in indexes for facts in index.events(OptimizerFacts) for group in facts.groups
    )


def _are_cut_apart(
    site: Site, sides: Sides, source: dict[int, StoredRecord], baseline: dict[int, StoredRecord]
) -> bool:
    """Whether the sides deal a tensor out to their ranks in other ways, as ZeRO does and DDP does not."""
    if not (site.role.traits.of_parameter and source and baseline):
        return False
    cuts = [
        {
            rank: {leaf.layout for leaf in stored.leaves if isinstance(leaf.layout, FlatShard)}
            for rank, stored in side.items()
        }
        for side in (source, baseline)
    ]
    if cuts[0] == cuts[1]:
        return False
    lacking = [
        (side, rank) for side, own, other in zip(sides, cuts, cuts[::-1]) for rank in other.keys() - own.keys()
    ]
    is_shared_out = site.role is Role.OPTIMIZER_STATE and not any(
        _holds(side, rank, site.name) for side, rank in lacking
    )
    return is_shared_out or any(any(side.values()) for side in cuts)


def _by_presence(source: dict[int, StoredRecord], baseline: dict[int, StoredRecord]) -> list[BothRecords]:
    """Return the records of the ranks that only one side has them on, and of those that both do."""
    shared = [rank for rank in source if rank in baseline]
    groups: list[BothRecords] = [
        ([(0, source[rank]) for rank in shared], [(0, baseline[rank]) for rank in shared])
    ]
    if len(source) + len(baseline) > 2 * len(shared):
        only_baseline = [(0, stored) for rank, stored in baseline.items() if rank not in source]
        only_source = [(0, stored) for rank, stored in source.items() if rank not in baseline]
        groups = [([], only_baseline), (only_source, []), *groups]
    return list(filter(any, groups))


def _lost_moments(step: int, site: Site, sides: Sides, both: BothRecords) -> Iterator[Pair]:
    """One replica's moments make a whole, so another that has lost its own would not show."""
    for which, records in zip(Which, both):
        ranks = {stored.rank for _, stored in records}
        if ranks and both[which.other] and isinstance(records[0][1].record.layout, Replicated):
            side = sides[which]
            if not side.is_partial and (
                lost := [r for r in side.by_rank.keys() - ranks if _holds(side, r, site.name)]
            ):
                pair = Pair.of(step, site, "", both[which.other][0][1], ranks=lost)
                pair.lacking = which
                yield pair


class Aligner:
    """Pairs rank with rank where the layouts are alike, and whole with whole where they are not."""

    def __init__(self, options: Options):
        self.options = options
        self.alike = True
        self.fitter = Fitter(options)
        self._supplements: Supplements
        self.beyond: BeyondShapes
        self._mixtures: list[Mixture] | None = None

    def pairs(self, step: int, source: Side, baseline: Side) -> list[Pair]:
        sides = (source, baseline)
        is_split = dumps_as_micro_batches(sides)
        if source.by_rank and baseline.by_rank:
            shared = source.by_rank.keys() & baseline.by_rank.keys()
            is_same_outline = all(
                source.topology.outlines.get(r) == baseline.topology.outlines.get(r) for r in shared
            )
            # A job that stopped in this step has fewer micro-batches for that reason alone.
            has_stopped = source.is_partial or baseline.is_partial
            self.alike = (
                source.world_size == baseline.world_size and not is_split and (is_same_outline or has_stopped)
            )
        if not is_split:
            renumber_skips(sides)
        mixtures = self._mixtures_of(sides)
        tokens = StepTokens(
            sides, self.alike, is_forced=bool(baseline.translation) or routers_differ(mixtures, sides)
        )
        self.alike = self.alike and not tokens.by_token
        self.beyond = BeyondShapes(step, sides, tokens, mixtures, self.fitter)
        self.fitter.start_step(is_batch_ordered=tokens.is_all_by_token)
        self._supplements = Supplements(sides, self.alike)
        pairs = list(self._rank_by_rank(step, sides) if self.alike else self._whole_by_whole(step, sides))
        for pair in pairs:
            pair.sides = sides
            self.beyond.finish(pair)
            pair.left_out = pair.left_out or self._supplements.why_left_out(pair)
        return pairs

    def _mixtures_of(self, sides: Sides) -> list[Mixture]:
        if self._mixtures is None and all(side.by_rank for side in sides):
            self._mixtures = find_mixtures(sides)
        for mixture, (side, other) in itertools.product(self._mixtures or (), (sides, sides[::-1])):
            if not self.alike and number_globally(mixture, side, other):
                self.fitter.note(
                    "inferred: each rank numbers its own experts from 0; they have the router's numbers here"
                )
        return self._mixtures or []

    def _leaves(self, site: Site, both: BothRecords) -> Iterator[tuple[str, BothLeaves]]:
        by_path = leaves_by_path(both, self.options.renamed)
        return ((path, leaves) for path, leaves in by_path.items() if self.options.wants(site.name, path))

    def _wants(self, site: Site, both: BothRecords) -> bool:
        # Checkpointing on one side only is no difference.
        if not any(both) or (site.role is Role.RECOMPUTE and not all(both)):
            return False
        if self._supplements.is_needless(site):
            return False
        if not self.options.filters_names:
            return True
        paths = [leaf.path for side in both for _, stored in side for leaf in stored.leaves]
        return any(self.options.wants(site.name, path) for path in paths or [""])

    def _rank_by_rank(self, step: int, sides: Sides) -> Iterator[Pair]:
        # Each side may see other stages, if it lacks ranks.
        stages = sides[0].topology.stages | sides[1].topology.stages
        ranks_of: dict[int, list[int]] = {}
        for rank in sorted(sides[0].by_rank.keys() | sides[1].by_rank.keys()):
            ranks_of.setdefault(stages.get(rank, 0), []).append(rank)
        for stage, site in merge_orders(order_of(side.by_rank, stages) for side in sides[::-1]):
            source, baseline = (
                {
                    rank: side.by_rank[rank][site]
                    for rank in ranks_of.get(stage, ())
                    if site in side.by_rank.get(rank, ())
                }
                for side in sides
            )
            if _are_cut_apart(site, sides, source, baseline):
                whole = [(0, stored) for stored in source.values()], [(0, stored) for stored in baseline.values()]
                yield from self._fitted(step, site, sides, whole) if self._wants(site, whole) else ()
                continue
            for both in _by_presence(source, baseline):
                if not self._wants(site, both):
                    continue
                if pair := _whole_record_pair(step, site, both):
                    yield pair
                    continue
                for path, leaves in self._leaves(site, both):
                    yield from self._direct(step, site, path, sides, leaves)

    def _direct(self, step: int, site: Site, path: str, sides: Sides, leaves: BothLeaves) -> Iterator[Pair]:
        a, b = ({placed.rank: placed for placed in side} for side in leaves)
        for lacking, own, other in ((Which.SOURCE, a, b), (Which.BASELINE, b, a)) if a.keys() != b.keys() else ():
            if alone := sorted(other.keys() - own.keys()):
                yield _one_sided(step, site, path, lacking, [other[rank] for rank in alone])
        ranks = sorted(a.keys() & b.keys())
        # The same ranks may still have cut this leaf in another way.
        if len(ranks) > 1 and any(recut := [_form(a[rank]) != _form(b[rank]) for rank in ranks]):
            pair = self.fitter.pair(step, site, path, sides, leaves)
            if pair.tasks and all(recut):
                yield pair
                return
        if misshapen := [rank for rank in ranks if a[rank].leaf.shape != b[rank].leaf.shape]:
            first = misshapen[0]
            pair = Pair.of(step, site, path, a[first].stored, ranks=misshapen)
            pair.shapes = TypesDiffer(a[first].leaf.type_name, b[first].leaf.type_name)
            yield pair
        if comparable := [rank for rank in ranks if a[rank].leaf.shape == b[rank].leaf.shape]:
            pair = Pair.of(step, site, path, a[ranks[0]].stored, b[ranks[0]].stored, ranks=comparable)
            pair.tasks = self._tasks(pair, [(a[rank], b[rank]) for rank in comparable])
            self.beyond.name_tokens(pair, leaves)
            yield pair

    def _tasks(self, pair: Pair, leaves: list[tuple[PlacedLeaf, PlacedLeaf]]) -> list[Task]:
        """Ranks that hold the same bits on both sides share a task."""
        tasks: dict[Hashable, Task] = {}
        for a, b in leaves:
            signature = a.leaf.signature
            # A shard's finding gives an index in the whole, which is another on each rank.
            is_own = signature[1] is None or (isinstance(a.leaf.layout, MeshShard) and a.leaf.layout.coordinate)
            key = a.rank if is_own else (signature, b.leaf.signature)
            if key in tasks:
                tasks[key].fits[0][Which.SOURCE].tiles[0].copies[0].ranks.append(a.rank)
            elif fit := self.beyond.without_padding.fit(pair, a, b):
                tasks[key] = Task([fit], self.options.bounds)
            else:
                source, baseline = (
                    assembly.single(placed.stored.stored(placed.leaf), a.rank) for placed in (a, b)
                )
                tasks[key] = Task([(source, baseline)], self.options.bounds)
        return list(tasks.values())

    def _whole_by_whole(self, step: int, sides: Sides) -> Iterator[Pair]:
        aliases = tied_names(sides)
        (a, a_order), (b, b_order) = (gather(side, aliases) for side in sides)
        fold_stages(a, sides[0], b)
        fold_stages(b, sides[1], a)
        _note_batch_sizes(sides[0], a)
        _note_batch_sizes(sides[1], b)
        # The side with fewer stages knows best how they follow each other.
        source_stages, baseline_stages = (len(set(side.topology.stages.values())) for side in sides)
        orders = (a_order, b_order) if source_stages < baseline_stages else (b_order, a_order)
        for site in merge_orders([*orders, b, a]):
            both = (a.get(site, []), b.get(site, []))
            if site.role is Role.RNG and not all(stored.record.incidental for side in both for _, stored in side):
                self._note_generators(sides)
            elif site.role is not Role.RNG and self._wants(site, both):
                yield from _lost_moments(step, site, sides, both) if site.role is Role.OPTIMIZER_STATE else ()
                yield from self.beyond.around(site, self._fitted(step, site, sides, both))
            else:  # Whatever the filters admit is compared only for the tokens that pair.
                yield from self.beyond.around(site, iter(()))

    def _note_generators(self, sides: Sides) -> None:
        if not self.beyond.tokens.by_token or any(side.facts.draws for side in sides):
            self.fitter.note("generator states were not compared: that takes the same layout on both sides")

    def _fitted(self, step: int, site: Site, sides: Sides, both: BothRecords) -> Iterator[Pair]:
        if pair := _whole_record_pair(step, site, both):
            yield pair
            return
        for path, leaves in self._leaves(site, both):
            if all(leaves):
                yield self.beyond.pair(site, path, leaves)
            else:
                lacking = Which.SOURCE if leaves[Which.BASELINE] else Which.BASELINE
                yield _one_sided(step, site, path, lacking, leaves[lacking.other])


def _note_batch_sizes(side: Side, gathered: dict[Site, Gathered]) -> None:
    for micro, stored in gathered.get(_MODEL_INPUT, ()):
        if sizes := [leaf.shape[0] for leaf in stored.leaves if leaf.shape]:
            side.rows[side.cell(stored.rank, micro)] = sizes[0]
