"""`easy-debug check`."""

from __future__ import annotations

import argparse
import sys

from easy_debug import config
from easy_debug.analysis.commands.follow_run import follow_run
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.options import Options
from easy_debug.api import check
from easy_debug.base.text import escape
from easy_debug.cli.output import flags, show
from easy_debug.report.report import Report
from easy_debug.store.runs.run import open_run


def _follow(arguments: argparse.Namespace) -> Report:
    options = Options.of(**flags(arguments))
    run = open_run(arguments.run, allow_pickle=options.allow_pickle)
    patience = config.settings().wait_seconds or config.USUAL_WAIT

    def say(line: str) -> None:
        print(escape(line), file=sys.stderr, flush=True)

    def on_wait(outcome: Outcome) -> None:
        say(f"so far, {Report(outcome).findings[0].headline}; after {patience:g} s that is a hang")

    say(f"following {run.path} until there is a finding or the job ends")
    return Report(follow_run(run, options, patience, on_wait), arguments.detailed)


def main(arguments: argparse.Namespace) -> int:
    if arguments.follow:
        return show(_follow(arguments), arguments)
    return show(check(arguments.run, detailed=arguments.detailed, **flags(arguments)), arguments)
