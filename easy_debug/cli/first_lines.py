"""Prints the first lines of a run's verdict. `easy-debug run` starts it in a process of its own when a job ends."""

from __future__ import annotations

import itertools
import socket
import sys
import time
from pathlib import Path

from easy_debug.analysis.timeline import completeness, endings
from easy_debug.api import check
from easy_debug.schema.file_names import index_name
from easy_debug.store.runs.run import Run, open_run

# Ranks end at about the same time.
_LONGEST_WAIT, _PAUSE = 3.0, 0.05
_MOST_LINES = 5
# In bytes. More cannot be judged in the time that there is.
_LARGEST_INDEXES = 300 << 20


def _is_whole_and_here(run: Run) -> bool:
    deadline = time.monotonic() + _LONGEST_WAIT
    while run.hosts == [socket.gethostname()] and not completeness.was_to_record(run, run.absent_ranks):
        if not endings.stopped_at(run):
            return True
        if time.monotonic() > deadline:
            break
        time.sleep(_PAUSE)
        run.update()
    return False


def main(folder: str) -> None:
    if sum(index.stat().st_size for index in Path(folder).rglob(index_name("*"))) > _LARGEST_INDEXES:
        return
    run = open_run(folder)
    if _is_whole_and_here(run):
        report = check(run)
        verdict, *rest = filter(None, str(report).splitlines())
        details = itertools.takewhile(lambda line: line.startswith(("  ", "suspicion:")), rest)
        sys.stdout.buffer.write("\n".join([verdict, *details][:_MOST_LINES]).encode(errors="backslashreplace"))


if __name__ == "__main__":
    main(sys.argv[1])
