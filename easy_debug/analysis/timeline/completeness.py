"""Whether a run is all there: its ranks, their ends, and what they could not record."""

from __future__ import annotations

import math
import os

from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.base.selection import Selection, name_numbers, name_ranks, selects
from easy_debug.schema.events import ModelFacts, Note, Unrecorded
from easy_debug.store.runs.index import STEP, Index
from easy_debug.store.runs.run import Run


def report_flaws(run: Run, outcome: Outcome, steps: Selection | None, ranks: Selection | None) -> None:
    """Pass on the damage to a run's indexes, and what the job said that it lacks."""
    for message in run.unreadable.values():
        outcome.cannot_judge(message)
    unrecorded: dict[tuple[str, str], set[int]] = {}
    for index in run.indexes:
        for message in index.damage:
            outcome.cannot_judge(message)
        if index.lost_lines:
            outcome.cannot_judge(f"{index.name} is damaged: it lacks {index.lost_lines:,} of its lines")
        for note in index.events(Note):
            outcome.warn(note.text)
        for gap in index.events(Unrecorded) if selects(ranks, index.rank) else ():
            if gap.steps is None or steps is None or steps.overlaps(*gap.steps):
                unrecorded.setdefault((gap.what, gap.cause), set()).add(index.rank)
    for (what, cause), lacking in unrecorded.items():
        outcome.cannot_judge(f"{what} could not be recorded on {name_ranks(lacking)} of {run.path}: {cause}")


def adapter_failure(*runs: Run) -> str | None:
    gaps = (gap for run in runs for index in run.indexes for gap in index.events(Unrecorded))
    return next((f"{gap.what} could not be recorded" for gap in gaps if gap.by_adapter), None)


def expected_ranks(run: Run, ranks: Selection | None) -> set[int]:
    """Return the ranks that should have recorded, as far as the run's own filters tell."""
    index = run.indexes[0]
    texts = [index.header.filters.ranks, *(facts.ranks for facts in index.events(ModelFacts))]
    filters = [ranks, *map(Selection.of, texts)]
    return {rank for rank in range(run.world_size) if all(selects(chosen, rank) for chosen in filters)}


def stopped_at(run: Run) -> dict[int, float]:
    """Return the last step of each rank that is still running, was killed, or ended on an exception."""
    return {
        rank: int(index.spans[:, STEP].max()) if len(index.spans) else -math.inf
        for rank, index in run.newest().items()
        if not index.ended or index.failure
    }


def _unclean_end(index: Index) -> str | None:
    if index.failure:
        how = f"ended on {index.failure.exception} at {index.failure.source}"
    elif not index.ended:
        how = "did not end cleanly (still running, or killed)"
    else:
        return None
    last = index.last_record()
    return f"{how}; last recorded: {'nothing' if last is None else last.describe()}"


def unclean_ends(run: Run, ranks: Selection | None = None) -> list[str]:
    """Return a line for each group of ranks that did not end cleanly in the same way, the first failure first."""
    groups: dict[str, list[int]] = {}
    indexes = [index for rank, index in run.newest().items() if selects(ranks, rank)]
    for index in sorted(indexes, key=lambda index: index.end.time if index.end else math.inf):
        if how := _unclean_end(index):
            groups.setdefault(how, []).append(index.rank)
    return [f"{name_ranks(group)} {how}" for how, group in groups.items()]


def report_choices(run: Run, outcome: Outcome, repeated_steps: list[int], noun: str = "run") -> None:
    """Say which run an experiment's folder stood for, and which attempt was read."""
    if os.path.normpath(run.given) != os.path.normpath(run.path):
        outcome.notes.append(f"{noun}: {run.path}, the newest there")
    if repeated_steps:
        steps = name_numbers("step", repeated_steps)
        outcome.warn(
            f"{run.path} was restarted, and recorded {steps} again; the newest attempt is compared (--attempt picks one)"
        )
