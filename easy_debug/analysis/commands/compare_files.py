"""Compares two values, or the files that hold them."""

from __future__ import annotations

import math
from typing import Any

from easy_debug.analysis.engine.compare_rule import Comparison
from easy_debug.analysis.engine.pair_review import PairReview
from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching.pair import Pair, errors_of
from easy_debug.analysis.matching.trees import pair_trees
from easy_debug.analysis.measuring.measure_pair import run_task
from easy_debug.analysis.options import Options
from easy_debug.base.progress import progress
from easy_debug.base.text import some
from easy_debug.schema.layouts import describe_layout
from easy_debug.store.formats.detection import read_tree
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import CLASS_KEY


def _measured(source: Any, baseline: Any, options: Options, outcome: Outcome) -> list[Pair]:
    pairs = pair_trees(source, baseline, options, outcome)
    measurable = [pair for pair in pairs if pair.tasks]
    with progress(
        "comparing", sum(math.prod(p.tasks[0].fits[0][0].shape) for p in measurable), " elements"
    ) as advance:
        for pair in measurable:
            pair.results = [run_task(task, advance) for task in pair.tasks]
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
        layouts = [side.leaf.layout for task in pair.tasks for side in task.fits[0] if side.leaf.layout]
        if layouts:
            tally.remark(f"only this rank's {describe_layout(layouts[0])} was compared", pair.leaf)
    review.conclude()
    if tally.judge.drifted:
        outcome.cannot_judge("the error grows until it could hide a fault, so later values were not judged")
    for lacking in Which:
        if alone := [pair.leaf for pair in pairs if pair.lacking is lacking and not _is_class_name(pair)]:
            outcome.notes.append(f"only in the {lacking.other.noun}: {some(alone, 5)}")
    tally.finish()
    return outcome


def compare_files(source: str, baseline: str, noise: str | None, options: Options) -> Outcome:
    trees = [read_tree(path, options.allow_pickle).value for path in (source, baseline)]
    outcome = compare_trees(trees[0], trees[1], options, noise and read_tree(noise, options.allow_pickle).value)
    if not any(isinstance(tree, Dense) or tree not in ({}, [], ()) for tree in trees):
        outcome.compared = 0
    return outcome
