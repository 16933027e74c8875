"""Moves a rank's folder into the run that its job has since agreed on, and finds it there."""

from __future__ import annotations

import contextlib
import os

from easy_debug.base.interruptions import tolerate
from easy_debug.schema.file_names import INDEX_NAME, TEMPORARY


def _link_to(run_id: str, folder: str) -> str:
    return f"../{run_id}/{os.path.basename(folder)}"


def _in_run(run_id: str, folder: str) -> str:
    return os.path.normpath(f"{os.path.dirname(folder)}/{_link_to(run_id, folder)}")


def _move_files(folder: str, target: str) -> None:
    """Indexes go last, so that none names a value which has stayed behind."""
    for name in sorted(os.listdir(folder), key=lambda name: bool(INDEX_NAME.fullmatch(name))):
        os.replace(f"{folder}/{name}", f"{target}/{name}")
    with tolerate(OSError):
        os.rmdir(folder)


def move(folder: str, run_id: str, leaves_link: bool) -> str:
    """Return the new folder. The link is for other processes, which go on writing by the old name."""
    target, link = _in_run(run_id, folder), f"{os.path.dirname(folder)}/.{os.path.basename(folder)}{TEMPORARY}"
    if leaves_link:
        # Made first, so that nothing is moved on a file system without links.
        os.symlink(_link_to(run_id, folder), link)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        # A child that was started after the agreement may have got there first.
        (_move_files if os.path.isdir(target) else os.replace)(folder, target)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(link)
        raise
    with tolerate(OSError):
        if leaves_link:
            os.replace(link, folder)
        else:
            os.rmdir(os.path.dirname(folder))  # The last rank to leave succeeds.
    return target


def forwarded(folder: str) -> str | None:
    """Return where a rank's folder has gone, if it is a link that `move` left."""
    try:
        link = os.readlink(folder)
    except OSError:
        return None
    run_id = os.path.basename(os.path.dirname(link))
    return _in_run(run_id, folder) if link == _link_to(run_id, folder) else None
