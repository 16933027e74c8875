"""All that one run can show. `check` asks every detector, and `compare --across-ranks` the first."""

from __future__ import annotations

import contextlib
import gc
import math
from collections.abc import Iterator
from typing import Any

from easy_debug.analysis.findings import charts
from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.analysis.matching.ranks import Replicas
from easy_debug.analysis.measuring.executors import mapper
from easy_debug.analysis.options import Options
from easy_debug.analysis.rules import hang as hangs
from easy_debug.analysis.rules.duplicate_batch import Sameness
from easy_debug.analysis.rules.non_finite import Nonfinite
from easy_debug.analysis.rules.recompute_mismatch import Recompute
from easy_debug.analysis.rules.wrong_collective_result import Reductions
from easy_debug.analysis.timeline import completeness as health
from easy_debug.base.progress import progress
from easy_debug.base.selection import Selection, name_numbers, name_ranks, selects
from easy_debug.base.text import count
from easy_debug.store.runs.run import Run, StepReader
from easy_debug.store.sources import is_remote


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Parsing makes millions of containers and no cycles, and the collector would double its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _nan_before_its_effects(found: list[tuple[tuple[Any, ...], Finding]]) -> None:
    """Replicas that come apart in the step of a NaN's birth usually do so through it."""
    origin = next((finding for _, finding in found if finding.kind == "nonfinite"), None)
    for at, (order, finding) in enumerate(found if origin else ()):
        if finding is origin:
            earlier = [
                o
                for o, f in found
                if f.step == origin.step and (f.phase in ("param", "buffer") or f.kind == "duplicate")
            ]
            dumps = [
                o
                for o, f in found
                if f.step == origin.step
                and f.phase == "dump"
                and f.rel_error is not None
                and f.rel_error < float("inf")
            ]
            before = (
                dumps[:1] if origin.phase == "dump" else earlier if origin.phase not in ("param", "buffer") else []
            )
            found[at] = ((*max(before), 1) if before else (order[0], -2), finding)


def examine(run: Run, options: Options, everything: bool) -> Outcome:
    outcome = Outcome()
    steps = [step for step in run.steps if selects(options.steps, step)]
    chart = charts.Charts(steps, max(run.world_size, run.ranks[-1] + 1))
    reader, files = (
        StepReader(run, steps, options.ranks, options.attempt),
        health.Files(run, every_byte=everything),
    )
    replicas = Replicas(run, options, outcome, chart)
    detectors: list[Any] = [replicas, Sameness(outcome)]
    if everything:
        detectors += [Recompute(outcome), Nonfinite(run, outcome, options.attempt), Reductions(outcome)]
    with mapper(options, is_remote(run.path)) as run_tasks, _without_collector():
        with progress("checking", len(steps), " steps") as advance:
            for step in steps:
                for index, lines in reader.read(step):
                    files.take(index, lines)
                    for detector in detectors:
                        detector.take(index, lines)
                files.settle(outcome, run_tasks)
                for detector in detectors:
                    detector.end_step(step)
                advance(1)
        found = [item for detector in detectors for item in detector.finish()]
    _nan_before_its_effects(found)
    if everything:
        stops = hangs.examine(run, options, outcome)
        # A rank that left early lacks records, but the collective that it left behind is the news.
        since = min((order[0] for order, _ in stops), default=math.inf)
        found = [
            ((math.inf, -1) if f.kind == "missing" and order[0] >= since else order, f) for order, f in found
        ] + stops
    for _, finding in sorted(found, key=lambda item: item[0]):
        outcome.add(finding)
        chart.mark(finding.step, finding.ranks, charts.WRONG)
        if finding.kind not in ("replica", "collective"):
            chart.name(finding.name, wrong=True)

    outcome.notes += health.describe_choice(run)
    health.report_index_damage(run, outcome)
    for line in [*health.describe_attempts(run, reader.repeated), *options.unmatched()]:
        outcome.warn(line)
    absent = [rank for rank in run.absent_ranks if selects(options.ranks, rank)]
    meant = [Selection.of(ranks) for ranks in replicas.meant_for or [None]]
    expected = health.expected_ranks(run, options.ranks).intersection(absent)
    if lost := sorted(rank for rank in expected if any(selects(its, rank) for its in meant)):
        outcome.cannot_judge(
            f"{name_ranks(lost)} of {run.world_size} {'is' if len(lost) == 1 else 'are'} absent. Merge in the folders of all hosts."
        )
    elif absent:
        outcome.warn(f"{name_ranks(absent)} of {run.world_size}: absent, as the run's own filter asked")
    for line in health.unclean_ends(run, options.ranks):
        (outcome.cannot_judge if everything else outcome.warn)(line)
    if everything and not outcome.compared:
        # One process has no replicas, but its values were verified and searched for NaNs.
        outcome.compared = outcome.inspected
    elif not outcome.compared and run.world_size == 1:
        outcome.notes.append("this run has one rank only")
    outcome.charts |= chart.data()
    outcome.scope = f"on {count(len(replicas.ranks), 'rank')}" + (
        f", {name_numbers('step', steps)}" if steps else ""
    )
    return outcome
