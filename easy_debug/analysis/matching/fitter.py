"""Picks the ways in which a leaf's pieces on two sides may fit each other."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.side import Side
from easy_debug.analysis.measuring.tasks import Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import BATCH_ORDERS, Cell, Piece, Recipe, recipes
from easy_debug.analysis.timeline.order import PASSES, Key
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import tensor_type
from easy_debug.store.runs.recorded import Record
from easy_debug.tensors import dtypes
from easy_debug.tensors.leaves import Entry, entry_type, signature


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


class Fitter:
    """Keeps what earlier steps showed of the layouts, so that a later fault cannot pass as another layout."""

    def __init__(self, options: Options):
        self.options = options
        self.notes: dict[str, None] = {}
        self._chosen: dict[Any, Any] = {}
        self._replicas: set[Any] = set()
        # Parameters whose shards differ from each other, and so show how they fit.
        self._telling: set[str] = set()
        self._scale: float | None = None
        self._ordered = False

    def start_step(self) -> None:
        self._scale, self._ordered = None, False

    def _recipes(self, key: Key, path: str, side: Side, which: int, found: list[Any]) -> list[Recipe]:
        forced = self.options.layout(key.name, path)
        several = len({record.rank for _, record, _ in found}) > 1
        pieces = [
            Piece(
                record.stored(entry),
                record.rank,
                side.cell(record.rank, micro),
                side.topology.stages.get(record.rank, 0),
                _within(forced, side, record.rank) if forced and several else declared_layout(record, entry),
            )
            for micro, record, entry in found
        ]
        slot = (which, key, path)
        options = recipes(pieces, key.phase, f"{key.name}.{path}", slot in self._replicas)
        if several and found[0][2].get("stats", {}).get("norm") and len({signature(e) for *_, e in found}) == 1:
            self._replicas.update([slot] if key.phase == "dump" and self._chosen.get((key, path)) else [])
        return options

    def pair(self, step: int, key: Key, path: str, sides: tuple[Side, Side], leaves: list[Any]) -> Pair:
        pair = Pair.of(step, key, path, leaves[0][0][1], leaves[1][0][1], ranks=[r.rank for _, r, _ in leaves[0]])
        own = [
            self.options.layout(key.name, path),
            *(declared_layout(*found[0][1:]) for found in leaves if key.phase == "buffer"),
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
        tried = list(zip(built, [fit for fit in fits for _ in scales]))
        # Pieces that differ among themselves on both sides are no replicas, though some of them pair well.
        tried = [its for its in tried if min(side.variants for side in its[0]) == 1] or tried
        pair.tasks = [Task([sides for sides, _ in tried], self.options.bounds, noise)]
        pair.recipes = [fit for _, fit in tried]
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


def declared_layout(record: Record, entry: Entry) -> Any:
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
