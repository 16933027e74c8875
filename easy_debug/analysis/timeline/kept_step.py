"""The step that a job at level auto wrote whole because it went wrong."""

from __future__ import annotations

import shlex

from easy_debug.base.selection import name_ranks
from easy_debug.schema.events import Environment, StepKept
from easy_debug.store.runs.run import Run


def _keepers(run: Run) -> dict[int, dict[int, StepKept]]:
    """By step and rank. A rank keeps one, and those that a NaN reaches later may keep a later one."""
    found: dict[int, dict[int, StepKept]] = {}
    for index in run.indexes:
        for event in index.events(StepKept):
            found.setdefault(event.step, {})[index.rank] = event
    return dict(sorted(found.items()))


def kept_steps(run: Run) -> list[int]:
    return list(_keepers(run))


def why_not_replayable(run: Run, step: int) -> str | None:
    """Ranks decide alone, since we add no collective. One that saw nothing wrong has gone on."""
    kept = _keepers(run)[step]
    if len(kept) >= run.attempt_at(step).world_size or not all(event.is_part for event in kept.values()):
        return None
    return (
        f"only {name_ranks(kept)} saw it and kept it, without the other ranks' weights. "
        f"Record it again with --level tensor --steps {step}"
    )


def jobs_command(run: Run) -> str:
    """It is only shown. Nothing is ever started from a command that a run has stored."""
    return shlex.join(
        next((each.command for each in run.indexes[0].events(Environment) if each.command), ["SCRIPT"])
    )


def verify_command(run: Run, step: int) -> str:
    launcher = "torchrun --nproc-per-node 1 -m easy_debug" if run.world_size > 1 else "easy-debug"
    return f"{launcher} verify --steps {step} {shlex.quote(run.path)} {jobs_command(run)}"
