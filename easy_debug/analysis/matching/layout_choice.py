"""Picks the ways in which a leaf's pieces on two sides may fit each other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from easy_debug.analysis.findings.evidence import SiblingsAgree, TypesDiffer, Which
from easy_debug.analysis.matching.padded_shards import PaddedShards
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.sibling_blocks import siblings_agree
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, PlacedLeaf, Side, Sides
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly, Fit
from easy_debug.analysis.resharding.recipes import BatchOrder, Cell, CommonOrder, How, Piece, Recipe, recipes
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import tensor_type
from easy_debug.schema.events import LossScale
from easy_debug.schema.layouts import Layout, Local, within
from easy_debug.schema.record import Site
from easy_debug.schema.roles import PASS_ROLES, Role
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes

BothRecipes = tuple[Recipe, Recipe]
# What each cell weighs in a mean, on both sides.
Weights = tuple[dict[Cell, int], dict[Cell, int]]
_Trial = tuple[Fit, BothRecipes]
_BOTH = tuple(Which)
_CUT_AS_PARAMETER = (Role.GRAD, Role.OPTIMIZER_STATE, Role.RESULT)
# What a mean over the batch or a loss scaler multiplies.
_SCALED_WITH_LOSS = (Role.GRAD_OUTPUT, Role.LOCAL_GRAD)


def _row_bytes(whole: Assembly) -> list[bytes]:
    values = assembly.load_dense(whole.leaves()[0]).values()
    return [row.tobytes() for row in values.reshape(len(values), -1)]


def _matched_rows(split: Recipe, other: Recipe) -> dict[Cell, np.ndarray] | None:
    """Find each row of one side's batch in the other's."""
    has_groups = any(len(group) > 1 for recipe in (split, other) for group in recipe.groups)
    if not split.splits_batch or split.outer.dim or (has_groups and split.inner.how is not How.SAME):
        return None
    try:
        positions: dict[bytes, list[int]] = {}
        for position, row in enumerate(row for group in other.groups for row in _row_bytes(group[0])):
            positions.setdefault(row, []).append(position)
        return {
            cell: np.array([positions[row].pop(0) for row in _row_bytes(group[0])], np.int64)
            for cell, group in zip(split.cells, split.groups)
        }
    except (EasyDebugError, KeyError, IndexError, ValueError, TypeError):
        return None


def _orders_to_try(fits: list[BothRecipes]) -> list[tuple[BothRecipes, tuple[BatchOrder, BatchOrder]]]:
    plain = CommonOrder.BY_RANK
    trials: list[tuple[BothRecipes, tuple[BatchOrder, BatchOrder]]] = []
    for fit in fits:
        a, b = (list(CommonOrder) if recipe.splits_batch else [plain] for recipe in fit)
        trials += [(fit, orders) for orders in itertools.product(a, b)]
    source, baseline = fits[0]
    if rows := _matched_rows(source, baseline):
        trials.append((fits[0], (rows, plain)))
    elif rows := _matched_rows(baseline, source):
        trials.append((fits[0], (plain, rows)))
    return trials


def _built(fit: BothRecipes, sides: Sides, weights: Weights) -> Fit:
    shape = tuple(map(min, fit[0].shape, fit[1].shape))
    source, baseline = (recipe.build(side.order, rows) for recipe, side, rows in zip(fit, sides, weights))
    return assembly.cropped(source, shape), assembly.cropped(baseline, shape)


def _scaled(fit: Fit, scale: float) -> Fit:
    return fit if scale == 1 else (assembly.as_terms([fit[0]], [scale]), fit[1])


def _is_weighted(fit: BothRecipes) -> bool:
    return any(recipe.outer.how is How.WEIGHTED_MEAN for recipe in fit)


def _loss_scale(stored: StoredRecord) -> float:
    scales = [event.scale for event in stored.origin.events(LossScale) if event.step <= stored.record.step]
    return (scales[-1] if scales else None) or 1.0


def _loss_factors(side: Side) -> set[float]:
    """Return what a mean loss on each part of the batch and a loss scaler may have multiplied the gradients by."""
    shares = side.topology.share_count if side.topology.shares else side.world_size
    micro_batches = side.topology.micro_batches
    scales = set(map(_loss_scale, side.one_record_a_rank()))
    return {parts * scale for parts in (shares, shares * micro_batches, 1, micro_batches) for scale in scales}


def _loss_ratios(sides: Sides) -> list[float]:
    source, baseline = map(_loss_factors, sides)
    return sorted({b / a for a in source for b in baseline}, key=lambda scale: abs(math.log(scale)))


def _among_peers(layout: Layout, side: Side, rank: int) -> Layout:
    """A layout from the command line holds among the ranks that share a stage and a part of the batch."""
    place = side.stage(rank), side.cell(rank, 0)
    peers = [other for other in sorted(side.by_rank) if (side.stage(other), side.cell(other, 0)) == place]
    return within(layout, ",".join(map(str, peers))) if len(peers) > 1 else layout


def _noise(leaves: BothLeaves) -> float:
    return max(dtypes.noise(side[0].leaf.dtype) for side in leaves)


def _is_varied(leaves: BothLeaves) -> bool:
    """Whether the pieces differ among themselves, and so can show how they fit."""
    return len({placed.leaf.signature for side in leaves for placed in side}) > 2


def _has_false_replicas(built: Fit, fit: BothRecipes) -> bool:
    """Pieces that differ among themselves on both sides are no replicas, though some of them may pair well."""
    if min(side.variants for side in built) > 1:
        return True
    return any(
        side.variants > 1 and len(own.groups) > 1 and own.outer.how is How.SAME and other.outer.how is not How.SAME
        for side, own, other in zip(built, fit, fit[::-1])
    )


def _say_why_unaligned(pair: Pair, sides: Sides, leaves: BothLeaves, options: list[list[Recipe]]) -> None:
    is_partial = any(side.is_partial for side in sides)
    if not is_partial and all(ways and all(recipe.is_certain for recipe in ways) for ways in options):
        source, baseline = (tensor_type(side[0].leaf.dtype, ways[0].shape) for side, ways in zip(leaves, options))
        pair.shapes = TypesDiffer(source, baseline)
        return
    source, baseline = (f"{len(side)} x {side[0].leaf.type_name}" for side in leaves)
    remedy = "ranks are absent" if is_partial else "say how with --layout, or --exclude it"
    pair.trouble = f"cannot be aligned ({source} against {baseline}); {remedy}"


class Fitter:
    """Keeps what earlier steps showed of the layouts, so that a later fault cannot pass as another layout."""

    def __init__(self, options: Options):
        self.options = options
        self.notes: dict[str, None] = {}
        self.padded = PaddedShards()
        self._chosen: dict[tuple[Site, str], Hashable] = {}
        # Dumps on which a side's ranks have agreed.
        self._replicated: set[tuple[Which, Site, str]] = set()
        # Parameters whose shards have shown how they fit.
        self._telling: set[str] = set()
        # Of this step.
        self._gradient_scale: float | None = None
        self._is_batch_ordered = False

    def start_step(self, is_batch_ordered: bool = False) -> None:
        self._gradient_scale, self._is_batch_ordered = None, is_batch_ordered

    def note(self, text: str) -> None:
        self.notes[text] = None

    def remember(self, pair: Pair, fit: int) -> BothRecipes:
        """Note the fit that held, and return it."""
        source, baseline = pair.recipes[fit]
        self._chosen[pair.site, pair.leaf] = (source.name, baseline.name)
        return source, baseline

    def _recipes(
        self, site: Site, path: str, which: Which, side: Side, leaves: list[PlacedLeaf], is_replicated: bool
    ) -> list[Recipe]:
        forced = None if site.role.traits.is_term else self.options.layout(site.name, path)
        has_many_ranks = len({placed.rank for placed in leaves}) > 1
        pieces = []
        for micro, stored, leaf in leaves:
            rank = stored.rank
            layout = (
                _among_peers(forced, side, rank) if forced and has_many_ranks else stored.record.layout_of(leaf)
            )
            if site.role.traits.of_parameter and leaf.shape == ():
                layout = None  # A step counter is not cut as its parameter is.
            pieces.append(Piece(stored.stored(leaf), rank, side.cell(rank, micro), side.stage(rank), layout))
        is_replicated = is_replicated or (which, site, path) in self._replicated
        ways = recipes(pieces, site.role, f"{site.name}.{path}", is_replicated)
        is_known_dump = site.role is Role.DUMP and (site, path) in self._chosen
        ranks_agree = has_many_ranks and len({placed.leaf.signature for placed in leaves}) == 1
        if is_known_dump and ranks_agree and leaves[0].leaf.stats.norm:
            self._replicated.add((which, site, path))
        return ways

    def ways(self, site: Site, path: str, which: Which, side: Side, leaves: list[PlacedLeaf]) -> list[Recipe]:
        """Return the ways to join some of one side's pieces."""
        return self._recipes(site, path, which, side, leaves, len(leaves) > 1 and siblings_agree(side, site, path))

    def likeliness(self, site: Site, path: str) -> Callable[[BothRecipes], tuple[bool, int]]:
        """Return what sorts fits. The smallest claim comes first: replicas on both sides are not two concatenations."""
        chosen = self._chosen.get((site, path))
        return lambda fit: ((fit[0].name, fit[1].name) != chosen, sum(bool(recipe.guesses) for recipe in fit))

    def _is_local(self, site: Site, path: str, leaves: BothLeaves) -> bool:
        layouts = [self.options.layout(site.name, path)]
        if site.role in (Role.BUFFER, Role.RESULT):
            layouts += [placed.stored.record.layout_of(placed.leaf) for side in leaves for placed in side]
        return any(isinstance(layout, Local) for layout in layouts)

    def _likeliest_first(self, site: Site, path: str, fits: list[BothRecipes]) -> list[BothRecipes]:
        if site.role in _CUT_AS_PARAMETER and site.name in self._telling:
            of_parameter = self._chosen.get((site._replace(role=Role.PARAM, call=0), ""))
            fits = [(a, b) for a, b in fits if (a.name, b.name) == of_parameter] or fits
        fits = sorted(fits, key=self.likeliness(site, path))
        if any(recipe.splits_batch for fit in fits for recipe in fit):
            return [(a, b) for a, b in fits if not (a.outer.dim and a.outer == b.outer)] or fits
        return fits

    def pair(
        self, step: int, site: Site, path: str, sides: Sides, leaves: BothLeaves, weights: Sequence[Weights] = ()
    ) -> Pair:
        pair = Pair.between(step, site, path, leaves)
        if self._is_local(site, path, leaves):
            pair.skipped = "local to each rank, so not compared across layouts"
            return pair
        by_siblings = [len(own) > 1 and siblings_agree(side, site, path) for side, own in zip(sides, leaves)]
        options = [self._recipes(site, path, *each) for each in zip(_BOTH, sides, leaves, by_siblings)]
        fits = [(a, b) for a in options[0] for b in options[1] if a.shape == b.shape]
        fits = self._likeliest_first(site, path, fits or self.padded.fits(site, *options))
        if site.role is Role.PARAM and _is_varied(leaves):
            self._telling.add(site.name)
        if not fits:
            _say_why_unaligned(pair, sides, leaves, options)
            return pair
        is_whole = fits[0][0].shape == fits[0][1].shape
        if not self._is_batch_ordered and is_whole and any(r.splits_batch for r in fits[0]) and _is_varied(leaves):
            self._settle_batch_order(sides, fits, _noise(leaves))
        if by_siblings[Which.SOURCE]:
            pair.evidence.append(SiblingsAgree())
        rows = sides[0].rows, sides[1].rows
        weighted = [(fit, each) for fit in fits for each in ((weights or [rows]) if _is_weighted(fit) else [rows])]
        self.set_fits(pair, sides, leaves, [(_built(fit, sides, each), fit) for fit, each in weighted])
        if not is_whole and not all(
            stored.has_value for side in pair.tasks[0].fits[0] for stored in side.leaves()
        ):
            pair.uncertain = "its fingerprints cover the padding of its shards; record it with --level tensor"
        return pair

    def set_fits(self, pair: Pair, sides: Sides, leaves: BothLeaves, fits: list[_Trial]) -> None:
        """Give a pair its task. Each fit is tried with the factors that may lie between the sides' losses."""
        site, noise, built = pair.site, _noise(leaves), [fit for fit, _ in fits]
        scales = self._gradient_scales(sides, built, noise) if site.role in _SCALED_WITH_LOSS else [1.0]
        if site.role is Role.LOSS and dtypes.noise(leaves[0][0].leaf.dtype) and math.prod(built[0][0].shape) == 1:
            scales = _loss_ratios(sides)
        trials = [(_scaled(fit, scale), both) for fit, both in fits for scale in scales]
        if len(trials) > 1:
            trials = [trial for trial in trials if not _has_false_replicas(*trial)] or trials
        pair.tasks = [Task([built for built, _ in trials], self.options.bounds, noise)]
        pair.recipes = [fit for _, fit in trials]
        if any(side.is_partial for side in sides) and (site.role in PASS_ROLES or site.role.traits.freeform):
            pair.uncertain = "ranks that may hold parts of it are absent"

    def _settle_batch_order(self, sides: Sides, fits: list[BothRecipes], noise: float) -> None:
        """Decide once a step how the batch was split, by the first tensor that can show it."""
        self._is_batch_ordered = True
        trials = _orders_to_try(fits)
        built = [(fit[0].build(a, sides[0].rows), fit[1].build(b, sides[1].rows)) for fit, (a, b) in trials]
        result = run_task(Task(built, None, noise))
        difference = result.difference
        # Data that differs fits no order, and the least bad one would only mislead.
        if difference is None:
            is_other_data = True
        elif difference.is_estimate:
            is_other_data = difference.outside > 0
        else:
            is_other_data = difference.discrete and difference.unequal > 0
        fit, orders = trials[0 if is_other_data else result.fit]
        for which, recipe, order in zip(Which, fit, orders):
            sides[which].order = order
            if recipe.splits_batch:
                how = order.value if isinstance(order, CommonOrder) else "with its rows in another order"
                self.note(f"inferred: the {which.noun}'s batch is split along dim {recipe.outer.dim}, {how}")

    def _gradient_scales(self, sides: Sides, fits: list[Fit], noise: float) -> list[float]:
        """Return the factors to try between the sides' losses. The first tensor that can tell settles it for the step."""
        if self._gradient_scale is not None:
            return [self._gradient_scale]
        scales = _loss_ratios(sides)
        if math.prod(fits[0][0].shape) <= 1:
            return scales
        trials = [(fit, scale) for fit in fits for scale in scales]
        result = run_task(Task([_scaled(fit, scale) for fit, scale in trials], None, noise))
        if result.difference is None or not result.difference.norm:
            return scales
        scale = self._gradient_scale = trials[result.fit][1]
        if scale != 1:
            self.note(
                f"inferred: the source's grad_output is {1 / scale:g}x the baseline's, as its loss is scaled"
            )
        return [scale]
