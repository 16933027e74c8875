"""When a run's folder is deleted or moved, each half of the run is told that it lacks the other."""

from __future__ import annotations

from easy_debug.base.interruptions import tolerate
from easy_debug.capture.recording import failures, gaps
from easy_debug.capture.recording.session import Session
from easy_debug.schema.events import Unrecorded

_CAUSE = "the folder was deleted or moved"


def tell_old_half(old: Session) -> None:
    folder = old.writer.folder
    failures.warn_once(
        ("vanished", folder), f"{folder} was deleted or moved. Recording goes on in a new folder there."
    )
    with tolerate(OSError):
        old.say_once(Unrecorded("the rest of the job", _CAUSE))


def tell_new_half(old: Session) -> None:
    """Call it once the old session is closed, or that would be told instead."""
    if (last := old.writer.step) is not None:
        gaps.owe(f"values up to step {last}", _CAUSE, (min(last, 0), last))


def warn_at_end(session: Session) -> None:
    if session.writer.has_vanished():
        folder = session.writer.folder
        failures.warn_once(("gone", folder), f"{folder} was deleted or moved while the job ran.")
