"""`easy-debug check`."""

from __future__ import annotations

import argparse
import sys
import time

from easy_debug import config
from easy_debug.analysis.commands.follow_run import follow_run
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.options import Options
from easy_debug.api import check
from easy_debug.base.errors import NotFoundError
from easy_debug.base.text import escape
from easy_debug.cli.output import flags, show
from easy_debug.report.report import Report
from easy_debug.store.runs.locate import locate
from easy_debug.store.runs.run import open_run

_PAUSE = 0.5


def _say(line: str) -> None:
    print(escape(line), file=sys.stderr, flush=True)


def _has_run(path: str) -> bool:
    try:
        return locate(path) is not None
    except NotFoundError:
        return False


def _wait_for_run(path: str, patience: float) -> None:
    """A job that was started just now has not yet made its folder."""
    if _has_run(path):
        return
    _say(f"{path} has no run yet; waiting up to {patience:g} s for one")
    end = time.monotonic() + patience
    while not _has_run(path) and time.monotonic() < end:
        time.sleep(_PAUSE)
    # For the first line of an index that was made just now.
    time.sleep(_PAUSE)


def _follow(arguments: argparse.Namespace) -> Report:
    options = Options.of(**flags(arguments))
    patience = config.settings().wait_seconds or config.USUAL_WAIT
    _wait_for_run(arguments.run, patience)
    run = open_run(arguments.run, allow_pickle=options.allow_pickle)

    def on_wait(outcome: Outcome) -> None:
        _say(f"so far, {Report(outcome).findings[0].headline}; after {patience:g} s that is a hang")

    _say(f"following {run.path} until there is a finding or the job ends")
    return Report(follow_run(run, options, patience, on_wait), arguments.detailed)


def main(arguments: argparse.Namespace) -> int:
    if arguments.follow:
        return show(_follow(arguments), arguments)
    return show(check(arguments.run, detailed=arguments.detailed, **flags(arguments)), arguments)
