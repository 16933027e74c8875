"""Compares two values, or the files that hold them."""

from __future__ import annotations

import math
import os
from typing import Any

from easy_debug.analysis.engine.compare_rule import Comparison
from easy_debug.analysis.engine.pair_review import PairReview
from easy_debug.analysis.findings.evidence import Allowed, BeyondTolerance, InRow, Measured, Which
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching.columns import ColumnPair, comparable
from easy_debug.analysis.matching.pair import Pair, errors_of
from easy_debug.analysis.matching.trees import pair_trees
from easy_debug.analysis.measuring.measure_pair import run_task
from easy_debug.analysis.measuring.worst_cell import by_worst_cell
from easy_debug.analysis.options import Options
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.progress import progress
from easy_debug.base.text import some
from easy_debug.schema.layouts import describe_layout
from easy_debug.store.formats.detection import Contents, read_tree
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import CLASS_KEY


def _measure_cells(pair: ColumnPair) -> None:
    result, (source, baseline) = pair.results[0], (side.leaves()[0].value for side in pair.tasks[0].fits[0])
    if result.difference is not None and isinstance(source, Dense):
        as_a_whole = result.difference.error
        result.difference = by_worst_cell(result.difference, source.values(), baseline.values())
        pair.hides_cell = result.difference.error > 2 * as_a_whole


def _name_row(finding: Finding, pair: ColumnPair) -> None:
    difference = pair.results[0].difference
    assert difference is not None
    row = pair.rows[difference.worst[0] if difference.worst else 0]
    if pair.hides_cell:  # A pattern that was fitted to the whole column says nothing of that cell.
        finding.evidence = [
            part for part in finding.evidence if isinstance(part, (Measured, BeyondTolerance, Allowed))
        ]
    for part in finding.evidence:
        if isinstance(part, Measured) and part.index is not None:
            part.index = (row,)
    finding.evidence.append(InRow(row, {which: lines[row] for which, lines in zip(Which, pair.lines) if lines}))


def _measured(source: Any, baseline: Any, options: Options, outcome: Outcome) -> list[Pair]:
    pairs = pair_trees(source, baseline, options, outcome)
    measurable = [pair for pair in pairs if pair.tasks]
    with progress(
        "comparing", sum(math.prod(p.tasks[0].fits[0][0].shape) for p in measurable), " elements"
    ) as advance:
        for pair in measurable:
            pair.results = [run_task(task, advance) for task in pair.tasks]
            if isinstance(pair, ColumnPair):
                _measure_cells(pair)
            for side in pair.tasks[0].fits[0]:
                if isinstance(value := side.leaves()[0].value, Dense):
                    value.release()
    return pairs


def _is_class_name(pair: Pair) -> bool:
    return pair.leaf.rpartition(".")[2] == CLASS_KEY


def compare_trees(source: Any, baseline: Any, options: Options, noise: Any = None) -> Outcome:
    outcome = Outcome()
    comparison = Comparison(options, outcome)
    tally, review = comparison.tally, PairReview(comparison)
    pairs = _measured(source, baseline, options, outcome)
    errors = {} if noise is None else errors_of(_measured(noise, baseline, options, Outcome()))
    tally.judge.start_step(pairs)
    for pair in pairs:
        if pair.lacking is not None and _is_class_name(pair):
            tally.remark("an object on one side and a dict on the other", pair.leaf.rpartition(".")[0])
            outcome.note_inexact(pair.leaf)
            continue
        review.take(pair, errors.get((pair.site, pair.leaf)))
        if pair.tasks and 0 in pair.shape:
            tally.remark("empty on both sides", pair.place)
        layouts = [side.leaf.layout for task in pair.tasks for side in task.fits[0] if side.leaf.layout]
        if layouts:
            tally.remark(f"only this rank's {describe_layout(layouts[0])} was compared", pair.leaf)
    review.conclude()
    columns = {pair.leaf: pair for pair in pairs if isinstance(pair, ColumnPair) and pair.results}
    for finding in outcome.findings:
        if finding.leaf in columns:
            _name_row(finding, columns[finding.leaf])
    if tally.judge.drift.has_begun:
        outcome.cannot_judge("the error grows until it could hide a fault, so later values were not judged")
    for lacking in Which:
        if alone := [pair.leaf for pair in pairs if pair.lacking is lacking and not _is_class_name(pair)]:
            outcome.notes.append(f"only in the {lacking.other.noun}: {some(alone, 5)}")
    tally.finish()
    return outcome


def _take_in_others(paths: tuple[str, str], sides: list[Contents], options: Options) -> dict[str, str]:
    """Add the other files that two folders of shards both have. Return those that cannot be read, with the cause."""
    unread = {}
    both = [name for name in sides[0].others or () if name in (sides[1].others or ())]
    for name in both:
        try:
            trees = comparable(*(read_tree(os.path.join(path, name), options.allow_pickle) for path in paths))
        except EasyDebugError as error:
            unread[name] = str(error)
            trees = None, None
        for side, tree in zip(sides, trees):
            side.others = [other for other in side.others or () if other != name]
            side.value = (side.value if type(side.value) is dict else {"shards": side.value}) | {name: tree}
    return unread


def compare_files(source: str, baseline: str, noise: str | None, options: Options) -> Outcome:
    sides = [read_tree(path, options.allow_pickle) for path in (source, baseline)]
    unread = _take_in_others((source, baseline), sides, options)
    trees = comparable(*sides)
    third = comparable(read_tree(noise, options.allow_pickle), sides[1])[0] if noise else None
    outcome = compare_trees(trees[0], trees[1], options, third)
    outcome.sides, outcome.scope = (source, baseline), f"in {source} against {baseline}"
    for name, cause in unread.items():
        if options.wants(name) and not options.keys:
            outcome.cannot_judge(cause)
    for path, side in zip((source, baseline), sides):
        if side.others:
            outcome.warn(f"not compared, as they hold no shards: {some(side.others)} in {path}")
    if sides[0].caveat and sides[1].caveat:
        outcome.warn(sides[0].caveat)
    if not any(isinstance(tree, Dense) or tree not in ({}, [], ()) for tree in trees):
        outcome.compared = 0
    return outcome
