"""Turns a measured difference into evidence: where it is worst, its pattern, and the ranks at fault."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

import numpy as np

from easy_debug.analysis.findings.evidence import JobNumber, Measured, Scaled
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.measuring.difference_shape import Survey
from easy_debug.analysis.measuring.measure_pair import Result
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly, Fit, Tile, Whole
from easy_debug.base.errors import EasyDebugError
from easy_debug.schema.layouts import FlatShard, MeshShard
from easy_debug.tensors.dense import blocks, norm
from easy_debug.tensors.difference import Difference, Values
from easy_debug.tensors.shards import shard_region

# Inspecting reads both values again, so only the first findings are.
INSPECTED = 12
# A factor this near a whole number is that number, in bfloat16 too.
_NEARLY_WHOLE = 5e-3
_HUGE = 1e30


def _global_index(worst: tuple[int, ...], whole: Assembly) -> tuple[int, ...]:
    """Translate an index in a shard to the whole tensor, where the shard says where it lies."""
    layout = whole.leaf.layout
    if worst and whole.tiles[0].pick:
        return assembly.place_in_leaf(whole, worst)[1]
    if not worst or not whole.is_single:
        return worst
    if isinstance(layout, FlatShard) and whole.shape != layout.shape:
        return tuple(map(int, np.unravel_index(layout.offset + worst[0], layout.shape)))
    if isinstance(layout, MeshShard) and whole.shape != layout.shape and layout.coordinate is not None:
        return tuple(int(along[at]) for along, at in zip(shard_region(layout), worst))
    return worst


def measured(difference: Difference, source: Assembly) -> Measured:
    return Measured(difference, _global_index(difference.worst, source) if source.shape else None)


def scaled(factor: float, job_numbers: Mapping[int, JobNumber]) -> Scaled:
    for ratio, is_inverse in ((factor, False), (1 / factor if factor else 0, True)):
        whole = round(ratio)
        if abs(ratio) > 0.9 and whole != 1 and abs(ratio - whole) < _NEARLY_WHOLE * abs(ratio):
            return Scaled(factor, whole, is_inverse, job_numbers.get(whole))
    return Scaled(factor)


def _tile_error(source: Whole, tile: Tile, baseline: Values) -> float:
    """Return the root mean square of a tile's difference from its place in the baseline."""
    distance, shape = 0.0, tuple(map(len, tile.region))
    for box in blocks(shape):
        cuts = [along[cut] for along, cut in zip(tile.region, box)]
        there = baseline.read(tuple(slice(cut.start, cut.stop) if isinstance(cut, range) else cut for cut in cuts))
        with np.errstate(all="ignore"):
            here = source.read_tile(tile, box) * float(tile.weight)
            gap = np.where((here == there) | ((here != here) & (there != there)), 0, here - there)
        distance = math.hypot(distance, norm(np.nan_to_num(gap, nan=_HUGE, posinf=_HUGE, neginf=_HUGE).ravel()))
    return distance / math.sqrt(math.prod(shape) or 1)


def wrong_ranks(source: Assembly, baseline: Values, allowed: float) -> list[int]:
    """Return the ranks whose own tiles are further from the baseline than their share of `allowed`."""
    if source.op:
        return source.ranks
    errors = [
        (_tile_error(Whole(source, variant), tile, baseline), copy.ranks)
        for tile in source.tiles
        for variant, copy in enumerate(tile.copies)
    ]
    limit = min(allowed / math.sqrt(math.prod(source.shape) or 1), 0.5 * max(error for error, _ in errors))
    return sorted({rank for error, ranks in errors if error > limit for rank in ranks}) or source.ranks


def _whole_ratio(a: float, b: float, job_numbers: Mapping[int, JobNumber]) -> Scaled | None:
    """Any two numbers are multiples of each other, so only a whole ratio says something."""
    if not isinstance(a, float) or not b or not math.isfinite(a / b):
        return None
    ratio = scaled(a / b, job_numbers)
    return None if ratio.whole is None else ratio


def inspect(
    finding: Finding, fit: Fit, result: Result, allowed: float, job_numbers: Mapping[int, JobNumber]
) -> None:
    """Add what the values show. `allowed` is the distance that rounding explains."""
    difference = result.difference
    if difference is None or difference.is_estimate or difference.pair is None:
        return
    if not all(isinstance(value, (int, float, complex)) for value in difference.pair):
        return
    source, baseline = (Whole(side, variant) for side, variant in zip(fit, result.variants))
    with contextlib.suppress(EasyDebugError, OverflowError):
        if len(fit[0].ranks) > 1 and (len(fit[0].tiles) > 1 or fit[0].variants > 1):
            finding.ranks = wrong_ranks(fit[0], baseline, allowed)
        if difference.size == 1:
            finding.evidence += filter(None, [_whole_ratio(*difference.pair, job_numbers)])
            return
        survey = Survey(source, baseline, difference)
        factor = survey.factor(allowed)
        finding.evidence += filter(None, [scaled(factor, job_numbers) if factor else survey.pattern(allowed)])
        finding.picture = survey.picture(fit[0])
