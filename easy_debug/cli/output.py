"""What `compare`, `check` and `verify` share: flags in, a report out."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import sys
from typing import Any, TextIO

from easy_debug.analysis.options import Options
from easy_debug.report.report import Report


def flags(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        name: value for name, value in vars(arguments).items() if name in inspect.signature(Options.of).parameters
    }


def _wants_colour(output: TextIO) -> bool:
    return output.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(report: Report, arguments: argparse.Namespace, output: TextIO | None = None) -> int:
    output = output or sys.stdout
    # A reader that closes the pipe early must not turn a finding into a pass.
    arguments.status = report.exit_status
    if arguments.html:
        report.write_html(arguments.html)
    print(
        json.dumps(report.to_json(), allow_nan=False) if arguments.json else report.text(_wants_colour(output)),
        file=output,
    )
    return report.exit_status
