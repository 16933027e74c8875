"""What happens when something cannot be recorded."""

from __future__ import annotations

import os
from collections.abc import Hashable

from easy_debug.base.errors import describe, warn
from easy_debug.base.interruptions import is_interruption
from easy_debug.capture.recording import gaps
from easy_debug.config import Settings
from easy_debug.ranks.job import job
from easy_debug.schema.levels import Level
from easy_debug.store.runs.budget import BudgetSpentError, NoRoomError

STORAGE = "storage"
_MOST_WARNINGS = 100
_warned: set[Hashable] = set()


def failed(settings: Settings, what: str, error: Exception) -> str:
    """Raise if strict, else warn once a cause. Return the cause, for the gap in the run."""
    if is_interruption(error):
        gaps.owe(what, "the job's signal handler raised meanwhile", (job.step, job.step))
        raise error
    # A budget that runs out is the user's own wish, and no failure.
    if settings.strict and not isinstance(error, BudgetSpentError):
        raise error
    if isinstance(error, NoRoomError):
        cause, how = str(error), "" if settings.level is Level.AUTO else ", as with --level auto"
        warn_once(
            STORAGE,
            f"{cause}, so from {what} on only fingerprints are kept. "
            f"Free space, set a larger EASY_DUMP_MAX_BYTES, or record less{how}.",
        )
    elif isinstance(error, OSError):
        cause = error.strerror or describe(error)
        folder = os.path.join(settings.root, settings.path)
        warn_once(STORAGE, f"cannot write {what} to {folder}: {cause}. The job goes on; check EASY_DUMP_ROOT.")
    else:
        cause = describe(error)
        warn_once(cause, f"cannot record {what}: {cause}. The job goes on, and the run marks the gap.")
    return cause


def warn_once(key: Hashable, message: str) -> None:
    if key not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(key)
        warn(message)


def warn_again(key: Hashable) -> None:
    _warned.discard(key)
