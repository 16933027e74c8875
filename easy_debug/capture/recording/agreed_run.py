"""A rank that began under an id of its host's own takes its files along once the job agrees on another."""

from __future__ import annotations

import os

from easy_debug.base.errors import describe, warn
from easy_debug.capture.recording.session import Session
from easy_debug.ranks.job import job
from easy_debug.schema.events import Note, RunJoined
from easy_debug.store.runs import forwarding


def id_to_open(run_id: str) -> str:
    """Children may be writing under the former id. A writer that opens there brings their files along."""
    change = job.change_of_id
    return change.former if change and change.agreed == run_id and change.children_know else run_id


def join(session: Session, run_id: str) -> None:
    change, writer = job.change_of_id, session.writer
    if change is None or (change.former, change.agreed) != (session.run_id, run_id) or writer.has_vanished():
        return
    job.change_of_id, session.run_id = None, run_id
    # Said before it is done, so that a kill in between does not leave a folder that mixes two runs.
    session.recorder.event(RunJoined(change.former, run_id))
    try:
        writer.moved_to(forwarding.move(writer.folder, run_id, leaves_link=change.children_know))
    except OSError as error:
        text = (
            f"{writer.folder} could not be moved into the run {run_id} ({describe(error)}). "
            "Join the two with `easy-debug merge`."
        )
        session.recorder.event(Note(text))
        warn(text)
    session.run_folder = os.path.dirname(writer.folder)
