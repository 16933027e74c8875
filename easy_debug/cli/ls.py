"""`easy-debug ls`."""

from __future__ import annotations

import argparse
import time

from easy_debug.base.text import escape
from easy_debug.schema.roles import place
from easy_debug.store.runs.listing import describe_run, record_type
from easy_debug.store.runs.run import Run, open_run

_PAUSE = 0.3


def _follow(run: Run) -> None:
    shown = len(run.records())
    while run.absent_ranks or not all(index.ended for index in run.newest().values()):
        time.sleep(_PAUSE)
        if run.update():
            records = run.records()
            for view in records[shown:]:
                record = view.stored.record
                line = (
                    f"step {view.step}  rank {view.rank}  {place(record.role, record.name)}  {record_type(record)}"
                )
                print(escape(line), flush=True)
            shown = len(records)
    print("all ranks have ended")


def main(arguments: argparse.Namespace) -> int:
    run = open_run(arguments.run)
    print(describe_run(run, None if arguments.detailed else 25), flush=True)
    if arguments.follow:
        _follow(run)
    return 0
