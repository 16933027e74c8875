"""How a job's ranks ended, and which steps they had finished by then."""

from __future__ import annotations

import math
import os
import socket
import time
from typing import NamedTuple

from easy_debug.analysis.timeline.completeness import was_to_record
from easy_debug.base.selection import Selection, name_ranks, selects
from easy_debug.store.runs.index import STEP, Index
from easy_debug.store.runs.run import Run

# Nothing shows whether a process on another host lives. One that has written nothing for so long is taken for dead.
_LONGEST_SILENCE = 3600.0
_LAST_STEP = 2**62


class UncleanEnd(NamedTuple):
    text: str
    # Whether it said itself what ended it.
    has_failed: bool
    # Whether the job may yet go on.
    is_open: bool
    # Whether --steps picks only steps that it had finished.
    is_avoided: bool


def _first_unfinished(index: Index) -> float:
    """A job that passes the step to each dump does not move the count that its end gives."""
    steps = [int(index.spans[:, STEP].max())] if len(index.spans) else []
    if index.failure and index.failure.step is not None:
        steps.append(index.failure.step)
    return max(steps, default=-math.inf)


def stopped_at(run: Run, attempt: int | None = None) -> dict[int, float]:
    """Return the first unfinished step of each rank that is still running, was killed, or failed."""
    indexes = run.newest(attempt).items()
    return {rank: _first_unfinished(index) for rank, index in indexes if not index.ended or index.failure}


class Stops:
    """Which ranks had stopped by a step, in the attempt that the step is read from."""

    def __init__(self, run: Run):
        self._run = run
        self._of_attempts = {attempt.number: stopped_at(run, attempt.number) for attempt in run.attempts}

    def by(self, step: int) -> set[int]:
        stopped = self._of_attempts[self._run.attempt_at(step).number]
        return {rank for rank, unfinished in stopped.items() if unfinished <= step}


def _may_be_running(index: Index) -> bool:
    header = index.header
    if header.host != socket.gethostname() or not os.path.exists("/proc/self"):
        return time.time() - max(index.last_time, header.started) < _LONGEST_SILENCE
    try:
        with open(f"/proc/{header.pid}/stat", "rb") as stat:
            is_zombie = stat.read().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        return False
    return not is_zombie


def has_ended(run: Run, patience: float) -> bool:
    """Whether nothing more will be written. A rank that has not begun gets `patience` seconds after the last line."""
    indexes = run.newest().values()
    if any(not index.ended and _may_be_running(index) for index in indexes):
        return False
    is_sound = all(index.ended and not index.failure for index in indexes)
    silence = time.time() - max((index.last_time for index in indexes), default=0.0)
    return not (is_sound and was_to_record(run, run.absent_ranks)) or silence >= patience


def _how(index: Index, is_open: bool) -> str:
    if index.failure:
        how = f"ended on {index.failure.exception} at {index.failure.source}"
    else:
        how = (
            f"did not end cleanly ({'still running, or killed' if is_open else 'killed, or copied while it ran'})"
        )
    last = index.last_record()
    return f"{how}; last recorded: {'nothing' if last is None else last.describe()}"


def _remedy(run: Run, unfinished: float, offset: int) -> str:
    finished = [step + offset for step in run.steps if step < unfinished and step + offset >= 0]
    if not finished:
        return "It finished no recorded step, so run it again."
    steps = f"{finished[0]}-{finished[-1]}" if len(finished) > 1 else finished[0]
    return f"Run it again, or pass --steps {steps} for what it finished."


def unclean_ends(
    run: Run, steps: Selection | None, ranks: Selection | None, attempt: int | None, offset: int = 0
) -> list[UncleanEnd]:
    """Return one for each group of ranks that ended in the same way, the first failure first.

    `steps` are `offset` above the run's own.
    """
    indexes = run.newest(attempt)
    stopped = {rank: step for rank, step in stopped_at(run, attempt).items() if selects(ranks, rank)}
    if not stopped:
        return []
    groups: dict[tuple[str, bool], list[int]] = {}
    for index in sorted(map(indexes.__getitem__, stopped), key=lambda i: i.end.time if i.end else math.inf):
        is_open = index.failure is None and _may_be_running(index)
        groups.setdefault((_how(index, is_open), is_open), []).append(index.rank)
    unfinished = min(stopped.values())
    is_avoided = steps is not None and not steps.overlaps(int(max(unfinished + offset, 0)), _LAST_STEP)
    remedy = "" if is_avoided else f". {_remedy(run, unfinished, offset)}"
    ends = []
    for (how, is_open), group in groups.items():
        text = f"{name_ranks(group)} {how}{'' if is_open else remedy}"
        ends.append(UncleanEnd(text, indexes[group[0]].failure is not None, is_open, is_avoided))
    return ends
