"""Keeps our failures out of the job, and puts them into the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from easy_debug import config
from easy_debug.base.errors import NonfiniteError
from easy_debug.capture.recording import lifetime
from easy_debug.capture.recording.failures import failed
from easy_debug.ranks.job import job


def absorb(what: str, error: Exception, whole_run: bool = False) -> None:
    """Warn, and mark the gap. What the user asked for or a signal handler raised is raised again."""
    if isinstance(error, NonfiniteError):
        raise error
    cause = failed(config.settings(), what, error)
    lifetime.mark_unrecorded(what, cause, None if whole_run else job.step)


def guarded(what: str, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return what the action does, or None if it failed. `what` names that which the run would then lack."""
    try:
        return action(*args, **kwargs)
    except Exception as error:
        absorb(what, error)
        return None
