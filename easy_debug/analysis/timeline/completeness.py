"""Whether a run is all there: its ranks, its indexes, and what they could not record."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable

from easy_debug.analysis.findings.charts import StepMap
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.findings.values import State
from easy_debug.base.selection import Selection, name_numbers, name_ranks, selects
from easy_debug.base.text import count
from easy_debug.schema.events import ModelFacts, Note, Unrecorded
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.run import Run


def report_lost_indexes(run: Run, outcome: Outcome) -> None:
    """Said before any step is read, since much that is said of the steps follows from it."""
    for message in run.unreadable.values():
        outcome.cannot_judge(message)


def report_flaws(run: Run, outcome: Outcome, steps: Selection | None, ranks: Selection | None) -> None:
    """Pass on the damage to a run's indexes, and what the job said that it lacks."""
    unrecorded: dict[tuple[str, str], set[int]] = {}
    for index in run.indexes:
        for message in filter(None, [*index.flaws, collective_log.loss(index)]):
            outcome.cannot_judge(message)
        for note in index.events(Note):
            outcome.warn(note.text)
        for gap in index.events(Unrecorded) if selects(ranks, index.rank) else ():
            if gap.steps is None or steps is None or steps.overlaps(*gap.steps):
                unrecorded.setdefault((gap.what, gap.cause), set()).add(index.rank)
    for (what, cause), lacking in unrecorded.items():
        outcome.cannot_judge(f"{what} could not be recorded on {name_ranks(lacking)} of {run.path}: {cause}")
    _report_ranks_of_earlier_attempts(run, outcome, steps, ranks)


def mark_flaws(run: Run, step_map: StepMap, offset: int = 0) -> None:
    """Mark the same on the page. A damaged index may have lost a line of any step."""
    for index in run.indexes:
        spans = [gap.steps for gap in index.events(Unrecorded)] + [None] * index.is_damaged
        for step in step_map.steps if spans else ():
            if any(span is None or span[0] <= step - offset <= span[1] for span in spans):
                step_map.mark(step, [index.rank], State.UNJUDGED)


def _report_ranks_of_earlier_attempts(
    run: Run, outcome: Outcome, steps: Selection | None, ranks: Selection | None
) -> None:
    """The host whose loss ended an attempt may have taken its files with it."""
    newest = run.attempts[-1]
    # If the newest lacks ranks too, the job may record on some only. That is judged by what the records say.
    may_be_meant = bool(was_to_record(run, newest.absent_ranks))
    for attempt in run.attempts[:-1]:
        absent = (rank for rank in attempt.absent_ranks if rank in newest.ranks or not may_be_meant)
        lost = [rank for rank in was_to_record(run, absent) if selects(ranks, rank)]
        read = [step for step in attempt.steps if run.attempt_at(step) is attempt] if lost else []
        if read := [step for step in read if selects(steps, step)]:
            outcome.cannot_judge(
                f"attempt {attempt.number} of {run.path} lacks {name_ranks(lost)} of {attempt.world_size}, "
                f"at {name_numbers('step', read)}. Merge in the folders of all hosts, or pass --attempt {newest.number}."
            )


def adapter_failure(*runs: Run) -> str | None:
    gaps = (gap for run in runs for index in run.indexes for gap in index.events(Unrecorded))
    return next((f"{gap.what} could not be recorded" for gap in gaps if gap.by_adapter), None)


def was_to_record(run: Run, ranks: Iterable[int]) -> set[int]:
    """Return those of these ranks that the run's own filters let through."""
    index = run.indexes[0]
    texts = [index.header.filters.ranks, *(facts.ranks for facts in index.events(ModelFacts))]
    filters = list(map(Selection.of, set(texts)))
    return {rank for rank in ranks if all(selects(chosen, rank) for chosen in filters)}


def why_no_rank_matches(run: Run, ranks: Selection | None) -> str | None:
    if ranks is None or any(rank in ranks for rank in run.ranks):
        return None
    return f"--ranks {ranks.text} matches nothing: {run.path} has {name_ranks(run.ranks)}. Pick among those."


def why_no_step_matches(recorded: list[int], steps: Selection | None) -> str | None:
    if steps is None or not recorded or any(step in steps for step in recorded):
        return None
    return f"--steps {steps.text} matches nothing: the records are of {name_numbers('step', recorded)}. Pick among those."


def report_choices(run: Run, outcome: Outcome, repeated_steps: list[int], noun: str = "run") -> None:
    """Say which run an experiment's folder stood for, and which attempt was read."""
    if os.path.normpath(run.given) != os.path.normpath(run.path):
        outcome.notes.append(f"{noun}: {run.path}, the newest there")
    if repeated_steps:
        steps = name_numbers("step", repeated_steps)
        outcome.warn(
            f"{run.path} was restarted, and recorded {steps} again; the newest attempt is compared (--attempt picks one)"
        )
    changes = [next(alike) for _, alike in itertools.groupby(run.attempts, lambda attempt: attempt.world_size)]
    if len(changes) > 1:
        sizes = ", ".join(f"attempt {each.number} had {count(each.world_size, 'rank')}" for each in changes)
        outcome.warn(
            f"{run.path} was restarted at another size ({sizes}); the collectives and the end of only the newest "
            "attempt are judged (--attempt picks one)"
        )
