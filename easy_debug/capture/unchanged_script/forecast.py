"""Says after the first forward pass what a step will take on the disk, if that is much."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys

from easy_debug.base.text import byte_size
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.schema.roles import Role

# In bytes, for all ranks of a host.
MUCH = 1_000_000_000
# What the rest of the step adds: a gradient for each of these.
_GRADIENTS = {Role.PARAM: Role.GRAD, Role.OUTPUT: Role.GRAD_OUTPUT}


def forecast(records: StepRecords, trains: bool) -> None:
    session, local_ranks = records.session, os.environ.get("LOCAL_WORLD_SIZE", "")
    if session is None or records.is_auto or os.environ.get("LOCAL_RANK", str(session.me.rank)) != "0":
        return
    # An input is mostly an earlier output, and is stored once.
    size = sum(
        records.whole_bytes[role] * (1 + (trains and gradient in records.roles))
        for role, gradient in _GRADIENTS.items()
    )
    ranks = int(local_ranks) if local_ranks.isdecimal() else 1
    if size * ranks < MUCH:
        return
    on_host = f", or {byte_size(size * ranks)} on this host" if ranks > 1 else ""
    free = byte_size(shutil.disk_usage(session.writer.folder).free)
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(
            f"easy-debug: each step will write about {byte_size(size)} a rank{on_host}, and {free} are free. "
            "--level auto writes far less, and --steps 0-1 only two steps.\n"
        )
