"""Finds the step at which a resumed run took over from another, where no trainer has counted it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from easy_debug.analysis.matching.compared_run import chosen_attempt, counted_offset
from easy_debug.analysis.options import Options
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import STEP_COUNTER
from easy_debug.schema.roles import Role
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader

# What adding up the norms of other shards leaves, and how many times nearer than any other a step must be.
_SAME, _STANDS_OUT = 1e-6, 30


class Offset(NamedTuple):
    """Which of the baseline's steps the source's step 0 is, and what shows it."""

    steps: int
    reason: str = ""


class _Sizes(NamedTuple):
    """The norm of each of a step's weights, and of each of its inputs. Neither depends on the layout."""

    weights: dict[str, float]
    batch: dict[str, float]
    # How many updates its optimizer has counted.
    updates: int


def _norms(leaves: dict[str, list[Leaf]]) -> dict[str, float]:
    """Replicas count once."""
    distinct = {name: {leaf.signature: leaf for leaf in own}.values() for name, own in leaves.items()}
    return {name: math.hypot(*(leaf.stats.norm or 0 for leaf in own)) for name, own in distinct.items()}


def _sizes(run: Run, options: Options, rename: Callable[[str], str]) -> Iterator[tuple[int, _Sizes]]:
    reader = StepReader(run, run.steps, None, chosen_attempt(run, options))
    for step in run.steps:
        weights: dict[str, list[Leaf]] = {}
        batch: dict[str, list[Leaf]] = {}
        counters: list[Leaf] = []
        for record in (record for _, records in reader.read(step) for record in records if not record.is_eval):
            if record.role is Role.PARAM and not record.frozen:
                weights.setdefault(rename(record.name), []).extend(record.leaves)
            if record.role is Role.OPTIMIZER_STATE:
                counters += (leaf for leaf in record.leaves if leaf.path == STEP_COUNTER)
            for leaf in record.leaves if record.is_model_input else ():
                batch.setdefault(leaf.path, []).append(leaf)
        counts = (leaf.inline_value() if leaf.value else leaf.stats.norm or 0 for leaf in counters)
        yield step, _Sizes(_norms(weights), _norms(batch), round(max(counts, default=0)))


def _distance(a: dict[str, float], b: dict[str, float]) -> float:
    """Return the mean relative difference. A weight that starts at zero shows training soonest."""
    gaps = [abs(a[name] - b[name]) / (max(a[name], b[name]) or 1) for name in a.keys() & b.keys()]
    return sum(gaps) / len(gaps) if gaps else math.inf


def _standing_out(distances: dict[int, float]) -> int | None:
    (least, step), *others = sorted((distance, step) for step, distance in distances.items())
    return step if others and _STANDS_OUT * max(least, _SAME / _STANDS_OUT) < others[0][0] < math.inf else None


def _resumed_at(first: tuple[int, _Sizes], other: Iterator[tuple[int, _Sizes]]) -> Offset | None:
    """Take the first step of one run. Return None if it does not continue the other at a later step."""
    start, own = first
    weights, batches = {}, {}
    for step, sizes in other:
        weights[step], batches[step] = _distance(own.weights, sizes.weights), _distance(own.batch, sizes.batch)
        if step == start and weights[step] <= _SAME:
            # The weights may be a new job's because they were not restored.
            ahead = own.updates - sizes.updates
            return Offset(ahead, "by the optimizers' own counts") if ahead > 0 and batches[step] > _SAME else None
    found, reason = _standing_out(weights), "by their equal weights"
    if found is None and min(batches.values()) <= _SAME:
        found, reason = _standing_out(batches), "by their equal batches"
    return Offset(found - start, reason) if found is not None and found > start else None


def step_offset(source: Run, baseline: Run, options: Options) -> Offset:
    if options.step_offset is not None:
        return Offset(options.step_offset)
    if counted := counted_offset(source, baseline, options):
        return Offset(counted, "by the trainers' own counts")
    runs = source, baseline
    # A run that begins at a later step was told its number, or to record only from there.
    if not all(
        run.steps[:1] == [0] and any(index.events(OptimizerFacts) for index in run.indexes) for run in runs
    ):
        return Offset(0)
    of_source, of_baseline = _sizes(source, options, options.renamed), _sizes(baseline, options, str)
    source_start, baseline_start = next(of_source), next(of_baseline)
    if found := _resumed_at(source_start, itertools.chain([baseline_start], of_baseline)):
        return found
    found = _resumed_at(baseline_start, itertools.chain([source_start], of_source))
    return Offset(-found.steps, found.reason) if found else Offset(0)
