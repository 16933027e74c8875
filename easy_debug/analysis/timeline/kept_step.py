"""The step that a job at level auto wrote whole because it went wrong."""

from __future__ import annotations

import shlex

from easy_debug.schema.events import Environment, StepKept
from easy_debug.store.runs.run import Run


def kept_steps(run: Run) -> list[int]:
    """A rank keeps one. Those that a NaN reaches later may keep a later one."""
    return sorted({event.step for index in run.indexes for event in index.events(StepKept)})


def jobs_command(run: Run) -> str:
    """It is only shown. Nothing is ever started from a command that a run has stored."""
    return shlex.join(
        next((each.command for each in run.indexes[0].events(Environment) if each.command), ["SCRIPT"])
    )


def verify_command(run: Run, step: int) -> str:
    launcher = "torchrun --nproc-per-node 1 -m easy_debug" if run.world_size > 1 else "easy-debug"
    return f"{launcher} verify --steps {step} {shlex.quote(run.path)} {jobs_command(run)}"
