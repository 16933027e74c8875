"""`easy-debug compare`."""

from __future__ import annotations

import argparse
import os

from easy_debug.analysis.commands.compare_files import compare_files
from easy_debug.analysis.options import Options
from easy_debug.api import compare_ranks, compare_runs
from easy_debug.base.errors import EasyDebugError, not_found
from easy_debug.cli.output import flags, show
from easy_debug.report.report import Report
from easy_debug.store.runs.locate import is_run
from easy_debug.store.sources import is_remote


def main(arguments: argparse.Namespace) -> int:
    paths = [path for path in (arguments.source, *arguments.paths, arguments.baseline) if path is not None]
    if arguments.across_ranks is not None:
        runs = [path for path in (arguments.across_ranks, *paths) if path]
        if len(runs) != 1 or arguments.noise or arguments.keys:
            raise EasyDebugError(
                "--across-ranks takes one run, and neither --noise nor --keys. See `easy-debug compare --help`."
            )
        return show(compare_ranks(runs[0], detailed=arguments.detailed, **flags(arguments)), arguments)
    if len(paths) != 2:
        raise EasyDebugError(
            "compare takes a source and a baseline, or --across-ranks RUN. See `easy-debug compare --help`."
        )
    for path in paths:
        if not is_remote(path) and not os.path.exists(path):
            raise not_found(path)
    kinds = [is_run(path) for path in paths]
    if arguments.mode == "folder" or (arguments.mode is None and all(kinds)):
        if arguments.keys:
            raise EasyDebugError("--keys is for files. For runs, use --include PATTERN.")
        report = compare_runs(*paths, noise=arguments.noise, detailed=arguments.detailed, **flags(arguments))
    elif any(kinds):
        raise EasyDebugError(
            f"{paths[kinds.index(True)]} is a folder of dumps, not a file. Give two files, or two folders."
        )
    else:
        report = Report(compare_files(*paths, arguments.noise, Options.of(**flags(arguments))), arguments.detailed)  # type: ignore[call-arg]
    return show(report, arguments)
