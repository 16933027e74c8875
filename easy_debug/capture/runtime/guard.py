"""Keeps our failures out of the job, and puts them into the run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from easy_debug import config
from easy_debug.adapters.interface import Adapter
from easy_debug.base.errors import NonfiniteError, describe
from easy_debug.base.interruptions import is_interruption
from easy_debug.capture.recording import environment, lifetime
from easy_debug.capture.recording.failures import failed, warn_once
from easy_debug.ranks.job import job

_first_causes: dict[str, str] = {}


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


def absorb_from_adapter(adapter: Adapter, error: Exception) -> None:
    """One warning for a framework, however many of its facts we then lack."""
    if isinstance(error, NonfiniteError) or is_interruption(error) or config.settings().strict:
        raise error
    what = f"what {adapter.package} {environment.installed_version(adapter.package)} does"
    cause = _first_causes.setdefault(what, f"this version is not understood ({describe(error)})")
    warn_once(what, f"cannot record {what}: {cause}. The job goes on, and the checks that need it are skipped.")
    lifetime.mark_unrecorded(what, cause, by_adapter=True)
